"""Converts the well-known datasets of PyTorch and torchvision to tables.

Only exact types are converted, since a subclass may have its own `__getitem__`.
"""

import sys
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import ints
from stoker.batch import transport
from stoker.batch.box import positions
from stoker.formats import memory
from stoker.formats.images import Images
from stoker.formats.options import Options
from stoker.images.recognition import NoFastPath, compile_program
from stoker.steps.concat import Concat
from stoker.steps.join import Join
from stoker.steps.select import Select
from stoker.steps.step import Step
from stoker.steps.stored import Stored
from stoker.steps.subset import Subset
from stoker.steps.transform import Transform
from stoker.storage.paths import Paths
from stoker.table.output import Output, arranged
from stoker.table.table import Table

_GREYSCALE = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST")
_CIFAR = ("CIFAR10", "CIFAR100")
_VISION = (*_GREYSCALE, *_CIFAR, "SVHN", "ImageFolder")
_ALTERED_DATA = "its data is not what the class loads"

Converted = tuple[Step, Any]  # a step, and its fields as `default_collate` would arrange them


def as_table(dataset: Any) -> Table:
    """Returns a table that gives the same batches as the dataset, or raises `NoFastPath`."""
    try:
        step, structure = _convert(dataset, _field_names())
    except NoFastPath:
        raise
    except Exception as error:  # the loader falls back to indexing the dataset, as PyTorch does
        reason = f"it could not be read as a table ({type(error).__name__}: {error})"
        raise NoFastPath(reason) from error
    return Table(step, Output(structure))


def _field_names() -> Iterator[str]:
    return map(str, count())


def _convert(dataset: Any, names: Iterator[str]) -> Converted:
    """Converts a dataset, and any that it wraps, to a step and the structure of its batches.

    Each field takes the next of `names`, so that the fields of stacked datasets do not clash.
    """
    kind = type(dataset)
    if kind is data.TensorDataset:
        return _convert_tensors(dataset, names)
    if kind is data.Subset:
        return _convert_subset(dataset, names)
    if kind is data.ConcatDataset:
        return _convert_concat(dataset, names)
    if kind is data.StackDataset:
        return _convert_stack(dataset, names)
    # torchvision is optional. If this dataset is one of its own, it has been imported already.
    vision = sys.modules.get("torchvision.datasets")
    if kind.__name__ in _VISION and kind is getattr(vision, kind.__name__, None):
        return _convert_vision(dataset, image=next(names), label=next(names))
    raise NoFastPath(f"{kind.__name__} is not a known dataset")


def _convert_tensors(dataset: Any, names: Iterator[str]) -> Converted:
    if not dataset.tensors or not all(map(transport.is_plain, dataset.tensors)):
        raise NoFastPath("its tensors are not plain ones on the CPU")
    arrays = {next(names): tensor for tensor in dataset.tensors}
    return _step_from_arrays(arrays), list(arrays)


def _convert_subset(dataset: Any, names: Iterator[str]) -> Converted:
    step, structure = _convert(dataset.dataset, names)
    indices = np.asarray(dataset.indices)
    if indices.dtype.kind not in "iu" or indices.ndim != 1:
        raise NoFastPath("the indices of its Subset are not ints")
    return Subset(step, positions(indices, step.schema.length)), structure


def _convert_concat(dataset: Any, names: Iterator[str]) -> Converted:
    # Each part counts its fields from 0, so that matching fields get the same name.
    parts = [_convert(part, _field_names()) for part in dataset.datasets]
    steps, structures = zip(*parts, strict=True)
    alike = all(structure == structures[0] for structure in structures)
    sizes = np.cumsum([step.schema.length for step in steps]).tolist()
    if not alike or sizes != dataset.cumulative_sizes:
        raise NoFastPath("the parts of its ConcatDataset differ")
    renamed = {old: next(names) for old in steps[0].schema.visible}
    step = Select(Concat(steps), {new: old for old, new in renamed.items()})
    return step, arranged(structures[0], renamed.__getitem__)


def _convert_stack(dataset: Any, names: Iterator[str]) -> Converted:
    named = isinstance(dataset.datasets, dict)
    parts = dataset.datasets.values() if named else dataset.datasets
    steps, structures = zip(*[_convert(part, names) for part in parts], strict=True)
    step = steps[0]
    for other in steps[1:]:
        step = Join(step, other, other.schema.visible, by_key=False)
    if named:
        return step, dict(zip(dataset.datasets, structures, strict=True))
    return step, list(structures)


def _convert_vision(dataset: Any, image: str, label: str) -> Converted:
    """Converts a torchvision dataset of images and labels, together with its transform."""
    if dataset.target_transform is not None:
        raise NoFastPath("it has a target_transform")
    if dataset.transform is None or compile_program(dataset.transform, pil=True).ends_as_pil:
        raise NoFastPath("its transform makes no tensor")
    if type(dataset).__name__ == "ImageFolder":
        step: Step = Select(_image_folder(dataset), {image: "image", label: "label"})
        channels_last = False
    else:
        labels = _targets(dataset)
        pixels, channels_last = _pixels(dataset)
        if labels.ndim != 1:
            raise NoFastPath(_ALTERED_DATA)
        step = _step_from_arrays({image: pixels, label: labels})
    return Transform(step, image, dataset.transform, channels_last, pil=True), [image, label]


def _image_folder(dataset: Any) -> Step:
    folder = sys.modules["torchvision.datasets.folder"]
    usual = dataset.loader in (folder.default_loader, folder.pil_loader)
    if not usual or sys.modules["torchvision"].get_image_backend() != "PIL":
        raise NoFastPath("it has a loader of its own")
    paths = Paths(path for path, _ in dataset.samples)
    labels = _labels([label for _, label in dataset.samples])
    return Stored(Images(paths, labels, ["image", "label"]))


def _targets(dataset: Any) -> Any:
    """Returns the labels of a dataset that holds its images in memory."""
    name = type(dataset).__name__
    labels = dataset.labels if name == "SVHN" else dataset.targets
    if name in _CIFAR:  # the others call int() on a label
        return _labels(labels)
    if name == "QMNIST":
        # A QMNIST target is a row of numbers, of which `compat` keeps the first: the class.
        if not dataset.compat:
            raise NoFastPath("it has compat=False")
        labels = labels[:, 0]
    return ints(np.asarray(labels))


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


def _step_from_arrays(arrays: dict[str, Any]) -> Step:
    return Stored(memory.open_source(arrays, Options()))


def _labels(labels: Any) -> Any:
    """Returns labels as an array, or raises `NoFastPath` if they might collate in another way."""
    if isinstance(labels, torch.Tensor | np.ndarray) and np.asarray(labels).dtype.kind in "biuf":
        return np.asarray(labels)
    if not isinstance(labels, list | tuple) or not set(map(type, labels)) <= {int, np.int64}:
        raise NoFastPath("its targets are not ints")
    return np.fromiter(labels, np.int64, len(labels))
