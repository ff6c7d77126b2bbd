"""Archives as other programs write them, and damaged ones."""

import gzip
import io
import os
import struct
import tarfile
import zipfile
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.storage import limits
from stoker.storage.files import File
from tests.archives import KINDS, pack, write_classes, write_zip
from tests.formats.helpers import write_tar
from tests.vision_files import put


def contents(source):
    table = stoker.open(source, ["data", "_file"], format="bytes")
    return {os.path.basename(row["_file"]): row["data"] for row in table}


def patch_directory(path, offset, data):
    """Overwrite bytes of the first entry of a zip's directory."""
    whole = bytearray(path.read_bytes())
    at = whole.index(b"PK\x01\x02") + offset
    whole[at : at + len(data)] = data
    path.write_bytes(whole)
    return path


def test_zip64_with_data_before_it(tmp_path, monkeypatch):
    members = {f"{n}.bin": os.urandom(40) for n in range(5)}
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 9)
        patch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)
        path = write_zip(tmp_path / "a.zip", members)
    assert b"PK\x06\x06" in path.read_bytes() and contents(path) == members
    path.write_bytes(b"#!/bin/sh\n" + write_zip(path, members).read_bytes())
    assert contents(path) == members


def test_a_zip_that_was_written_to_a_pipe(tmp_path):
    class Pipe(io.RawIOBase):
        write = (written := io.BytesIO()).write

    write_zip(Pipe(), {"a.bin": b"one" * 99, "empty.bin": b""}, zipfile.ZIP_DEFLATED)
    put(tmp_path / "a.ZIP", Pipe.written.getvalue())
    assert contents(tmp_path / "a.ZIP") == {"a.bin": b"one" * 99, "empty.bin": b""}


def test_litter_is_left_out_and_odd_names_are_made_plain(tmp_path):
    litter = ["__MACOSX/d/._a.bin", "d/.DS_Store", "d/._a.bin", "d/Thumbs.db"]
    members = {"d\\a.bin": b"a", "./d/b.bin": b"b", "/d//c.bin": b"c", "../d/e.bin": b"e"}
    path = write_zip(tmp_path / "a.zip", dict.fromkeys(litter, b"x") | members)
    expected = {f"{name}.bin": name.encode() for name in "abce"}
    assert contents(path) == contents(path / "d") == contents(path / "**" / "*.bin") == expected


@pytest.mark.parametrize(
    ("name", "encoding", "has_extra"),
    [
        ("café", "utf-8", False),
        ("café", "cp437", False),
        ("表", "cp932", True),
        ("表", "ascii", True),
    ],
)
def test_names_without_the_flag_for_utf8(tmp_path, name, encoding, has_extra):
    raw = f"{name}.bin".encode(encoding, "replace")
    info = zipfile.ZipInfo(placeholder := "Q" * len(raw))
    if has_extra:
        field = struct.pack("<BI", 1, zlib.crc32(raw)) + f"{name}.bin".encode()
        info.extra = struct.pack("<HH", 0x7075, len(field)) + field
    path = write_zip(tmp_path / "a.zip", {info: b"1"})
    path.write_bytes(path.read_bytes().replace(placeholder.encode(), raw))
    assert contents(path) == contents(path / f"{name}.bin") == {f"{name}.bin": b"1"}


def test_the_later_of_two_members_counts(tmp_path):
    path = write_tar(tmp_path / "a.tar", [("a.bin", b"old"), ("./a.bin", b"new")])
    assert contents(path) == {"a.bin": b"new"}


