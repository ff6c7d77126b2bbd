"""A file is known by its whole address and its true version, whatever its server leaves out."""

import os

import boto3
import numpy as np
import pytest
import zarr
from PIL import Image

import stoker
from tests import servers
from tests.storage.remote.helpers import WRITERS, values, write
from tests.support import ids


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
