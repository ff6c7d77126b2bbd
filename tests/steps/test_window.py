"""Windows against plain Python, and what they refuse."""

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.steps.helpers import BEFORE
from tests.support import Counted, counting, ids, numbers, same, write_h5

OFFSETS = st.one_of(
    st.integers(-2, 2), st.lists(st.integers(-3, 3), min_size=1, max_size=3), st.just(range(3))
)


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


@given(
    st.lists(st.integers(0, 9), max_size=3),
    OFFSETS,
    OFFSETS,
    st.sampled_from(["drop", "repeat", "zero"]),
    st.sampled_from(BEFORE),
    st.booleans(),
)
def test_windows_equal_plain_python(lengths, first, second, edge, before, gap):
    parts = [{"x": numbers(n, 2, 3, seed=n) + 1, "y": np.arange(n) + 1} for n in [12, *lengths]]
    table = before(stoker.concat(map(stoker.open, parts)))
    if gap:
        table = table.subset(np.arange(len(table)) != 8)
        parts[:1] = [
            {name: array[rows] for name, array in parts[0].items()}
            for rows in (np.s_[:8], np.s_[9:])
        ]
    offsets, expected = {"x": first, "y": second}, []
    for part in parts:
        for row in range(count := len(part["y"])):
            places = {name: row + np.array(steps) for name, steps in offsets.items()}
            real = {name: (at >= 0) & (at < count) for name, at in places.items()}
            sample = {
                name: np.array(part[name][np.clip(at, 0, count - 1)]) for name, at in places.items()
            }
            for name in offsets if edge == "zero" else ():
                sample[name][~real[name]] = 0
            if edge != "drop" or all(mask.all() for mask in real.values()):
                expected.append(
                    sample | {f"{name}_mask": mask for name, mask in real.items() if edge != "drop"}
                )
    windows = table.window(offsets, edge)
    same(
        windows[:], {name: np.stack([sample[name] for sample in expected]) for name in expected[0]}
    )
    same(windows[len(expected) // 2], expected[len(expected) // 2])
    same(windows["x"][:, ..., 1:], windows[:]["x"][..., 1:])
    same(windows["x"][:, 0], windows[:]["x"][:, 0])


@pytest.mark.parametrize("shuffle", [True, "block"])
def test_overlapping_windows_decode_a_chunk_once(shuffle):
    source = Counted(np.arange(100), (10,))
    windows = stoker.open({"i": source}).window({"i": range(5)})
    source.reads.clear()  # of the one value that showed its type
    found = ids(stoker.DataLoader(windows, 16, shuffle))
    assert sorted(found) == [list(range(n, n + 5)) for n in range(96)] and len(source.reads) == 10


def test_a_window_crosses_no_segment_of_a_joined_table():
    right = stoker.concat([stoker.open({"b": np.arange(3) + start}) for start in (0, 100)])
    windows = stoker.open({"a": np.arange(6)}).join(right).window({"b": [0, 1]})
    assert windows["b"][:].tolist() == [[0, 1], [1, 2], [100, 101], [101, 102]]


def test_a_window_of_a_stored_field_that_is_joined_to_a_mapped_one():
    mapped = stoker.open({"b": np.arange(5)}).map(dict)
    windows = stoker.open({"a": np.arange(5)}).join(mapped).window({"a": range(3)})
    assert windows["a"][:].tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize("disk", [False, True])
def test_windows_of_ragged_rows_and_of_text_can_be_cached(tmp_path, disk):
    table = stoker.open(write_h5(tmp_path / "a.h5", {"s": ["a", "b", "c"]})).join(
        {"v": [[0, 1], [2], [3, 4, 5]]}
    )
    windows = table.window({"s": [0, 1], "v": [0, 1]}, "zero")
    same(windows.cache(disk)[:], windows[:])
    with pytest.raises(stoker.DataError, match="Pad earlier"):
        windows.pad("v", 3)[:]


def test_groups_attributes_and_errors(tmp_path, caplog):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.attrs["site"] = "north"
        for number, length in {10: 2, 2: 6, 1: 5}.items():
            file[f"data/demo_{number}/x"] = numbers(length, 4)
            file[f"data/demo_{number}"].attrs.update(n=number, pair=[number, 0])
        file["data/demo_1/extra"] = numbers(5)
    table = stoker.open(
        path, {"x": "x", "n": "@n", "pair": "@pair", "site": "@site"}, group="data/demo_*"
    )
    assert table["n"][:].tolist() == [1] * 5 + [2] * 6 + [10] * 2 and table[12][
        "pair"
    ].tolist() == [10, 0]
    assert (table["site"][0], table["_segment"][12]) == ("north", "data/demo_10")
    whole = stoker.open(path, ["x", "@n"], group="data/*", rows="group", ragged=["x"])
    assert [len(row["x"]) for row in whole] == [5, 6, 2]
    windows = table.window({"x": range(4)})
    assert "1 of 3 segments" in caplog.text
    assert [set(part["n"]) for part in windows.split([0.5, 0.5], by="_segment")] in (
        [{1}, {2}],
        [{2}, {1}],
    )
    with pytest.raises(ValueError, match="leak"):
        windows.split([0.5, 0.5])
    (tmp_path / "odd.bin").write_bytes(bytes(11))
    cases = {
        "a.h5.*demo_2.*spans 7 rows.*has 6": lambda: table.window({"x": range(7)}),
        r"a.h5.*demo_10.*\(3, 4\).*\(2, 4\)": lambda: whole.crop("x", (3, 4)),
        "a.h5, field 'extra'.*demo_2": lambda: stoker.open(path, ["extra"], group="data/*"),
        "no group matches.*data/demo_1": lambda: stoker.open(path, group="data/ep*"),
        "odd.bin.*10 bytes.*2 rows of 4 bytes and 2 over": lambda: stoker.open(
            tmp_path / "odd.bin", dtype="u2", shape=2, offset=1
        ),
    }
    for pattern, attempt in cases.items():
        with pytest.raises(stoker.DataError, match=pattern):
            attempt()


def test_headerless_files(tmp_path):
    (path := tmp_path / "a.bin").write_bytes(
        b"head" + (x := numbers(5, 2, 3, dtype=">u2")).tobytes()
    )
    same(stoker.open(path, dtype=">u2", shape=(2, 3), offset=4)["data"][:], x)
    same(stoker.open(path, dtype=">u2", offset=4)["data"][:], x.ravel())
    same(
        stoker.open(path, dtype=">u2", shape=(5, 6), offset=4, rows="file")["data"][:],
        x.reshape(1, 5, 6),
    )
