"""Fixtures that several test files of this folder need."""

import os

import numpy as np
import pytest
import torch
from PIL import Image

from tests import servers


@pytest.fixture
def twins(tmp_path):
    """Two servers whose bucket has one name. Their files differ, in nothing but their values."""
    with servers.Server(tmp_path / "1") as one, servers.Server(tmp_path / "2") as two:
        for number, each in enumerate((one, two), 1):
            each.folder.mkdir()
            np.save(each.folder / "a.npy", np.full(4, number))
            torch.save({"x": number}, each.folder / "a.pt")
            Image.new("RGB", (2, 2), (number,) * 3).save(each.folder / "a.bmp")
            (each.folder / "a.csv").write_text(f"x,url,name\n{number},s3://same/a.bmp,a.bmp\n")
            for path in each.folder.iterdir():
                os.utime(path, (1e9, 1e9))
        yield one, two
