"""`stoker.collate` against PyTorch's default."""

import io

import h5py
import numpy as np
import pytest
import torch

import stoker
from tests.support import same


@pytest.mark.parametrize(
    "dtype", ["<f4", "?", h5py.enum_dtype({"cat": 0, "dog": 1}, "i2")], ids=str
)
def test_rows_from_h5py_are_collated_as_by_pytorch(dtype):
    with h5py.File(io.BytesIO(), "w") as file:
        file["x"] = np.eye(4).astype(dtype)
        rows = [file["x"][number] for number in (2, 0, 3)]
    same(stoker.collate(rows), torch.utils.data.default_collate(rows))
