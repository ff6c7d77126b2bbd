"""A file is known by its whole address and its true version, whatever its server leaves out."""

import os
import pickle
import shutil
import sys
import time

import boto3
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import zarr
from PIL import Image

import stoker
from tests import servers
from tests.support import ids, write_h5

WRITERS = {
    "npy": lambda path, x: np.save(path, x),
    "npz": lambda path, x: np.savez(path, data=x),
    "h5": lambda path, x: write_h5(path, {"data": x}, chunks=(2,)),
    "safetensors": lambda path, x: safetensors.numpy.save_file({"data": x}, path),
    "csv": lambda path, x: pd.DataFrame({"data": x}).to_csv(path, index=False),
    "jsonl": lambda path, x: pd.DataFrame({"data": x}).to_json(path, orient="records", lines=True),
    "parquet": lambda path, x: pd.DataFrame({"data": x}).to_parquet(path),
    "feather": lambda path, x: pd.DataFrame({"data": x}).to_feather(path),
    "pt": lambda path, x: torch.save({"data": torch.from_numpy(x)}, path),
}


def write(path, value, count=4):
    WRITERS[path.suffix[1:]](path, np.full(count, value))
    return path


def values(source, field="data"):
    return np.ravel(ids(stoker.DataLoader(source, 4), field)).tolist()


def picture(path, level):
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (1, 1), (level,) * 3).save(path, "BMP")
    os.utime(path, (1e9, 1e9))  # so that all have one ETag


def by_id(request):
    request.key = request.key.replace("any", request.query.get("id", "0"))


@pytest.mark.parametrize("suffix", WRITERS)
def test_urls_that_differ_in_their_query_are_different_files(server, suffix):
    server.fault = by_id
    for number in range(3):
        os.utime(write(server.folder / f"{number}.{suffix}", number), (1e9, 1e9))
    urls = [f"{server.web}/any.{suffix}{query}" for query in ("?id=1", "", "?id=2", "?id=1")]
    expected = [1] * 4 + [0] * 4 + [2] * 4 + [1] * 4
    assert values(table := stoker.open(urls)) == expected
    assert len(set(table["_file"][:])) == 3
    assert values(stoker.concat([stoker.open(url).cache(disk=True) for url in urls])) == expected
    if suffix in ("csv", "jsonl", "parquet"):
        assert values(stoker.stream(urls)) == expected


@pytest.mark.parametrize("root", [False, True])
def test_rows_that_differ_in_their_query_are_different_pictures(server, root):
    server.fault = by_id
    for number in range(4):
        picture(server.folder / str(number), number)
    for numbers in ([1, 2, 1], [3, 0, 2]):
        urls = [f"{server.web}/" * (not root) + f"any?id={number}" for number in numbers]
        table = stoker.open({"url": urls}).decode("url", root=server.web if root else None)
        for each in (table, table, table.cache(disk=True)):
            assert each[:]["url"][:, 0, 0, 0].tolist() == numbers


def test_signed_urls_keep_their_classes_their_mirror_and_a_saved_state(server):
    names = ["cat/0.bmp", "cat/1.bmp", "dog/2.bmp"]
    for number, name in enumerate(names):
        picture(server.folder / name, number)

    def signed(day):
        server.fault = lambda request: None if request.query["X-Amz-Date"] == day else 403
        urls = [f"{server.web}/{n}?X-Amz-Date={day}&X-Amz-Signature={hash(n + day)}" for n in names]
        return stoker.DataLoader(stoker.open(urls), 1, True, seed=0)

    expected, first = ids(signed("1"), "label"), signed("2")
    assert first.dataset.fields["label"].names == ["cat", "dog"] and sorted(expected) == [0, 0, 1]
    next(iter(first))
    state = first.state_dict()
    server.requests.clear()
    (second := signed("3")).load_state_dict(state)
    assert ids(second, "label") == expected[1:]
    assert server.sent == len(names)  # a byte of each, to learn its version


