"""NumPy's .npy and .npz, against `np.load`."""

import numpy as np
import pytest

import stoker
from tests.support import numbers, same

ARRAYS = {
    "plain": numbers(7, 3, 2),
    "fortran": np.asfortranarray(numbers(7, 3, 2)),
    "big-endian": numbers(7, 3, dtype=">i8"),
    "structured": numbers(7, dtype=[("a", ">f4"), ("b", "u1", (3,))]),
    "text": np.array(["a", "bé", ""] * 3),
    "dates": np.arange(7).astype("M8[D]"),
    "no columns": np.zeros((7, 0)),
}


ROWS = [6, 0, 3, 3, -1]


@pytest.mark.parametrize("name", ARRAYS)
def test_npy_and_npz_agree_with_numpy(tmp_path, system, name):
    array = ARRAYS[name]
    for version in (1, 2, 3):
        with open(tmp_path / f"{version}.npy", "wb") as file:
            np.lib.format.write_array(file, array, (version, 0))
        same(stoker.open(tmp_path / f"{version}.npy")["data"][ROWS], array[ROWS])
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "a.npz", odd=np.zeros(len(array), "u1"), x=array)
        same(stoker.open(tmp_path / "a.npz")["x"][ROWS], array[ROWS])


def test_parts_of_large_rows(tmp_path, system):
    np.save(tmp_path / "a.npy", x := numbers(5, 6, 9000, 3))
    column = stoker.open(tmp_path / "a.npy")["data"]
    for index in (
        np.s_[[4, 1], [5, 0]],
        np.s_[:, ::-2, 7:20],
        np.s_[2, :, :, 1],
        np.s_[..., [2, 0]],
    ):
        same(column[index], x[index])
    same(
        stoker.open(tmp_path / "a.npy", rows=2)["data"][[8000, 2]], np.moveaxis(x, 2, 0)[[8000, 2]]
    )


def test_a_compressed_member_beyond_the_budget_goes_to_disk(tmp_path, caplog):
    stoker.configure(memory="1MB")
    np.savez_compressed(tmp_path / "a.npz", x=(x := numbers(1000, 1000)))
    same(stoker.open(tmp_path / "a.npz")["x"][[999, 5]], x[[999, 5]])
    assert "more than the memory budget" in caplog.text


def test_bad_files(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, 1], object))
    np.savez(tmp_path / "objects.npz", x=np.array([{}, 1], object))
    np.save(tmp_path / "whole.npy", numbers(9, 9))
    np.savez(tmp_path / "whole.npz", x=numbers(9, 9))
    for kind in ("npy", "npz"):
        (tmp_path / f"cut.{kind}").write_bytes((tmp_path / f"whole.{kind}").read_bytes()[:-4])
        (tmp_path / f"empty.{kind}").touch()
        for name, words in {"objects": "run code", "cut": "truncated", "empty": "damaged"}.items():
            with pytest.raises(stoker.DataError, match=f"{name}.{kind}.*{words}"):
                stoker.open(tmp_path / f"{name}.{kind}")
