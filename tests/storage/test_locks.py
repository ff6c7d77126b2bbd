"""File systems that cannot lock or delete as Linux's can."""

import errno
import gc
import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import stoker
from stoker.storage import cache_folder
from tests.support import counting


@pytest.mark.skipif(sys.platform != "linux", reason="imitates other systems on Linux")
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_flock(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    assert [counting(3).cache(disk=True)[2]["i"] for _ in range(2)] == [2, 2]
    [entry] = cache_folder.entries()
    assert cache_folder.remove(entry) and not cache_folder.entries()

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [7]
    real = h5py.File.__init__
    monkeypatch.setattr(
        h5py.File, "__init__", lambda *a, **k: real(*a, **k) if k or len(a) < 3 else refuse()
    )
    assert stoker.open(tmp_path / "a.h5")[0]["x"] == 7


@pytest.mark.skipif(sys.platform != "linux", reason="imitates other systems on Linux")
def test_no_mapped_cache_file_has_to_be_deleted(tmp_path, monkeypatch):
    def unlink_as_on_windows(path, *arguments, real=os.unlink, **options):
        if str(path) in Path("/proc/self/maps").read_text():
            raise PermissionError(errno.EACCES, "in use")
        real(path, *arguments, **options)

    monkeypatch.setattr(os, "unlink", unlink_as_on_windows)
    np.save(tmp_path / "0.npy", np.ones(2)), (tmp_path / "1.npy").touch()

    def table():  # a cache with bad rows is rebuilt each time
        return stoker.open(tmp_path, rows="file").cache(disk=True)

    held = table()
    assert held[0]["data"][0] == table()[0]["data"][0] == held[0]["data"][0] == 1
    assert not cache_folder.remove(cache_folder.entries()[0])
    del held
    gc.collect()
    assert table()[0]["data"][0] == 1
    gc.collect()
    assert cache_folder.remove(cache_folder.entries()[0])
