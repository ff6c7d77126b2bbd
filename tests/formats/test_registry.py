"""A file is told by what it is, or named for that if it cannot be read."""

import gzip
import io
import lzma
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import netcdf_file, savemat

import stoker
from tests.support import numbers, same


def test_compressed_arrays(tmp_path):
    torch.save(torch.ones(2), out := io.BytesIO())
    (tmp_path / "0.pt.xz").write_bytes(lzma.compress(out.getvalue()))
    assert stoker.open(tmp_path)[0]["data"].tolist() == [1, 1]
    np.save(out := io.BytesIO(), values := np.asfortranarray(numbers(4, 3)))
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress(out.getvalue()))
    same(stoker.open(tmp_path / "a.npy.gz")["data"][:], values)
    (tmp_path / "a.h5.gz").write_bytes(gzip.compress(bytes(99)))
    with pytest.raises(stoker.DataError, match="compressed with gzip.*Decompress"):
        stoker.open(tmp_path / "a.h5.gz")


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


PAGE = b"\n<!DOCTYPE html>\n<html><body>404</body></html>\n"


NAMES = "a.h5 a.npy a.npz a.pt a.parquet a.arrow a.safetensors a.tar a.jsonl.gz a.csv a.txt a.jpg a"


@pytest.mark.parametrize("name", NAMES.split())
@pytest.mark.parametrize(("data", "words"), [(POINTER, "git lfs pull"), (PAGE, "HTML page")])
def test_placeholders_are_named(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    for options in ({}, {"dtype": "u1"}):
        with pytest.raises(stoker.DataError, match=words) as error:
            stoker.open(tmp_path / name, **options)[0]
        assert error.value.path == str(tmp_path / name)


def test_a_placeholder_among_samples_fails_its_own_row(tmp_path):
    torch.save(torch.ones(1), tmp_path / "0.pt")
    (tmp_path / "1.pt").write_bytes(POINTER)
    table = stoker.open(tmp_path)
    assert table[0]["data"] == 1
    with pytest.raises(stoker.DataError, match="1.pt.*LFS"):
        table[1]


def test_other_formats_are_named(tmp_path):
    (tmp_path / "a.hdf").write_bytes(b"\x0e\x03\x13\x01" + bytes(300))
    savemat(tmp_path / "a.mat", {"x": np.ones(2)})
    netcdf_file(tmp_path / "a.nc", "w").close()
    (tmp_path / "a.pt").write_bytes(pickle.dumps({"x": np.ones(2)}))
    with zipfile.ZipFile(tmp_path / "a.csv", "w") as archive:
        archive.writestr("a.csv", "x\n1\n")
    for form in ("fixed", "table"):
        frame = pd.DataFrame({"a": [1.0, 2], "n": [4, 5]})
        frame.to_hdf(tmp_path / f"{form}.h5", key="df", format=form)
    expected = {
        "a.hdf": "HDF4",
        "a.mat": "v7.3",
        "a.nc": "netCDF-3",
        "a.pt": "a pickle",
        "a.csv": "zip",
    }
    for name, words in (expected | dict.fromkeys(["fixed.h5", "table.h5"], "read_hdf")).items():
        with pytest.raises(stoker.DataError, match=words) as error:
            stoker.open(tmp_path / name)
        assert "damaged" not in str(error.value)
