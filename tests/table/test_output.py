"""The structure of batches, and their batch axes."""

import numpy as np
import pytest
import torch

import stoker
from tests.support import same
from tests.table.helpers import X


def test_batch_axis_and_as_tuple(table):
    shaped = table.batch_axis("x", 1).as_tuple("x", "y").subset(slice(1, 8))
    batches = list(stoker.DataLoader(shaped, batch_size=4))
    same(batches[1], (torch.from_numpy(X[5:8]).transpose(0, 1), torch.arange(5, 8)))
    assert all(x.is_contiguous() for x, _ in batches)
    same(shaped[0], (X[1], np.int64(1)))
    same(table.batch_axis("x", -1)[:2]["x"], np.moveaxis(X[:2], 0, -1))
    same(list(stoker.DataLoader(shaped, 4, collate_fn=lambda rows: stoker.collate(rows))), batches)
    with pytest.raises(ValueError, match="only subset and split"):
        shaped.select(["x"])