@pytest.mark.parametrize(
    "path", ["refs%2Fmain/a.npy", "a%2fb%41+%20,=@.npy?x=%2F+%7e&y=/", "a/../b"]
)
def test_an_address_is_sent_as_it_is_written(server, path):
    write(server.folder / "a.npy", 1)
    server.fault = lambda request: setattr(request, "key", "a.npy")
    assert values(stoker.open(f"{server.web}/{path}")) == [1] * 4
    assert {request.path for request in server.requests} == {f"/files/{path}"}


@pytest.mark.parametrize("disk", ["1GB", "0"])
@pytest.mark.parametrize("suffix", ["npy", "h5", "csv", "parquet"])
@pytest.mark.parametrize(
    "lacks",
    [
        ["ETag"],  # and the date is too fresh to tell two versions apart
        ["ETag", "Last-Modified"],
        ["Content-Range"],
        ["Content-Range", "Content-Length", "ETag", "Last-Modified"],
    ],
    ids=",".join,
)
def test_a_plain_server_gives_the_present_file(server, lacks, suffix, disk):
    stoker.configure(disk=disk)
    server.lacks = lacks
    for value in (1, 2):
        os.utime(write(server.folder / f"a.{suffix}", value), (4e9, 4e9 + value / 10))
        table = stoker.open(f"{server.web}/a.{suffix}")
        assert values(table) == values(table.cache(disk=True)) == [value] * 4


def test_pictures_without_a_version_are_not_served_stale(server):
    server.lacks = ["ETag", "Last-Modified"]
    for level in (1, 2):
        picture(server.folder / "a.bmp", level)
        table = stoker.open({"url": [f"{server.web}/a.bmp"]}).decode("url").cache(disk=True)
        assert table[0]["url"].ravel().tolist() == [level] * 3


@pytest.mark.parametrize("lacks", [["ETag", "Last-Modified"], ["Content-Range"]], ids=",".join)
def test_a_large_file_of_a_plain_server_is_mirrored_at_one_version(server, lacks):
    server.lacks = lacks
    write(server.folder / "a.npy", 1, 700_000)
    table = stoker.open(f"{server.web}/a.npy")
    write(server.folder / "a.npy", 2, 700_000)
    assert np.all(table[:]["data"] == 1)


def test_a_huge_file_without_ranges_is_refused_at_once(server):
    server.lacks = ["Content-Range"]
    write(server.folder / "a.npy", 1, 9_000_000)
    with pytest.raises(stoker.DataError, match="ignores Range.*Download"):
        stoker.open(f"{server.web}/a.npy")
    assert len(server.requests) <= 2


@pytest.mark.parametrize("suffix", [*WRITERS])
def test_a_disk_cache_of_an_object_serves_the_next_run(server, suffix):
    write(server.folder / f"a.{suffix}", 1, 300_000)
    counts = []
    for _ in range(2):
        table = stoker.open(f"{server.url}/a.{suffix}", storage_options=server.options)
        assert np.all(table.cache(disk=True)[0]["data"] == 1)
        counts.append(len(list(stoker.runtime.settings.cache_dir().glob("*.stoker"))))
    assert counts[0] == counts[1]


def test_an_empty_object_does_not_hide_the_folder_of_its_name(tmp_path):
    rows = write(tmp_path / "a.npy", 1).read_bytes()
    zarr.create_array(tmp_path / "a.zarr", data=np.full(4, 1))
    objects = dict.fromkeys(["top", "top/rows", "top/rows/in", "a.zarr", "a.zarr/c"], b"")
    objects |= {"top/rows/in/a.npy": rows}
    objects |= {f"a.zarr/{n}": (tmp_path / "a.zarr" / n).read_bytes() for n in ("zarr.json", "c/0")}
    with servers.moto() as endpoint:
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
        client.create_bucket(Bucket="marked")
        for key, body in objects.items():
            client.put_object(Bucket="marked", Key=key, Body=body)
        options = servers.KEYS | {"endpoint_url": endpoint}
        for name in ("top", "top/", "top/rows/in", "top/**", "t*/*/*/*", "a.zarr", "*.zarr"):
            assert values(stoker.open(f"s3://marked/{name}", storage_options=options)) == [1] * 4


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
