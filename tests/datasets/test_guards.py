"""With a library's function patched or its switch turned, batches are still PyTorch's."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import transforms
from torchvision.datasets import folder

import stoker
from stoker.datasets import guards
from tests import vision_files
from tests.datasets.known.support import assert_as_pytorch, assert_same_epoch, is_known


@pytest.fixture
def photos(tmp_path):
    return vision_files.make("ImageFolder", tmp_path, transforms.ToTensor())


def test_all_hold_with_the_libraries_as_shipped(photos):
    assert_same_epoch(photos)
    guards.check(*guards._GUARDS)


@pytest.mark.parametrize("kind", [torch.Tensor, int, tuple, dict, np.float32])
def test_an_entry_in_the_table_of_default_collate(photos, monkeypatch, kind):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, **_: len(batch))
    rows = datasets.Dataset.from_dict({"x": [0.5] * 6}).with_format("numpy")
    for dataset in (photos, rows, data.TensorDataset(torch.arange(6))):
        assert_same_epoch(dataset)


def test_harmless_switches_keep_the_fast_path(photos, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, slice, lambda batch, **_: batch)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    assert is_known(photos)
    assert_same_epoch(photos)


@pytest.mark.parametrize(
    ("owner", "name"), [(Image, "open"), (Image.Image, "convert"), (folder, "pil_loader")]
)
def test_a_patch_of_how_images_are_opened(photos, monkeypatch, owner, name):
    original = getattr(owner, name)

    def program(kind):
        loader = kind(photos, 5)
        before = list(loader)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *given: original(*given).rotate(90))
            return before, list(loader)

    assert_as_pytorch(program)


def test_a_lower_limit_on_pixels(photos, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with pytest.raises(Image.DecompressionBombError):
        list(stoker.DataLoader(photos, 5))


def test_another_image_backend(photos, monkeypatch):
    monkeypatch.setattr("torchvision._image_backend", "accimage")
    with pytest.raises(ModuleNotFoundError, match="accimage"):
        list(stoker.DataLoader(photos, 5))


def test_a_default_dtype_that_is_set_between_epochs(photos):
    def program(kind):
        loader = kind(photos, 5)
        before = list(loader)
        torch.set_default_dtype(torch.float64)
        try:
            return before, list(loader)
        finally:
            torch.set_default_dtype(torch.float32)

    assert_as_pytorch(program)


def test_a_default_device(photos):
    assert is_known(photos)
    with torch.device("meta"):
        assert not is_known(photos)


def test_a_patched_formatter_of_hugging_face(monkeypatch):
    rows = datasets.Dataset.from_dict({"x": [0.5] * 6}).with_format("torch")
    assert_same_epoch(rows)
    formatter = "datasets.formatting.torch_formatter.TorchFormatter._tensorize"
    monkeypatch.setattr(formatter, lambda _, value: torch.tensor(value))
    assert_same_epoch(rows)
