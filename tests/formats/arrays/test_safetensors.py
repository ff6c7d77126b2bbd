"""safetensors, against its library."""

import pytest
import safetensors.torch
import torch

import stoker
from tests.support import same


def test_safetensors(tmp_path):
    for n in range(3):
        tensors = {"x": torch.full((2, 3), n, dtype=torch.bfloat16), "y": torch.tensor([n, 7])}
        safetensors.torch.save_file(tensors, tmp_path / f"{n}.safetensors", {"by": f"m{n}"})
    [batch] = stoker.DataLoader(stoker.open(tmp_path, ["x", "y", "@by"]), 6)
    same(batch["x"], torch.arange(3, dtype=torch.bfloat16).repeat_interleave(6).reshape(6, 3))
    assert batch["@by"][1:3] == ["m0", "m1"]
    assert stoker.open(tmp_path, rows="file")["y"][:].tolist() == [[0, 7], [1, 7], [2, 7]]
    (path := tmp_path / "0.safetensors").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(stoker.DataError, match="truncated"):
        stoker.open(path)
