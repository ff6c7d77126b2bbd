"""NumPy's formats against `np.load`, dicts of arrays, and finding files."""

import pickle

import numpy as np
import pytest
import torch

import stoker
from tests.support import Counted, numbers, same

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


def test_a_dict_of_all_kinds():
    x = numbers(8, 4)
    zarr, plain = Counted(x, (3, 2)), Counted(x, None)
    tensor = torch.arange(8).bfloat16()
    table = stoker.open(
        {
            "back": x[::-1, ::2],
            "zarr": zarr,
            "plain": plain,
            "tensor": tensor,
            "list": list(range(8)),
            "text": list("abcdefgh"),
            "runs": [[n] * n for n in range(8)],
        }
    )
    zarr.reads.clear()
    [batch] = stoker.DataLoader(table, batch_sampler=[[7, 2, 6]])
    rows, picked = [7, 2, 6], torch.from_numpy(x[[7, 2, 6]])
    same(
        batch,
        {
            "back": torch.from_numpy(x[::-1, ::2][rows]),
            "zarr": picked,
            "plain": picked,
            "tensor": tensor[rows],
            "list": torch.tensor(rows),
            "text": list("hcg"),
            "runs": [torch.full((n,), n) for n in rows],
        },
    )
    assert sorted(zarr.reads) == [(0, 0), (0, 2), (6, 0), (6, 2)]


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


def test_a_big_endian_array_survives_pickling():
    table = pickle.loads(pickle.dumps(stoker.open({"x": np.arange(3, dtype=">i4")})))
    assert table["x"][:].tolist() == [0, 1, 2]
