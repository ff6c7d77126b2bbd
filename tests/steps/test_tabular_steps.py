"""The steps for tables and time series, against pandas and NumPy."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.steps.stored import Stored
from tests.support import counting, ids, numbers, same


def count_reads(monkeypatch):
    reads, read = [], Stored.read
    monkeypatch.setattr(Stored, "read", lambda s, r: reads.append(set(r.wanted)) or read(s, r))
    return reads


@pytest.mark.parametrize("memory", ["1GB", "1"])
def test_stack(tmp_path, monkeypatch, memory):
    monkeypatch.setenv("STOKER_MEMORY", memory)
    monkeypatch.setattr(stoker.steps.stack, "_LEAST_CHUNK", 500)
    matrix, names = numbers(300, 4), list("abcd")
    frame = pd.DataFrame(matrix, columns=names).astype({"b": "i2"}).assign(y=range(300))
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=70)
    for table in (stoker.open(frame), stoker.open(tmp_path), stoker.open(frame).map(dict)):
        stacked = table.stack("x", names)
        assert list(stacked.fields) == ["y", "x"]
        for batch in stoker.DataLoader(stacked, 32, True):
            same(batch["x"].numpy(), matrix[batch["y"]])
        same(stacked["x"][5:9, ::-2], matrix[5:9, ::-2])
        same(stacked.window({"x": range(3)})["x"][[69, 4]], np.stack([matrix[69:72], matrix[4:7]]))
        assert table.stack("x", ["d", "a", "d"], torch.float16)[:]["x"].dtype == "f2"
    streamed = next(iter(stoker.DataLoader(stoker.stream(tmp_path).stack("x", names), 9)))
    same(streamed["x"].numpy(), matrix[:9])


def test_stack_reads_its_columns_once(monkeypatch):
    table = stoker.open({"a": np.arange(99), "b": np.ones(99, "i1")}).stack("x", ["a", "b"])
    table[3]
    reads = count_reads(monkeypatch)
    assert table[[7, 98]]["x"].tolist() == [[7, 1], [98, 1]] and not reads


def test_stack_refuses_to_change_a_value():
    table = stoker.open(
        {"n": [1, 2**53 + 1, 3], "f": [0.5] * 3, "t": ["a"] * 3, "v": np.ones((3, 2))}
    )
    stacked = table.stack("x", ["n", "f"])
    assert stacked[[2, 0]]["x"].tolist() == [[3, 0.5], [1, 0.5]]
    with pytest.raises(stoker.DataError, match="row 1, field 'n'.*would round"):
        stacked[1]
    with pytest.raises(stoker.DataError, match="row 1, field 'n'.*does not fit int32"):
        table.stack("x", ["f", "n"], "i4")[:]
    for name, words in (("t", "lookup"), ("v", "one fixed shape")):
        with pytest.raises(stoker.DataError, match=words):
            table.stack("x", ["f", name])


INTS = ["i1", "u1", "i4", "i8", "u8"]


@given(st.sampled_from([*INTS, "f4", "f8"]), st.sampled_from(INTS), st.data())
def test_cast_is_astype_unless_a_value_does_not_fit(before, after, data):
    if before[0] == "f":
        values = st.floats(width=8 * int(before[1])) | st.sampled_from([-0.9, 127.5, 2.0**63])
    else:
        values = st.integers(int(np.iinfo(before).min), int(np.iinfo(before).max))
    array = np.array([0, data.draw(values)], before)
    table, value = stoker.open({"x": array}).cast({"x": after}), array[1].item()
    if np.isfinite(float(value)) and np.iinfo(after).min <= int(value) <= np.iinfo(after).max:
        same(table["x"][:], np.array([0, int(value)], after))
    else:
        with pytest.raises(stoker.DataError, match="row 1.*does not fit"):
            table[:]


def test_cast_of_lists_text_dates_and_floats():
    dates = np.array(["1970-01-03", "NaT"], "M8[D]")
    table = stoker.open({"r": [[1], [2, 300]], "t": ["1.5", "x"], "d": dates, "f": [1.0, 1e9]})
    cast = table.cast({("r", "d"): "u1", "t": float, "f": torch.float16})
    same(
        cast[0],
        {"r": np.array([1], "u1"), "t": np.float64(1.5), "d": np.uint8(2), "f": np.float16(1)},
    )
    for name in cast.fields:
        with pytest.raises(stoker.DataError, match=f"row 1, field '{name}'"):
            cast[name][:]
    assert next(iter(stoker.DataLoader(table.cast({"f": "bfloat16"}))))["f"].dtype == torch.bfloat16


def test_filter_reads_only_what_it_looks_at(monkeypatch):
    table = stoker.open({"i": np.arange(20), "x": np.ones((20, 9)), "t": list("ab" * 10)})
    reads = count_reads(monkeypatch)
    kept = table.filter(lambda row: row["i"] > 12 and row["t"] == "a")
    assert reads == [{"i"}, {"t"}] and kept["_index"][:].tolist() == [14, 16, 18]
    assert table.filter(lambda batch: batch["i"] % 9 == 0, batched=True)["i"][:].tolist() == [
        0,
        9,
        18,
    ]
    assert len(table.map(dict).filter(lambda row: len({**row}) == 2)) == 0
    with pytest.raises(ValueError, match="a boolean for each of the 20 rows"):
        table.filter(lambda batch: [1, 2], batched=True)
    with pytest.raises(ZeroDivisionError) as error:
        table.filter(lambda row: 1 / (int(row["i"]) - 5))
    assert "row 5" in error.value.__notes__[0]
    with pytest.raises(ValueError, match="Filter before"):
        table.map(lambda row, rng: row, rng=True).filter(bool)


def test_a_batched_filter_on_a_stream(tmp_path):
    pq.write_table(pa.table({"i": range(600)}), tmp_path / "a.parquet")
    stream = stoker.stream(tmp_path).filter(lambda batch: batch["i"] % 250 == 0, batched=True)
    assert ids(stoker.DataLoader(stream, 2)) == [0, 250, 500]


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=30),
    st.booleans(),
    st.sampled_from([[0, 1, 2], [-2, 0], [1]]),
    st.sampled_from(["drop", "repeat"]),
    st.integers(1, 3),
)
def test_windows_by_a_field_stay_in_their_series(series, is_sorted, offsets, edge, stride):
    series = np.array([0, 0, 0, *(sorted(series) if is_sorted else series)])
    halves = np.array_split(np.arange(len(series)), 2)
    table = stoker.concat([stoker.open({"x": rows, "s": series[rows]}) for rows in halves])
    expected = []
    for _, group in pd.DataFrame({"s": series}).groupby("s", sort=False):
        rows = group.index.to_numpy()
        fits = [n for n in range(len(rows)) if n + offsets[0] >= 0 and n + offsets[-1] < len(rows)]
        for anchor in (fits if edge == "drop" else range(len(rows)))[::stride]:
            expected.append(rows[np.clip(anchor + np.array(offsets), 0, len(rows) - 1)].tolist())
    windows = table.window({"x": offsets}, edge, by="s", stride=stride)
    assert windows["x"][:].tolist() == [row["x"].tolist() for row in windows] == expected
    assert sorted(ids(stoker.DataLoader(windows, 3, "block", seed=0), "x")) == sorted(expected)


def test_windows_by_several_fields_run_across_files(tmp_path):
    for day in range(4):
        frame = pd.DataFrame(
            {"shop": list("aabb"), "item": [0, 1] * 2, "x": np.arange(4) * 10 + day}
        )
        frame.assign(y=-frame["x"]).to_parquet(tmp_path / f"{day}.parquet")
    windows = stoker.open(tmp_path).window({("x", "y"): range(3)}, by=["shop", "item"])
    assert windows["x"][:3].tolist() == [[0, 1, 2], [1, 2, 3], [10, 11, 12]]
    same(windows["y"][:], -windows["x"][:])
    with pytest.raises(ValueError, match="leak"):
        windows.split([0.5, 0.5], by="_file")
    for part in windows.split([0.5, 0.5], by=["shop", "item"]):
        assert len(set(part["x"][:, 0] // 10)) == 2
    assert counting(9).window({"i": [0, 1]}, stride=3)["i"][:, 0].tolist() == [0, 3, 6]


@given(st.lists(st.integers(0, 6), max_size=80), st.sampled_from([[0.8, 0.2], [0.5, 0, 0.3, 0.2]]))
def test_a_stratified_split_keeps_counts_and_shares(labels, sizes):
    labels = np.array(labels, int)
    table = stoker.open({"y": labels, "i": np.arange(len(labels))})
    parts = table.split(sizes, seed=3, stratify="y")
    assert list(map(len, parts)) == list(map(len, table.split(sizes)))
    assert sorted(ids([part[:] for part in parts])) == list(range(len(labels)))
    for part in parts:
        fair = np.bincount(labels, minlength=7) * len(part) / max(len(labels), 1)
        assert np.abs(np.bincount(part["y"][:], minlength=7) - fair).max() <= 1


def test_a_stratified_split_by_groups():
    patients = np.repeat(np.arange(100), 3)
    table = stoker.open({"patient": patients, "ill": patients % 10 == 0, "age": np.arange(300.0)})
    splits = [table.split([0.8, 0.2], seed, "patient", "ill") for seed in (0, 1)]
    for train, val in splits:
        assert not set(train["patient"]) & set(val["patient"])
        assert (len(val), val["ill"][:].sum()) == (60, 6)
    assert set(splits[0][1]["patient"]) != set(splits[1][1]["patient"])
    with pytest.raises(stoker.DataError, match="no classes"):
        table.split([0.8, 0.2], stratify="age")


def test_join_drops_rows_without_a_partner():
    table, other = counting(5), stoker.open({"i": [4, 9, 1], "y": [40, 90, 10]})
    for partner in (other, {"y": {4: 40, 1: 10}}):
        joined = table.join(partner, on="i", missing="drop")[:]
        assert (joined["i"].tolist(), joined["y"].tolist()) == ([1, 4], [10, 40])
    with pytest.raises(stoker.DataError, match="missing='drop'"):
        table.join(other, on="i")
    with pytest.raises(stoker.DataError, match="nor any other"):
        table.join({"y": {"1": 10}}, on="i", missing="drop")


def test_joins_match_categories_by_name_and_dates_in_any_unit():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    left = stoker.open(pd.DataFrame({"c": pd.Categorical(["a", "b"]), "d": days}))
    reverse = pd.Categorical(["b", "a"], categories=["b", "a"])
    for on, keys in (("c", reverse), ("c", ["b", "a"]), ("d", days[::-1].astype("M8[s]"))):
        right = stoker.open(pd.DataFrame({on: keys, "y": [2, 1]}))
        assert left.join(right, on=on)["y"][:].tolist() == [1, 2]
    for mapping in ({"b": 2, "a": 1}, {1: 2, 0: 1}):
        assert left.join({"y": mapping}, on="c")["y"][:].tolist() == [1, 2]


def test_lookup_of_numbers_missing_values_and_categories():
    frame = pd.DataFrame(
        {
            "n": [2**60 + 1, 7, 2**60],
            "f": [7, np.nan, 0.5],
            "t": ["b", None, "c"],
            "c": pd.Categorical(["b", None, "c"]),
            "r": [[7, 7], [], [8]],
        }
    )
    table, vocab = stoker.open(frame), [2**60, 7, None, "b"]
    found = table.lookup(list(frame.columns), vocab, unknown=-1)[:]
    assert [found[name].tolist() for name in "nftc"] == [[-1, 1, 0], [1, 2, -1], *[[3, 2, -1]] * 2]
    assert [row.tolist() for row in found["r"]] == [[1, 1], [], [-1]]
    assert table.lookup("f", frame["f"].unique())["f"][:].tolist() == [0, 1, 2]
    for name in "tc":
        with pytest.raises(stoker.DataError, match="row 1.*Add None"):
            table.lookup(name, ["b", "c"])[:]
    with pytest.raises(stoker.DataError, match="expected text"):
        table.lookup("n", ["7"], unknown=0)


def test_pad_of_several_fields():
    table = stoker.open({"ids": [[1, 2, 3], [4]], "labels": [[5, 6, 7], [8]], "other": [[1], [2]]})
    padded = table.pad(["ids", "labels"], mask="m", side="left", multiple=4)
    batch = padded[:]
    assert batch["ids"].tolist() == [[0, 1, 2, 3], [0, 0, 0, 4]]
    assert batch["labels"].tolist() == [[-100, 5, 6, 7], [-100, -100, -100, 8]]
    same(batch["m"], batch["ids"] > 0)
    assert table.pad("ids", 2, side="left")["ids"][:].tolist() == [[1, 2], [0, 4]]
    with pytest.raises(stoker.DataError, match="row 0, field 'other'.*one mask"):
        table.pad(["ids", "other"], mask="m")[:]


@pytest.mark.parametrize("side", ["left", "right"])
def test_batches_that_are_read_together_are_each_padded_to_their_own_longest(monkeypatch, side):
    rows = [list(range(1, n % 37 + 2)) for n in range(999)]
    table = stoker.open({"i": np.arange(999), "r": rows}).pad("r", mask="m", side=side)
    reads = count_reads(monkeypatch)
    batches = list(stoker.DataLoader(table, 5, True))
    assert len(reads) < 20
    for batch in batches:
        own = [torch.tensor(rows[i]) for i in batch["i"]]
        same(batch["r"], torch.nn.utils.rnn.pad_sequence(own, True, padding_side=side))
        same(batch["m"], batch["r"] > 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_for_a_map_are_read_many_batches_at_a_time(monkeypatch, workers):
    def centred(batch):
        return {"i": batch["i"], "d": batch["i"] - batch["i"].min(), "r": batch["r"]}

    table = stoker.open({"i": np.arange(999), "r": [[n] * (n % 3 + 1) for n in range(999)]})
    mapped, reads = table.map(centred, batched=True).pad("r"), count_reads(monkeypatch)
    batches = list(stoker.DataLoader(mapped, 10, True, num_workers=workers))
    assert len(reads) < 20 and sorted(ids(batches)) == list(range(999))
    for batch in batches:
        same(batch["d"], batch["i"] - batch["i"].min())
        same(batch["r"][:, 0], batch["i"])


def test_codes_stand_for_their_names_in_keys_and_maps():
    text = stoker.open(pd.DataFrame({"id": pd.Categorical(["1", "0", "1"], ["1", "0"])}))
    assert text.join({"y": [10, 11]}, on="id", key=int)["y"][:].tolist() == [11, 10, 11]
    other = stoker.open({"id": np.array([0, 1]), "y": np.array([10, 11])})
    assert text.join(other, on="id", key=int)["y"][:].tolist() == [11, 10, 11]
    table = stoker.open(pd.DataFrame({"c": pd.Categorical([30, 10, 20])}))
    for batched in (False, True):
        assert table.map(dict, batched).lookup("c", [30, 20, 10])["c"][:].tolist() == [0, 2, 1]
        assert table.map(lambda x: {"c": x["c"] + 1}, batched).fields["c"].names is None


def test_python_floats_find_narrower_ones():
    table = stoker.open({"x": np.array([0.1, 0.3, np.inf], "f4")})
    vocab = [0.1, 0.3, float(np.float32(0.3)), 1e300]
    assert table.lookup("x", vocab, unknown=9)["x"][:].tolist() == [0, 2, 9]


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_dates_join_a_series_or_a_dict_in_any_unit(unit):
    days = pd.date_range("2020-01-01", periods=3)
    table = stoker.open(pd.DataFrame({"day": days[::-1].as_unit(unit)}))
    for other in (pd.Series([1, 2, 3], days), dict(zip(days.date, [1, 2, 3], strict=True))):
        assert table.join({"y": other}, on="day")["y"][:].tolist() == [3, 2, 1]
