"""Indexing a table, and the steps that only rewrite requests."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from tests.support import counting, numbers, same, write_h5

X = numbers(10, 4, 3)


@pytest.fixture
def table(tmp_path):
    return stoker.open(write_h5(tmp_path / "a.h5", {"x": X, "y": np.arange(10)}))


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1, :, [2, 0, 1]],
        np.s_[1, ..., np.array([True, False, True])],
        np.s_[[2, 0, 1], :, 1],
        np.s_[:, 1, [2, 0, 1]],
        np.s_[:, 1, ..., [2, 0, 1]],
        np.s_[None, :2],
    ],
)
def test_a_slice_in_select_is_numpys(index):
    x = numbers(5, 3, 3, 3)
    table, expected = (
        stoker.open({"x": x}).select({"y": ("x", index)}),
        np.stack([r[index] for r in x]),
    )
    assert table.fields["y"].shape == expected.shape[1:]
    same(next(iter(stoker.DataLoader(table, 5)))["y"], torch.from_numpy(expected))
    same(table["y"][1:, -1], expected[1:, -1])
    assert table[:0]["y"].shape == expected[:0].shape


def test_indexing(table):
    assert repr(table) == "Table(10 rows; x: float32[4, 3], y: int64)"
    assert (table.fields["x"].dtype, table.fields["x"].shape) == (np.float32, (4, 3))
    for index in (
        3,
        -1,
        np.int8(2),
        slice(8, 2, -2),
        [9, 0, 0],
        np.arange(10) > 6,
        [],
        torch.tensor([1, 2]),
    ):
        same(table[index], {"x": X[index], "y": np.arange(10)[index]})
    assert [row["y"] for row in table] == list(range(10))
    for index in (10, -11, [0, 10], 2**70, 1.5, [True], (1, 2)):
        with pytest.raises(IndexError):
            table[index]
    with pytest.raises(IndexError):
        table["x"][0, 4]
    with pytest.raises(stoker.DataError, match="'x', 'y'"):
        table["z"]


def test_what_is_read_belongs_to_the_reader():
    table = stoker.open({"x": X.copy(), "records": [{"n": [n]} for n in range(10)]})
    for source in (table, table.cache()):
        row = source[0]
        row["x"][:] = -1
        row["records"]["n"].clear()
        same(source[0], {"x": X[0], "records": {"n": [0]}})


def test_select(table):
    chosen = table.select(
        {"a": "x", "b": "x", "top": ("x", np.s_[:2]), "some": ("x", np.s_[[3, 0], 1])}
    )
    batch = chosen[[5, 1]]
    same(
        batch,
        {"a": X[[5, 1]], "b": X[[5, 1]], "top": X[[5, 1], :2], "some": X[[5, 1]][:, [3, 0], 1]},
    )
    assert not np.shares_memory(batch["a"], batch["b"])
    same(chosen.select({"deep": ("top", np.s_[::-1, 1:])})["deep"][2:4, 0], X[2:4, 1, 1:])
    assert list(table.subset([7]).select([..., "_index"])[0].items())[-1] == ("_index", 7)


def test_slices_of_ragged_rows():
    table = stoker.open({"runs": [list(range(n)) for n in (1, 5, 3)]}).select(
        {"end": ("runs", np.s_[-2:]), "first": ("runs", 0)}
    )
    assert [row.tolist() for row in table["end"][:]] == [[0], [3, 4], [1, 2]]
    same(table["first"][:], np.zeros(3, np.int64))


@given(st.integers(0, 200), st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(-5, 5))
def test_a_split_is_a_partition_with_the_sizes_of_random_split(length, shares, seed):
    sizes = [share / sum(shares) for share in shares]
    parts = [part["i"][:].tolist() for part in counting(length).split(sizes, seed)]
    assert sorted(row for part in parts for row in part) == list(range(length))
    assert parts == [part["i"][:].tolist() for part in counting(length).split(sizes, seed)]
    if sum(sizes) <= 1 and min(map(len, parts)):
        assert list(map(len, parts)) == list(
            map(len, torch.utils.data.random_split(range(length), sizes))
        )


def test_split_by():
    table = stoker.open({"who": np.repeat(list("abcdefghij"), 5)})
    train, val = table.split([0.8, 0.2], by="who")
    assert (len(train), len(val)) == (40, 10) and not set(train["who"]) & set(val["who"])
    assert [len(part) for part in table.split([0.99, 0.01], by="who")] == [45, 5]
    assert set(table.split([0.8, 0.2], seed=1, by="who")[1]["who"]) != set(val["who"])
    with pytest.raises(ValueError, match="sum to 1"):
        table.split([0.5, 0.6])


def test_concat(table):
    both = stoker.concat([table.subset([9, 8]), stoker.open({"y": [70], "x": X[:1]})]).select(
        [..., "_index"]
    )
    same(both[[2, 0]], {"x": X[[0, 9]], "y": np.array([70, 9]), "_index": np.array([0, 9])})
    with pytest.raises(stoker.DataError, match="table 1 has the fields i"):
        stoker.concat([table, counting(3)])
    with pytest.raises(stoker.DataError, match="float64"):
        stoker.concat([counting(3), stoker.open({"i": [0.5]})])


def test_batch_axis_and_as_tuple(table):
    shaped = table.batch_axis("x", 1).as_tuple("x", "y").subset(slice(1, 8))
    batches = list(stoker.DataLoader(shaped, batch_size=4))
    same(batches[1], (torch.from_numpy(X[5:8]).transpose(0, 1), torch.arange(5, 8)))
    assert all(x.is_contiguous() for x, _ in batches)
    same(shaped[0], (X[1], np.int64(1)))
    same(table.batch_axis("x", -1)[:2]["x"], np.moveaxis(X[:2], 0, -1))
    same(list(stoker.DataLoader(shaped, 4, collate_fn=lambda rows: stoker.collate(rows))), batches)
    with pytest.raises(ValueError, match="only subset and split"):
        shaped.select(["x"])


def test_join(tmp_path):
    for number in (3, 12, 7):
        np.save(tmp_path / f"{number:03}.npy", np.full(2, number))
    table = stoker.open(tmp_path, rows="file")
    labels = {3: 30, 7: 70, 12: 120}
    sides = [
        {"y": labels},
        {"y": np.arange(13) * 10},
        {"y": lambda n: n * 10},
        stoker.open({"_stem": [12, 5, 3, 7], "y": [120, 50, 30, 70]}),
    ]
    for side in sides:
        same(table.join(side, on="_stem", key=int)["y"][:], np.array([30, 70, 120]))
    assert table.join({"name": ["a", "b", "c"]})[1]["name"] == "b"
    cases = {
        "007.npy.*no key 7": lambda: table.join({"y": {3: 0, 12: 0}}, on="_stem", key=int),
        "no key '003'.*like 3": lambda: table.join({"y": labels}, on="_stem"),
        "key 3 is repeated": lambda: table.join(
            {"id": [3, 3], "y": [0, 1]}, on=("_stem", "id"), key=int
        ),
        "2 rows to 3": lambda: table.join({"y": [1, 2]}),
        "both sides have data": lambda: table.join(table),
    }
    for pattern, attempt in cases.items():
        with pytest.raises(stoker.DataError, match=pattern):
            attempt()


@pytest.mark.parametrize("workers", [0, 2])
def test_under_pytorchs_own_loader(table, workers):
    expected = list(stoker.DataLoader(table, 4))
    for how in (None, stoker.collate):
        same(
            list(torch.utils.data.DataLoader(table, 4, collate_fn=how, num_workers=workers)),
            expected,
        )
    noisy = table.map(lambda row, rng: {"noise": rng.random()}, rng=True)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(
            torch.cat(
                [b["noise"] for b in torch.utils.data.DataLoader(noisy, 4, num_workers=workers)]
            ).tolist()
        )
    assert draws[0] == draws[1] != draws[2] and len(set(draws[0])) == 10


def test_concat_gives_the_common_string_width_whichever_rows_are_read():
    short, long = np.array([[b"a"], [b"b"]]), np.array([[b"long"], [b"er"]])
    table = stoker.concat([stoker.open({"x": short}), stoker.open({"x": long})])
    assert table.pad("x", 2, value=b"PAD")[:2]["x"].tolist() == [[b"a", b"PAD"], [b"b", b"PAD"]]
