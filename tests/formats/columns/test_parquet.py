"""Parquet files and shards, against Arrow."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import stoker
from tests.formats.helpers import agrees, read_all, values_of_x, write_shards
from tests.support import ids, numbers, same, write_h5


def first_batch_of_x(source):
    return next(iter(stoker.DataLoader(source, 8)))["x"]


@pytest.mark.parametrize("other", [[None, 5], [0.5], pa.nulls(2)])
@pytest.mark.parametrize("step", [1, -1])
def test_large_ints_are_not_rounded_for_another_shard(tmp_path, other, step):
    columns = [pa.array([2**60 + 1]), pa.array(other)][::step]
    expected = [item for column in columns for item in column.to_pylist()]
    assert values_of_x(write_shards(tmp_path, *columns)) == expected
    assert [row["x"] for row in stoker.stream(tmp_path)] == expected


@pytest.mark.parametrize("narrow", [pa.float16(), pa.float32(), pa.int32()])
def test_narrow_numbers_beside_doubles_become_doubles(tmp_path, narrow):
    columns = pa.array([[1, 2]], pa.list_(pa.int8())).cast(pa.list_(narrow)), [[0.1, 0.2]]
    expected = torch.tensor([[1, 2], [0.1, 0.2]], dtype=torch.float64)
    same(first_batch_of_x(stoker.open(write_shards(tmp_path, *columns))), expected)


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("suffix", ["parquet", "npz", "h5", "jsonl"])
def test_a_shard_without_rows_changes_no_type(tmp_path, suffix, place):
    write = {
        "parquet": lambda path, x: pq.write_table(pa.table({"x": x}), path),
        "npz": lambda path, x: np.savez(path, x=x),
        "h5": lambda path, x: write_h5(path, {"x": x}),
        "jsonl": lambda path, x: path.write_text("".join(f'{{"x": {row}}}\n' for row in x)),
    }[suffix]
    write(tmp_path / f"{place}.{suffix}", [])
    write(tmp_path / f"{1 - place}.{suffix}", [[1, 2], [3, 4]])
    table, empty = stoker.open(tmp_path), stoker.open({"x": []})
    for source in (table, stoker.concat([empty, table, empty])):
        same(first_batch_of_x(source), torch.tensor([[1, 2], [3, 4]]))


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 2, 0], [2, 1, 0]])
def test_tensor_columns_keep_their_shape(tmp_path, order):
    stored, kind = numbers(7, 2, 3, 4), pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], None, order)
    flat = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    column = pa.ExtensionArray.from_storage(kind, flat)
    pq.write_table(pa.table({"x": column}), path := tmp_path / "a.parquet", row_group_size=4)
    expected = torch.from_numpy(stored).permute(0, *(axis + 1 for axis in order))
    for source in (stoker.open(path), stoker.stream(path)):
        same(first_batch_of_x(source), expected)


@pytest.mark.slow
def test_a_row_group_with_over_2_gib_of_bytes(tmp_path):
    stoker.configure(memory=0)
    blobs = pa.array([bytes([n]) * (1 << 24) for n in range(3)])
    write_shards(tmp_path, pa.chunked_array([blobs] * 43))
    assert pq.ParquetFile(tmp_path / "0.parquet").num_row_groups == 1
    assert stoker.open(tmp_path)["x"][[128, 0]].tolist() == [blobs[2].as_py(), blobs[0].as_py()]


def test_parquet(tmp_path, memory):
    count = range(30)
    columns = {
        "i": pa.array(count, pa.int16()),
        "gaps": [n if n < 29 else None for n in count],
        "big": [2**60 + n if n else None for n in count],
        "flag": [n % 2 == 0 if n else None for n in count],
        "text": pa.array([str(n) if n != 3 else None for n in count]).dictionary_encode(),
        "blob": [bytes(n) for n in count],
        "fixed": pa.array([[n, n] for n in count], pa.list_(pa.float32(), 2)),
        "even": [[n, 1] for n in count],
        "runs": [list(range(n % 4)) for n in count],
        "words": [["a"] * (n % 3) for n in count],
        "record": [{"n": n} for n in count],
    }
    pq.write_table(whole := pa.table(columns), path := tmp_path / "a.parquet", row_group_size=7)
    assert agrees(read_all(path), whole.to_pylist())
    shown = {
        name: str(field)
        for name, field in stoker.open(
            path, ["i", "gaps", "fixed", "even", "runs", "record/n"]
        ).fields.items()
    }
    assert list(shown.values()) == [
        "int16",
        "float64",
        "float32[2]",
        "int64[2]",
        "int64[?]",
        "int64",
    ]
    assert sorted(ids(stoker.DataLoader(stoker.open(path), 4, True))) == list(count)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(stoker.DataError, match="a.parquet.*truncated"):
        stoker.open(path)


@pytest.mark.parametrize("values", [[1, 2], [True, False], [0.5, 1.5], ["a", "b"], [[1], [2, 3]]])
def test_a_parquet_column_of_the_null_type_is_missing_values(tmp_path, values):
    pq.write_table(pa.table({"x": values}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": pa.nulls(2)}), tmp_path / "b.parquet")
    assert agrees(read_all(tmp_path), [{"x": value} for value in [*values, None, None]])


def test_text_that_is_not_utf_8_is_quoted(tmp_path):
    pq.write_table(
        pa.table({"t": ["fine", "a qq b"]}), path := tmp_path / "a.pq", compression="none"
    )
    path.write_bytes(path.read_bytes().replace(b"qq", b"\xff\xff"))
    with pytest.raises(stoker.DataError, match=r"not UTF-8, near b'a \\xff\\xff b'"):
        stoker.open(path)[1]
