"""Steps work on each row's own shape, even where the first rows do not show that shapes differ."""

import json

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from torchvision.transforms import v2

import stoker
from tests.support import counting, same

ORIGINS = ["map", "batched map", "files", "stream", "reader"]
TABLES = ORIGINS[:3]


def arrays(*shapes):
    return [np.arange(np.prod(shape)).reshape(shape) + 100 * n for n, shape in enumerate(shapes)]


def late(usual, odd):
    """Rows of which only one that no sample holds has another shape."""
    return arrays(*[usual] * 5, odd, *[usual] * 8)


def source(origin, rows, folder=None, ragged=False):
    options = {"ragged": ["x"]} if ragged else {}
    if origin == "files":
        for number, row in enumerate(rows):
            np.save(folder / f"{number}.npy", row)
        return stoker.open(folder / "*.npy", {"x": "data"}, rows="file", **options)
    if origin == "batched map":
        return counting(len(rows)).map(lambda b: {"x": [rows[i] for i in b["i"]]}, True, **options)
    if origin == "map":
        return counting(len(rows)).map(lambda row: {"x": rows[row["i"]]}, **options)
    (path := folder / "a.jsonl").write_text(
        "".join(json.dumps({"i": i}) + "\n" for i in range(len(rows)))
    )
    if origin == "reader":
        return stoker.stream(path, reader=lambda _: ({"x": row} for row in rows))
    return stoker.stream(path).map(lambda row: {"x": rows[row["i"]]}, **options)


def read(chain, size=1, field="x", **options):
    return [np.asarray(x) for b in stoker.DataLoader(chain, size, **options) for x in b[field]]


@given(st.data())
def test_any_index_gives_what_numpy_gives_for_each_row(tmp_path_factory, data):
    axes = data.draw(st.integers(1, 3))
    shapes = [data.draw(npst.array_shapes(min_dims=axes, max_dims=axes, max_side=5)) for _ in "ab"]
    rows, origin = late(*shapes), data.draw(st.sampled_from(ORIGINS))
    ragged = data.draw(st.booleans()) or origin == "files"
    chain = source(origin, rows, tmp_path_factory.mktemp("rows"), ragged)
    if origin in TABLES and data.draw(st.booleans()):
        chain = chain.cache()
    chain, rows = chain.cast({"x": "f4"}), [row.astype("f4") for row in rows]
    for _ in range(data.draw(st.integers(1, 2))):
        assume(rows[0].ndim)
        smallest = tuple(map(min, rows[0].shape, rows[5].shape))
        index = data.draw(npst.basic_indices(smallest, allow_newaxis=True))
        chain, rows = chain.select({"x": ("x", index)}), [np.asarray(row[index]) for row in rows]
    same(read(chain), rows)


@pytest.mark.parametrize("origin", TABLES)
def test_a_slice_of_a_later_axis_fills_batches_and_columns(tmp_path, origin):
    rows = arrays((2, 8), (2, 20), (2, 3))
    table = source(origin, rows, tmp_path, ragged=True)
    assert table.fields["x"].shape == (None, None)
    for index in (np.s_[:, -2:], np.s_[0], np.s_[..., [0, -1]], np.s_[:, 5:]):
        same(read(table.select({"x": ("x", index)}), 3), [row[index] for row in rows])
        same(list(table["x"][:, *np.index_exp[index]]), [row[index] for row in rows])


def test_a_column_and_a_tensor_of_the_ends_of_rows():
    rows = arrays(8, 20)
    table, expected = source("map", rows), np.stack([row[-2:] for row in rows])
    same(table["x"][:, -2:], expected)
    same(table["x"][1, -1], rows[1][-1])
    [batch] = stoker.DataLoader(table.select({"x": ("x", np.s_[-2:])}), 2)
    same(batch["x"], torch.tensor(expected))


def test_an_index_beyond_one_row_names_it_and_the_remedy_works():
    rows = arrays(3, 20_000, 30_000)
    table, chosen = source("map", rows, ragged=True), {"x": ("x", 15_000)}
    with pytest.raises(stoker.DataError, match=r"row 0.*15000.*\.filter"):
        read(table.select(chosen))
    assert read(table.filter(lambda row: len(row["x"]) > 3).select(chosen)) == [15_100, 15_200]


@pytest.mark.parametrize("origin", ORIGINS[:-1])
def test_slices_after_pad_and_stack(tmp_path, origin):
    rows = late((2, 3), (3, 5))
    chain, last = source(origin, rows, tmp_path), {"x": ("x", np.s_[..., -1])}
    same(read(chain.pad("x", 2).select(last)), [row[:2, -1] for row in rows])
    stacked = chain.select({"a": "x", "b": "x"}).stack("x", ["a", "b"])
    same(read(stacked.select(last)), [np.stack([row[:, -1]] * 2) for row in rows])


