"""Converts the image datasets of torchvision and timm to steps."""

import sys
from typing import Any

import numpy as np
import torch

from stoker.batch.field import Decoding
from stoker.datasets import guards
from stoker.datasets.known.columns import Column, ListedImages, WithColumn
from stoker.datasets.known.samples import DatasetTransform
from stoker.errors import NoFastPath
from stoker.formats.arrays import memory
from stoker.formats.options import Options
from stoker.media.image.operations.registry import Composed
from stoker.query.step import Step
from stoker.steps.decode.step import Decode
from stoker.steps.stored import Stored
from stoker.steps.transform.options import TransformOptions

_GREYSCALE = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST")
_CIFAR = ("CIFAR10", "CIFAR100")
_FOLDERS = ("ImageFolder", "DatasetFolder")
_TIMM = "ImageDataset"
# The module that exports each known class. If a dataset is of one, that has been imported already.
_MODULES = {
    **dict.fromkeys((*_GREYSCALE, *_CIFAR, "SVHN", *_FOLDERS), "torchvision.datasets"),
    _TIMM: "timm.data.dataset",
}


def is_dataset(dataset: Any) -> bool:
    kind = type(dataset)
    module = sys.modules.get(_MODULES.get(kind.__name__, ""))
    return kind is getattr(module, kind.__name__, None)


def is_timms(dataset: Any) -> bool:
    """timm's dataset has its samples in a `reader`, and takes the next in place of a bad one."""
    return type(dataset).__name__ == _TIMM


def check_guards(dataset: Any) -> None:
    if is_timms(dataset):
        if type(dataset.reader).__name__ != "ReaderImageFolder":
            raise NoFastPath(f"it reads with {type(dataset.reader).__name__}")
        guards.check_code(dataset.reader)
    if _has_files(dataset):
        guards.check("decode images")


def column_names(dataset: Any) -> tuple[str, ...]:
    """Return the attributes that have an entry for each row, of a dataset or of timm's reader."""
    if _has_files(dataset):
        return ("samples",)
    return "data", "labels" if type(dataset).__name__ == "SVHN" else "targets"


def columns_of(dataset: Any) -> list[Any]:
    holder = dataset.reader if is_timms(dataset) else dataset
    return [getattr(holder, name) for name in column_names(dataset)]


def pipelines_of(dataset: Any) -> tuple[list[Any], list[Any]]:
    """Return the functions that an image goes through, and those that a label does."""
    for_images = [each for each in (_users_loader(dataset), dataset.transform) if each is not None]
    return for_images, [] if dataset.target_transform is None else [dataset.target_transform]


def convert(dataset: Any, image: str, label: str, one_by_one: bool) -> Step:
    """Convert a dataset with its transforms. With `one_by_one`, fields hold Python objects."""
    channels_last = False
    if _has_files(dataset):
        [samples] = columns_of(dataset)
        images = _images_in_files(dataset, image, Column(samples, 0))
        labels = Column(samples, 1)
    else:
        pixels, channels_last = _pixels_of(dataset)
        images = Stored(memory.open_source({image: pixels}, Options()))
        labels = _labels_of(dataset)
    transform = Composed(tuple(pipelines_of(dataset)[0]))
    options = TransformOptions(transform, (image,), channels_last=channels_last, pil=True)
    transformed = DatasetTransform(images, options, one_by_one)
    return WithColumn(transformed, label, labels, one_by_one, dataset.target_transform)


def _has_files(dataset: Any) -> bool:
    return type(dataset).__name__ in (*_FOLDERS, _TIMM)


def _users_loader(dataset: Any) -> Any:
    """Return the function that opens a folder's files, unless it is torchvision's."""
    if type(dataset).__name__ not in _FOLDERS:
        return None
    folder = sys.modules["torchvision.datasets.folder"]
    return None if dataset.loader in (folder.default_loader, folder.pil_loader) else dataset.loader


def _images_in_files(dataset: Any, name: str, paths: Column) -> Step:
    files = Stored(ListedImages(name, paths))
    if _users_loader(dataset) is not None:  # it gets each path as the object that is listed
        return WithColumn(files, name, paths, one_by_one=True)
    mode = _mode_of_timm(dataset) if is_timms(dataset) else "RGB"
    return Decode(files, name, Decoding("image", {"mode": mode}))


def _mode_of_timm(dataset: Any) -> str:
    if dataset.load_bytes or getattr(dataset, "additional_features", None) is not None:
        raise NoFastPath("it has load_bytes or additional_features")
    if dataset.input_img_mode not in ("RGB", "L"):
        raise NoFastPath(f"it has input_img_mode={dataset.input_img_mode!r}")
    return str(dataset.input_img_mode)


def _labels_of(dataset: Any) -> Column:
    name, labels = type(dataset).__name__, columns_of(dataset)[1]
    if name != "QMNIST":
        return Column(labels, calls_int=name not in _CIFAR)
    # A QMNIST target is a row of numbers, of which `compat` keeps the first: the class.
    if not dataset.compat:
        raise NoFastPath("it has compat=False")
    return Column(labels, 0, calls_int=True)


def _pixels_of(dataset: Any) -> tuple[Any, bool]:
    """Return the images that a dataset holds in memory, and whether their channels are last."""
    name = type(dataset).__name__
    # Of a list, NumPy would make a copy, which later writes would not reach.
    if not isinstance(dataset.data, torch.Tensor if name in _GREYSCALE else np.ndarray):
        raise NoFastPath(f"its data is in a {type(dataset.data).__name__}")
    pixels = np.asarray(dataset.data)
    if name in _GREYSCALE:
        usual = pixels.ndim == 3
    else:
        usual = pixels.ndim == 4 and pixels.shape[1 if name == "SVHN" else -1] == 3
    if not usual or pixels.dtype != np.uint8:
        raise NoFastPath("its data is not what the class loads")
    if name not in _CIFAR:
        return pixels, False
    # CIFAR's array is a view with its channels last, of memory that has them first.
    planes = pixels.transpose(0, 3, 1, 2)
    return (planes, False) if planes.flags.c_contiguous else (pixels, True)
