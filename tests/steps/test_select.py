"""`select`, and its slices against NumPy's."""

import numpy as np
import pytest
import torch

import stoker
from tests.support import numbers, same
from tests.table.helpers import X


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1, :, [2, 0, 1]],
        np.s_[1, ..., np.array([True, False, True])],
        np.s_[[2, 0, 1], :, 1],
        np.s_[:, 1, [2, 0, 1]],
        np.s_[:, 1, ..., [2, 0, 1]],
        np.s_[None, :2],
    ],
)
def test_a_slice_in_select_is_numpys(index):
    x = numbers(5, 3, 3, 3)
    table, expected = (
        stoker.open({"x": x}).select({"y": ("x", index)}),
        np.stack([r[index] for r in x]),
    )
    assert table.fields["y"].shape == expected.shape[1:]
    same(next(iter(stoker.DataLoader(table, 5)))["y"], torch.from_numpy(expected))
    same(table["y"][1:, -1], expected[1:, -1])
    assert table[:0]["y"].shape == expected[:0].shape


def test_select(table):
    chosen = table.select(
        {"a": "x", "b": "x", "top": ("x", np.s_[:2]), "some": ("x", np.s_[[3, 0], 1])}
    )
    batch = chosen[[5, 1]]
    same(
        batch,
        {"a": X[[5, 1]], "b": X[[5, 1]], "top": X[[5, 1], :2], "some": X[[5, 1]][:, [3, 0], 1]},
    )
    assert not np.shares_memory(batch["a"], batch["b"])
    same(chosen.select({"deep": ("top", np.s_[::-1, 1:])})["deep"][2:4, 0], X[2:4, 1, 1:])
    assert list(table.subset([7]).select([..., "_index"])[0].items())[-1] == ("_index", 7)


def test_slices_of_ragged_rows():
    table = stoker.open({"runs": [list(range(n)) for n in (1, 5, 3)]}).select(
        {"end": ("runs", np.s_[-2:]), "first": ("runs", 0)}
    )
    assert [row.tolist() for row in table["end"][:]] == [[0], [3, 4], [1, 2]]
    same(table["first"][:], np.zeros(3, np.int64))
