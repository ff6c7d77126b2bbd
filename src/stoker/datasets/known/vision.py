"""Converts the image datasets of torchvision and timm to steps."""

import copy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.arrays import ints
from stoker.batch import transport
from stoker.batch.field import Decoding
from stoker.batch.tensors import from_tensor
from stoker.datasets.known.samples import DatasetTransform, Items
from stoker.errors import NoFastPath
from stoker.formats.arrays import memory
from stoker.formats.item_files import ItemFiles
from stoker.formats.options import Options
from stoker.media.image.operations.registry import Composed
from stoker.query.step import Step
from stoker.steps.decode.step import Decode
from stoker.steps.select import Select
from stoker.steps.stored import Stored
from stoker.steps.transform import stages
from stoker.steps.transform.options import TransformOptions
from stoker.storage.paths import Paths
from stoker.usercode.shipped import is_as_shipped

_GREYSCALE = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST")
_CIFAR = ("CIFAR10", "CIFAR100")
_FOLDERS = ("ImageFolder", "DatasetFolder")
# The known classes, by the module that exports them. A library is optional, and if a dataset is one
# of its own, it has been imported already.
_CLASSES = {
    "torchvision.datasets": (*_GREYSCALE, *_CIFAR, "SVHN", *_FOLDERS),
    "timm.data.dataset": ("ImageDataset",),
}
_ALTERED_DATA = "its data is not what the class loads"


@dataclass(frozen=True)
class _Data:
    """A step with an image field and a label field.

    If `targets` is None, the label field holds the labels. Otherwise it holds indices of `targets`.
    """

    step: Step
    targets: Sequence[Any] | None
    channels_last: bool = False
    loader: Any = None  # the function that turns the field "image" into an image, if it is Python


def is_vision_dataset(dataset: Any) -> bool:
    kind = type(dataset)
    return any(
        kind.__name__ in names and kind is getattr(sys.modules.get(module), kind.__name__, None)
        for module, names in _CLASSES.items()
    )


def skips_bad_images(dataset: Any) -> bool:
    """Whether a known dataset takes the next image in place of a bad one, as timm's does."""
    return type(dataset).__name__ == "ImageDataset"


def columns_of(dataset: Any) -> list[Any]:
    """Returns the lists and arrays from which a known dataset takes its samples."""
    if skips_bad_images(dataset):
        return [dataset.reader.samples]
    if (name := type(dataset).__name__) in _FOLDERS:
        return [dataset.samples]
    return [dataset.data, dataset.labels if name == "SVHN" else dataset.targets]


def convert(dataset: Any, image: str, label: str, one_by_one: bool) -> Step:
    """Converts a dataset with its transforms. With `one_by_one`, fields hold Python objects."""
    if not is_as_shipped(dataset) or (
        skips_bad_images(dataset) and not is_as_shipped(dataset.reader)
    ):
        raise NoFastPath("its class has code that was replaced")
    name, function = type(dataset).__name__, dataset.target_transform
    as_objects = one_by_one or function is not None
    if name in (*_FOLDERS, "ImageDataset"):
        data = _folder(dataset, image, label, as_objects)
    else:
        data = _in_memory(dataset, image, label, as_objects)
    transforms = tuple(each for each in (data.loader, dataset.transform) if each is not None)
    options = TransformOptions(
        Composed(transforms), (image,), channels_last=data.channels_last, pil=True
    )
    if function is not None and stages.are_tied([transforms, [function]]):
        raise NoFastPath("its transform and target_transform may share state or a seed")
    step = DatasetTransform(data.step, options, one_by_one)
    return step if data.targets is None else Items(step, label, data.targets, function)


