"""Input that would take absurd memory or time is refused."""

import gzip
import io
import tarfile
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import torch

import stoker
from stoker.formats.archives import tar
from stoker.storage import limits
from tests.damage import seeds


def test_input_that_inflates_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_ALWAYS_FINE", 10**6)
    monkeypatch.setattr(limits, "_RATIO", 100)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 10**6))
    np.save(member := io.BytesIO(), np.zeros(10**6))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("x.npy", member.getvalue())
    for name in ("a.csv.gz", "a.npz"):
        with pytest.raises(stoker.DataError, match=f"{name}.*limit.*100 times"):
            stoker.open(tmp_path / name)[0]
    assert next(iter(stoker.stream(tmp_path / "a.csv.gz"))) == {"a": 1, "b": 2}


def test_an_hdf5_chunk_that_inflates_beyond_its_shape_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (4, 9), "u1", chunks=(4, 9), compression="gzip")
        dataset.id.write_direct_chunk((0, 0), zlib.compress(bytes(10**7)))
    with pytest.raises(stoker.DataError, match="a.h5.*'x'"):
        stoker.open(tmp_path / "a.h5")[0]


def test_hdf5_groups_that_are_linked_over_and_over_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file
        for _ in range(25):
            group["left"] = group["right"] = group = group.create_group("down")
        group["x"] = np.ones(3)
    with pytest.raises(stoker.DataError, match="limit of 1,000"):
        stoker.open(tmp_path / "a.h5")


def test_a_tar_header_that_claims_gigabytes_is_refused(tmp_path):
    header = tarfile.TarInfo("a.txt")
    header.type, header.size = tarfile.XHDTYPE, 1 << 32
    (tmp_path / "a.tar").write_bytes(header.tobuf(tarfile.USTAR_FORMAT) + bytes(10240))
    with pytest.raises(stoker.DataError, match="a.tar.*limit"):
        stoker.open(tmp_path / "a.tar")


def test_a_pt_file_cannot_import_a_module(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass A: pass")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save({"x": torch.ones(2), "o": io.BytesIO}, tmp_path / "a.pt")
    data = (tmp_path / "a.pt").read_bytes()
    assert b"_io\nBytesIO" in data
    (tmp_path / "a.pt").write_bytes(data.replace(b"_io\nBytesIO", b"planted\nAAA"))
    with pytest.raises(stoker.DataError, match="a.pt"):
        stoker.open(tmp_path / "a.pt")[0]
    assert not (tmp_path / "ran").exists()


def test_a_large_member_of_a_stream_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(tar, "_TRUSTED_SIZE", 10)
    members = {"a.x": bytes(range(251)) * 9000, "b.x": b"small"}
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(seeds.tar(members)))
    assert [row["x"] for row in stoker.stream(tmp_path / "a.tar.gz")] == [*members.values()]
