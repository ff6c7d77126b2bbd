"""Folders of shards as Spark, Delta and people write them, against Arrow and Delta's own reader."""

import json
import shutil

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import stoker
from tests.support import numbers, same, write_h5


def shards(folder, *columns):
    for number, column in enumerate(columns):
        pq.write_table(pa.table({"x": column}), folder / f"{number}.parquet")
    return folder


def values(source, **options):
    return stoker.open(source, **options)["x"][:].tolist()


def first_batch(source):
    return next(iter(stoker.DataLoader(source, 8)))["x"]


@pytest.mark.parametrize("work", ["_temporary/0", "a=1/_temporary", "_tmp.-ext-10000", "_old"])
def test_work_folders_are_left_out(tmp_path, caplog, work):
    (tmp_path / work).mkdir(parents=True)
    shards(tmp_path, [1, 2]), shards(tmp_path / work, [3])
    expected = pq.read_table(tmp_path)["x"].to_pylist()
    assert values(tmp_path) == expected == [1, 2]
    assert values(tmp_path / "**/*.parquet") == ([1, 2, 3] if work == "_old" else [1, 2])
    assert "left out" in caplog.text
    assert values(tmp_path / work) == values(tmp_path / work / "*.parquet") == [3]


def test_other_formats_keep_names_with_an_underscore(tmp_path):
    for number, folder in enumerate(["_noise_", "_temporary"]):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "_a.jsonl").write_text(json.dumps({"x": number}))
    assert values(tmp_path) == [0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_delta_table_gives_its_live_rows(tmp_path, checkpoint):
    def write(rows, mode):
        table = pa.table({"x": rows, "p": [f"a b/{row % 2}" for row in rows]})
        deltalake.write_deltalake(tmp_path, table, mode=mode, partition_by="p")

    write([0, 1], "error"), write([2, 3, 4], "overwrite")
    if checkpoint:
        deltalake.DeltaTable(tmp_path).create_checkpoint()
        (tmp_path / "_delta_log" / f"{0:020}.json").unlink()
    write([5, 6], "append")
    deltalake.DeltaTable(tmp_path).delete("x = 4")
    expected = sorted(deltalake.DeltaTable(tmp_path).to_pyarrow_table()["x"].to_pylist())
    assert sorted(values(tmp_path)) == sorted(values(tmp_path / "*/*.parquet")) == expected
    assert sorted(values(min(tmp_path.glob("p=*")))) == [2, 6] and expected == [2, 3, 5, 6]
    (tmp_path / "_delta_log" / f"{2:020}.json").unlink()
    with pytest.raises(stoker.DataError, match="Delta log is incomplete"):
        stoker.open(tmp_path)


def test_tables_whose_log_is_not_applied_are_refused_by_name(tmp_path):
    shards(tmp_path, [1])
    added = {"add": {"path": "0.parquet", "deletionVector": {"cardinality": 1}}}
    logs = {
        f"_delta_log/{0:020}.json": "Delta",
        "metadata/v1.metadata.json": "Iceberg",
        ".hoodie/a": "Hudi",
    }
    for name, kind in logs.items():
        (log := tmp_path / name).parent.mkdir()
        log.write_text(json.dumps(added))
        with pytest.raises(stoker.DataError, match=kind):
            stoker.open(tmp_path)
        assert values([tmp_path / "0.parquet"]) == [1]
        shutil.rmtree(log.parent)


@pytest.mark.parametrize("other", [[None, 5], [0.5], pa.nulls(2)])
@pytest.mark.parametrize("step", [1, -1])
def test_large_ints_are_not_rounded_for_another_shard(tmp_path, other, step):
    columns = [pa.array([2**60 + 1]), pa.array(other)][::step]
    expected = [item for column in columns for item in column.to_pylist()]
    assert values(shards(tmp_path, *columns)) == expected
    assert [row["x"] for row in stoker.stream(tmp_path)] == expected


@pytest.mark.parametrize("parts", [(0.5, 1, 2**60 + 1), (1, 2**60 + 1, 0.5)])
def test_a_stream_does_not_round_large_ints(tmp_path, parts):
    for number, value in enumerate(parts):
        (tmp_path / f"{number}.txt").write_text(json.dumps(value))
    stream = stoker.stream(
        tmp_path, reader=lambda path: [np.loadtxt(path, type(parts[int(path[-5])]))]
    )
    with pytest.raises(stoker.DataError, match="2.txt.*round"):
        list(stream)


@pytest.mark.parametrize("narrow", [pa.float16(), pa.float32(), pa.int32()])
def test_narrow_numbers_beside_doubles_become_doubles(tmp_path, narrow):
    columns = pa.array([[1, 2]], pa.list_(pa.int8())).cast(pa.list_(narrow)), [[0.1, 0.2]]
    expected = torch.tensor([[1, 2], [0.1, 0.2]], dtype=torch.float64)
    same(first_batch(stoker.open(shards(tmp_path, *columns))), expected)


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
        same(first_batch(source), torch.tensor([[1, 2], [3, 4]]))


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 2, 0], [2, 1, 0]])
def test_tensor_columns_keep_their_shape(tmp_path, order):
    stored, kind = numbers(7, 2, 3, 4), pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], None, order)
    flat = pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    column = pa.ExtensionArray.from_storage(kind, flat)
    pq.write_table(pa.table({"x": column}), path := tmp_path / "a.parquet", row_group_size=4)
    expected = torch.from_numpy(stored).permute(0, *(axis + 1 for axis in order))
    for source in (stoker.open(path), stoker.stream(path)):
        same(first_batch(source), expected)


@pytest.mark.slow
def test_a_row_group_with_over_2_gib_of_bytes(tmp_path):
    stoker.configure(memory=0)
    blobs = pa.array([bytes([n]) * (1 << 24) for n in range(3)])
    shards(tmp_path, pa.chunked_array([blobs] * 43))
    assert pq.ParquetFile(tmp_path / "0.parquet").num_row_groups == 1
    assert stoker.open(tmp_path)["x"][[128, 0]].tolist() == [blobs[2].as_py(), blobs[0].as_py()]


def test_dtype_never_turns_a_header_into_rows(tmp_path):
    np.save(path := tmp_path / "a.npy", tokens := np.arange(64, dtype="u2").reshape(16, 4))
    same(stoker.open(path, dtype="uint16")["data"][:], tokens)
    same(stoker.open(path, dtype="uint16", shape=8)["data"][:], tokens.reshape(8, 8))
    assert len(stoker.open(path, dtype="uint8", offset=0)) == path.stat().st_size
    np.savez(tmp_path / "a.npz", tokens), write_h5(tmp_path / "a.h5", {"x": tokens})
    for name in ("a.npy", "a.npz", "a.h5"):
        with pytest.raises(stoker.DataError, match=f"{name}.*header.*Leave out dtype="):
            stoker.open(tmp_path / name, dtype="uint8")