def _folder(dataset: Any, image: str, label: str, as_objects: bool) -> _Data:
    if skips_bad_images(dataset):
        samples, mode, loader = _samples_of_timm(dataset), dataset.input_img_mode, None
    else:
        folder = sys.modules["torchvision.datasets.folder"]
        usual = dataset.loader in (folder.default_loader, folder.pil_loader)
        usual &= is_as_shipped(folder.default_loader)
        usual &= sys.modules["torchvision"].get_image_backend() == "PIL"
        samples, mode, loader = dataset.samples, "RGB", None if usual else dataset.loader
    if not isinstance(samples, list | tuple | np.ndarray):
        raise NoFastPath("its samples are not a list")
    paths, targets = [path for path, _ in samples], [target for _, target in samples]
    if skips_bad_images(dataset) and any(target is None for target in targets):
        raise NoFastPath("some of its images have no class")
    labels, numbers = None if as_objects else _labels(targets), np.arange(len(paths))
    if loader is not None:
        arrays = {image: numbers, label: numbers if labels is None else labels}
        return _Data(
            Items(_from_arrays(arrays), image, paths),
            targets if labels is None else None,
            loader=loader,
        )
    source = ItemFiles(Paths(paths), "image", numbers if labels is None else labels)
    step = Decode(Stored(source), "image", Decoding("image", {"mode": mode}))
    return _Data(
        Select(step, {image: "image", label: "label"}), targets if labels is None else None
    )


def _samples_of_timm(dataset: Any) -> Any:
    reader = type(dataset.reader)
    if (reader.__module__, reader.__name__) != (
        "timm.data.readers.reader_image_folder",
        "ReaderImageFolder",
    ):
        raise NoFastPath(f"it reads with {reader.__name__}")
    if dataset.load_bytes or getattr(dataset, "additional_features", None) is not None:
        raise NoFastPath("it has load_bytes or additional_features")
    if dataset.input_img_mode not in ("RGB", "L"):
        raise NoFastPath(f"it has input_img_mode={dataset.input_img_mode!r}")
    return dataset.reader.samples


def _in_memory(dataset: Any, image: str, label: str, as_objects: bool) -> _Data:
    (pixels, channels_last), targets = _pixels(dataset), _targets(dataset)
    if len(targets) != len(pixels):
        raise NoFastPath(_ALTERED_DATA)
    labels = None if as_objects else _labels(targets)
    if type(dataset).__name__ not in _CIFAR:  # the others call int() on a label
        targets = targets.tolist() if labels is None else targets
    step = _from_arrays(
        {image: pixels, label: np.arange(len(pixels)) if labels is None else labels}
    )
    return _Data(step, targets if labels is None else None, channels_last)


def _targets(dataset: Any) -> Any:
    """Returns a copy of the labels of a dataset that holds its images in memory."""
    name = type(dataset).__name__
    labels = columns_of(dataset)[1]
    if name in _CIFAR:
        if not isinstance(labels, list | tuple | np.ndarray | torch.Tensor):
            raise NoFastPath("its targets are not a list")
        return labels.clone() if isinstance(labels, torch.Tensor) else copy.copy(labels)
    if name == "QMNIST":
        # A QMNIST target is a row of numbers, of which `compat` keeps the first: the class.
        if not dataset.compat:
            raise NoFastPath("it has compat=False")
        labels = labels[:, 0]
    if np.ndim(labels) != 1:
        raise NoFastPath(_ALTERED_DATA)
    return ints(np.asarray(labels)).copy()


def _pixels(dataset: Any) -> tuple[Any, bool]:
    """Returns the images that a dataset holds in memory, and whether their channels are last."""
    name, pixels = type(dataset).__name__, np.asarray(dataset.data)
    if name in _GREYSCALE:
        usual = pixels.ndim == 3
    else:
        usual = pixels.ndim == 4 and pixels.shape[1 if name == "SVHN" else -1] == 3
    if not usual or pixels.dtype != np.uint8:
        raise NoFastPath(_ALTERED_DATA)
    if name not in _CIFAR:
        return pixels, False
    # CIFAR's array is a view with its channels last, of memory that has them first.
    planes = pixels.transpose(0, 3, 1, 2)
    return (planes, False) if planes.flags.c_contiguous else (pixels, True)


def _from_arrays(arrays: dict[str, Any]) -> Step:
    return Stored(memory.open_source(arrays, Options()))


def _labels(labels: Any) -> Any:
    """Returns labels as an array, or None if they might collate in another way than its rows."""
    if isinstance(labels, torch.Tensor | np.ndarray):
        plain = (
            transport.is_plain(labels)
            if isinstance(labels, torch.Tensor)
            else type(labels) is np.ndarray
        )
        array = from_tensor(labels) if isinstance(labels, torch.Tensor) else labels
        return array if plain and array.dtype.kind in "biuf" else None
    if not set(map(type, labels)) <= {int, np.int64}:
        return None
    return np.fromiter(labels, np.int64, len(labels))