@pytest.mark.parametrize("origin", TABLES)
def test_a_grid_covers_each_row_and_keeps_its_other_axes(tmp_path, origin):
    rows = arrays((1, 4), (3, 8))
    expected = [row[-1, at : at + 4] for row in rows for at in range(0, row.shape[1], 4)]
    plain = source(origin, rows, tmp_path)
    if origin != "files":
        with pytest.raises(stoker.DataError, match=r"\.cache\(\) before \.crop"):
            read(plain.crop("x", 4, stride=4))
    for table in (plain.cache(), source(origin, rows, tmp_path, ragged=True)):
        same(read(table.crop("x", 4, stride=4).select({"x": ("x", -1)}), 3), expected)


@pytest.mark.parametrize("cached", [False, True])
def test_windows_of_rows_that_differ(cached):
    rows = arrays(4, 4, 6)
    table = source("map", rows, ragged=True)
    table = table.cache() if cached else table
    windows, ends = table.window({"x": [0, 1]}), {"x": ("x", np.s_[:, -1])}
    same(read(windows.select(ends)), [np.array([3, 103]), np.array([103, 205])])
    with pytest.raises(stoker.DataError, match=r"before \.window"):
        read(windows.crop("x", 4))
    with pytest.raises(stoker.DataError, match=r"\.cache\(\) before \.window"):
        read(windows.select({"x": ("x", np.s_[:, 1:])}).cache())
    padded = table.pad("x", 4).window({"x": [0, 1]}).crop("x", 4)
    same(read(padded)[1], np.stack([rows[1], rows[2][:4]]))


def test_a_transform_leaves_each_row_its_channels():
    rows = [row.astype("u1") for row in arrays((1, 2, 2), (3, 2, 2))]
    table = source("map", rows).transform("x", v2.CenterCrop(2)).select({"x": ("x", -1)})
    same(read(table, 2), [row[-1] for row in rows])


@pytest.mark.parametrize("origin", TABLES)
def test_pack_and_by_length_see_each_rows_length(tmp_path, origin):
    table = source(origin, arrays(1, 3, 1, 3), tmp_path)
    [packed] = read(table.pack("x", 8, split=True))
    assert packed.tolist() == [0, 100, 101, 102, 200, 300, 301, 302]
    batches = stoker.DataLoader(table.pad("x"), 2, by_length="x")
    assert sorted(batch["x"].shape[1] for batch in batches) == [1, 3]


@pytest.mark.parametrize("origin", ["map", "files", "stream"])
@pytest.mark.parametrize("shapes", [(3, 5), ((2, 3), (2, 5))])
def test_each_remedy_for_rows_that_differ_works(tmp_path, origin, shapes):
    rows = arrays(*shapes)
    chain = source(origin, rows, tmp_path)
    with pytest.raises(stoker.DataError, match="ragged=") as caught:
        read(chain, 2)
    same(read(source(origin, rows, tmp_path, ragged=True), 2), rows)
    same([row["x"] for row in next(iter(stoker.DataLoader(chain, 2, collate_fn=list)))], rows)
    assert (".pad" in str(caught.value)) == (rows[0].ndim == 1)
    if rows[0].ndim == 1:
        assert read(chain.pad("x"), 2)[0].tolist() == [0, 1, 2, 0, 0]
    elif origin != "stream":
        same(read(chain.crop("x", 3), 2)[0], rows[0])


def test_an_error_does_not_ask_for_the_ragged_that_was_given():
    table = source("map", late((2, 3), (2, 5)), ragged=True).select({"y": ("x", 0)})
    with pytest.raises(stoker.DataError, match=r"Use \.pad\('y'\), or pass a collate_fn"):
        read(table, 8, "y")
    assert read(table.pad("y"), 8, "y")[5].tolist() == list(range(500, 505))


@pytest.mark.parametrize("origin", TABLES)
def test_slices_through_join_and_mix(tmp_path, origin):
    rows, last = late((2, 3), (2, 5)), {"x": ("x", np.s_[:, -1])}
    table = counting(len(rows)).join(source(origin, rows, tmp_path, ragged=True))
    for chain in (table, stoker.mix([table], [1])):
        assert sorted(x.tolist() for x in read(chain.select(last))) == [
            row[:, -1].tolist() for row in rows
        ]


def test_ragged_tables_are_chained_whatever_their_first_rows():
    rows = arrays((2, 3), (2, 5))
    same(read(stoker.concat([source("map", [row], ragged=True) for row in rows]), 2), rows)


@pytest.mark.parametrize("origin", TABLES)
def test_longer_strings_than_the_first_rows_stay_whole(tmp_path, origin):
    rows = [np.array(["a"]), np.array(["abcdef"])] * 2
    table = source(origin, rows, tmp_path)
    for chain in (table, table, table.cache(), stoker.concat([table, table.subset([])])):
        assert [row.tolist() for row in read(chain)] == [row.tolist() for row in rows]


@pytest.mark.parametrize("size", [1, 3])
def test_lists_have_one_form_in_any_batch(size):
    rows = [[[1, 2]], [], [[3], [4]]]
    found = read(source("map", rows, ragged=True).cache().subset([0, 2]), size)
    same(found, [np.array(rows[0]), np.array(rows[2])])
    boxes = read(source("map", [[[1, 2]], [], []], ragged=True), size)
    assert [(row.shape, row.dtype) for row in boxes] == [((n, 2), "i8") for n in (1, 0, 0)]