def test_links(tmp_path):
    with tarfile.open(write_tar(tmp_path / "a.tar", [("d/1.x", b"one")]), "a") as archive:
        links = {"e/3.x": "2.x", "e/2.x": "../d/1.x", "f": "e", "g/out.x": "../../d/1.x"}
        for name, target in links.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    assert contents(tmp_path / "a.tar/e") == {"2.x": b"one", "3.x": b"one"}
    assert contents(tmp_path / "a.tar/f") == {"2.x": b"one", "3.x": b"one"}
    with pytest.raises(stoker.DataError, match="out.x.*link"):
        contents(tmp_path / "a.tar/g")
    (link := zipfile.ZipInfo("2.x")).external_attr = 0o120777 << 16
    path = write_zip(tmp_path / "a.zip", {"1.x": b"one", link: b"1.x"})
    assert contents(path) == {"1.x": b"one", "2.x": b"one"}


@pytest.mark.parametrize(
    ("offset", "data", "words"),
    [
        (8, b"\1", "encrypted"),
        (10, b"\x09", "Deflate64"),
        (16, b"oops", "checksum"),
        (24, struct.pack("<I", 4 * 10**9), "limit"),
        (24, struct.pack("<I", 5), "checksum"),
        (24, struct.pack("<I", 500), "ends early"),
        (42, b"\1", "bad header"),
    ],
)
def test_a_bad_member_costs_only_its_row(tmp_path, offset, data, words):
    members = {f"{n}.txt": f"line {n}\n" * 9 for n in range(4)}
    path = patch_directory(write_zip(tmp_path / "a.zip", members, 8), offset, data)
    table = stoker.open(path, format="bytes")
    for read in (lambda: table[:], lambda: stoker.open(path / "0.txt")):
        with pytest.raises(stoker.DataError, match=f"0.txt.*{words}"):
            read()
    [batch] = stoker.DataLoader(table, 4, on_error="replace")
    assert set(batch["data"]) == {members[f"{n}.txt"].encode() for n in (1, 2, 3)}


def test_a_flipped_bit_in_a_stored_member(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"a.csv": "x,y\n123,4\n"})
    path.write_bytes(path.read_bytes().replace(b"123", b"124"))
    for read in (lambda: contents(path), lambda: stoker.open(path)):
        with pytest.raises(stoker.DataError, match="a.csv.*checksum"):
            read()


def test_a_member_that_does_inflate_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_ALWAYS_FINE", 10**6)
    path = write_zip(tmp_path / "a.zip", {"a.bin": bytes(9 * 10**6)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(stoker.DataError, match="a.bin.*limit.*extract"):
        stoker.open(path, dtype="u1")


@pytest.mark.parametrize("kind", KINDS)
def test_truncated_missing_and_replaced(tmp_path, kind):
    path = pack(write_classes(tmp_path / "data"), tmp_path / kind)
    with pytest.raises(stoker.DataError, match="cow.*no such file.*cat, dog"):
        stoker.open(path / "cow")
    with pytest.raises(stoker.DataError, match="no file matches"):
        stoker.open(path / "*/*.jpg")
    file = File(str(path / "cat/0.png"))
    path.write_bytes(path.read_bytes()[:1700])
    with pytest.raises(stoker.DataError, match="changed since"):
        file.check()
    with pytest.raises(stoker.DataError, match=f"{kind}.*truncated"):
        stoker.open(path / "cat")


def test_a_compressed_tar_is_no_folder(tmp_path):
    plain = write_tar(tmp_path / "a.tar", [("d/a.bin", b"1")])
    put(tmp_path / "a.tar.gz", gzip.compress(plain.read_bytes()))
    with pytest.raises(stoker.DataError, match="compressed tar.*Decompress"):
        stoker.open(tmp_path / "a.tar.gz/d")


@given(st.sampled_from([0, 8, 12, 14]), st.lists(st.tuples(*[st.integers(0, 70_000)] * 2)))
def test_a_member_reads_like_a_file(tmp_path_factory, method, reads):
    data = b"".join(str(n * n).encode() for n in range(9000))
    path = write_zip(tmp_path_factory.mktemp("zip") / "a.zip", {"a": data}, method)
    with File(str(path / "a")).open() as stream:
        for offset, size in reads:
            stream.seek(offset)
            assert stream.read(size) == data[offset:][:size]
