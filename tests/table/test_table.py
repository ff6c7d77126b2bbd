"""Indexing a table, also under PyTorch's own loader."""

import numpy as np
import pytest
import torch

import stoker
from tests.support import same
from tests.table.helpers import X


def test_indexing(table):
    assert repr(table) == "Table(10 rows; x: float32[4, 3], y: int64)"
    assert (table.fields["x"].dtype, table.fields["x"].shape) == (np.float32, (4, 3))
    for index in (
        3,
        -1,
        np.int8(2),
        slice(8, 2, -2),
        [9, 0, 0],
        np.arange(10) > 6,
        [],
        torch.tensor([1, 2]),
    ):
        same(table[index], {"x": X[index], "y": np.arange(10)[index]})
    assert [row["y"] for row in table] == list(range(10))
    for index in (10, -11, [0, 10], 2**70, 1.5, [True], (1, 2)):
        with pytest.raises(IndexError):
            table[index]
    with pytest.raises(IndexError):
        table["x"][0, 4]
    with pytest.raises(stoker.DataError, match="'x', 'y'"):
        table["z"]


def test_what_is_read_belongs_to_the_reader():
    table = stoker.open({"x": X.copy(), "records": [{"n": [n]} for n in range(10)]})
    for source in (table, table.cache()):
        row = source[0]
        row["x"][:] = -1
        row["records"]["n"].clear()
        same(source[0], {"x": X[0], "records": {"n": [0]}})


@pytest.mark.parametrize("workers", [0, 2])
def test_under_pytorchs_own_loader(table, workers):
    expected = list(stoker.DataLoader(table, 4))
    for how in (None, stoker.collate):
        same(
            list(torch.utils.data.DataLoader(table, 4, collate_fn=how, num_workers=workers)),
            expected,
        )
    noisy = table.map(lambda row, rng: {"noise": rng.random()}, rng=True)
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(
            torch.cat(
                [b["noise"] for b in torch.utils.data.DataLoader(noisy, 4, num_workers=workers)]
            ).tolist()
        )
    assert draws[0] == draws[1] != draws[2] and len(set(draws[0])) == 10
