"""From a folder, a glob or a list to files of one format."""

import numpy as np
import pytest

import stoker


def test_finding_files(tmp_path):
    (folder := tmp_path / "my [data] é").mkdir()
    for number in (10, 9, 1):
        with open(folder / f"part{number}.NPY", "wb") as file:
            np.save(file, [number])
    for litter in (".hidden.npy", "._part1.NPY", "Thumbs.db", "README.txt"):
        (folder / litter).write_text("no")
    for source in (folder, folder / "part*"):
        assert stoker.open(source)["data"][:].tolist() == [1, 9, 10]
    assert stoker.open([folder / "part9.NPY", folder / "part1.NPY"])["data"][:].tolist() == [9, 1]
    np.savez(folder / "other.npz", x=[1])
    with pytest.raises(stoker.DataError, match="several formats.*format="):
        stoker.open(folder)
    assert len(stoker.open(folder, format="npy")) == 3
    with pytest.raises(TypeError, match="no option 'delimiter'"):
        stoker.open(folder / "other.npz", delimiter=";")
