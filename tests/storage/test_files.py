"""A file or store that changes after it was opened is an error."""

import os
import pickle
import shutil
import sys
import time

import numpy as np
import pytest
import zarr

import stoker
from tests.storage.remote.helpers import WRITERS, values, write

ROWS = np.arange(1, 81).reshape(20, 4)


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("way", ["overwritten", "replaced by an older one", "chunks only"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"zarr_format": 2},
        {"shards": (20, 4)},
        {"filters": zarr.codecs.TransposeCodec(order=(1, 0))},
    ],
    ids=["v3", "v2", "sharded", "transposed"],
)
def test_a_zarr_store_that_is_rewritten_before_its_first_read(tmp_path, options, way, pickled):
    path, older = tmp_path / "a.zarr", tmp_path / "older.zarr"
    zarr.create_array(older, data=-ROWS, chunks=(4, 2), **options)
    array = zarr.create_array(path, data=ROWS, chunks=(2, 4), **options)
    table = stoker.open(path)
    if pickled:  # as for a spawned worker, which lists the store again
        assert table[:]["data"].tolist() == ROWS.tolist()
        table = pickle.loads(pickle.dumps(table))
    if way == "overwritten":
        zarr.create_array(path, data=-ROWS, chunks=(4, 2), overwrite=True, **options)
    elif way == "chunks only":
        began = time.time_ns()
        while max(p.stat().st_mtime_ns for p in path.rglob("[0-9]*")) <= began:
            array[:] = -ROWS  # until the file system's coarse clock has moved on
    else:
        shutil.rmtree(path), older.rename(path)
    with pytest.raises(stoker.DataError, match="has changed since it was opened.*open again"):
        table[:]
    assert stoker.open(path)[:]["data"].tolist() == (-ROWS).tolist()


def test_a_chmod_is_no_change_to_a_zarr_store(tmp_path):
    zarr.create_array(path := tmp_path / "a.zarr", data=ROWS, chunks=(2, 4))
    table = stoker.open(path)
    for each in path.rglob("*"):
        each.chmod(0o755)
    assert table[:]["data"].tolist() == ROWS.tolist()


def test_a_zarr_store_in_a_bucket_that_is_rewritten_before_its_first_read(server):
    zarr.create_array(path := server.folder / "a.zarr", data=ROWS, chunks=(2, 4))
    tables = [
        stoker.open(f"{server.url}/{name}", storage_options=server.options)
        for name in ("a.zarr", "*.zarr")
    ]
    zarr.create_array(path, data=-ROWS, chunks=(4, 2), overwrite=True)
    for table in tables:
        with pytest.raises(stoker.DataError, match="has changed since it was opened"):
            table[:]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_that_is_rewritten_before_its_first_read(tmp_path, suffix):
    table = stoker.open(path := write(tmp_path / f"a.{suffix}", 1), rows=0)
    write(path, 2.5, 6)
    try:
        assert values(table) == [1] * 4
    except stoker.DataError as error:
        assert "has changed" in str(error)


@pytest.mark.skipif(sys.platform == "win32", reason="an open table's stat has no time of change")
@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "safetensors", "csv", "jsonl"])
def test_an_open_table_tells_a_chmod_from_a_rewrite_that_keeps_size_and_time(tmp_path, suffix):
    def in_disguise(change):
        before = path.stat()
        while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock is coarse
            change()
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    stoker.configure(memory=0)  # parsed text would be kept
    path = write(tmp_path / f"a.{suffix}", 1)
    first, second = stoker.open(path), stoker.open(path)
    in_disguise(lambda: path.chmod(0o600))
    assert values(first) == [1] * 4
    in_disguise(lambda: write(path, 2))
    with pytest.raises(stoker.DataError, match="rewritten.*open again"):
        values(second)
    assert values(stoker.open(path)) == [2] * 4
