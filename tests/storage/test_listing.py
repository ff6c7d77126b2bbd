"""Globs and brace patterns."""

import ntpath
from types import SimpleNamespace

import numpy as np
import pytest

import stoker
from stoker.storage import listing
from tests.formats.helpers import write_one_row_each


def test_brace_patterns(tmp_path):
    for number in (8, 9, 10, 12):
        np.save(tmp_path / f"part-{number:03}.npy", [number])
    assert stoker.open(tmp_path / "part-{008..010}.npy")["data"][:].tolist() == [8, 9, 10]
    assert stoker.open(tmp_path / "part-{01,00}*.npy")["data"][:].tolist() == [10, 12, 8, 9]
    with pytest.raises(stoker.DataError, match="part-011.npy: no such file"):
        stoker.open(tmp_path / "part-{010..012}.npy")
    (folder := tmp_path / "{a,b}").mkdir()
    np.arange(4, dtype="u2").tofile(folder / "{1..2}.npy")
    for source in (folder, folder / "*.npy", folder / "{1..2}.npy"):
        assert len(stoker.open(source, dtype="u2")) == 4


def test_a_glob_keeps_the_tables_that_are_folders_of_parts(tmp_path):
    write_one_row_each(
        tmp_path, "a.parquet,b.parquet/part-0.parquet,b.parquet/_SUCCESS,c.parquet/0.parquet"
    )
    for pattern in ("*.parquet", "**/*.parquet"):
        assert stoker.open(tmp_path / pattern)["n"][:].tolist() == [0, 1, 3]
        assert [row["n"] for row in stoker.stream(tmp_path / pattern)] == [0, 1, 3]


def test_the_remedy_for_a_glob_of_folders_works(tmp_path):
    write_one_row_each(tmp_path, "year=2019/a.csv,year=2020/a.csv,year=2021/a.csv")
    with pytest.raises(stoker.DataError, match=r"folders, add '/\*\*'"):
        stoker.open(tmp_path / "year=202*")
    assert stoker.open(tmp_path / "year=202*/**")["year"][:].tolist() == [2020, 2021]


def test_folders_on_two_drives_have_none_in_common(monkeypatch):
    monkeypatch.setattr(listing, "os", SimpleNamespace(path=ntpath))
    assert listing.common_folder({r"C:\data\a", r"C:\data\b"}) == r"C:\data"
    assert listing.common_folder({r"C:\data\a", r"D:\data\b"}) == ""
