"""Recognises the well-known datasets of PyTorch and torchvision, by exact type, as tables."""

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
from stoker.steps.concat import Concat
from stoker.steps.join import Join
from stoker.steps.select import Select
from stoker.steps.step import Step
from stoker.steps.stored import Stored
from stoker.steps.subset import Subset
from stoker.steps.transform.known import NotKnown, compile_program
from stoker.steps.transform.step import Transform
from stoker.storage.paths import Paths
from stoker.table.output import Output, arranged
from stoker.table.table import Table

_GREY = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST")


def as_table(dataset: Any) -> Table:
    """A table with the dataset's own batches, or `NotKnown` with the reason."""
    try:
        step, structure = _convert(dataset, count())
    except NotKnown:
        raise
    except Exception as error:  # PyTorch's path will raise it in PyTorch's way
        raise NotKnown(
            f"it could not be read as a table ({type(error).__name__}: {error})"
        ) from error
    return Table(step, Output(structure))


def _convert(dataset: Any, numbers: Iterator[int]) -> tuple[Step, Any]:
    """A step, and its fields in the structure that `default_collate` would give."""
    kind = type(dataset)
    if kind is data.TensorDataset:
        if not dataset.tensors or not all(map(transport.is_plain, dataset.tensors)):
            raise NotKnown("its tensors are not plain ones on the CPU")
        arrays = {str(next(numbers)): tensor for tensor in dataset.tensors}
        return _stored(arrays), list(arrays)
    if kind is data.Subset:
        step, structure = _convert(dataset.dataset, numbers)
        if np.asarray(dataset.indices).dtype.kind not in "iu" or np.ndim(dataset.indices) != 1:
            raise NotKnown("the indices of its Subset are not ints")
        return Subset(step, positions(dataset.indices, step.schema.length)), structure
    if kind is data.ConcatDataset:
        steps, structures = zip(
            *(_convert(part, count()) for part in dataset.datasets), strict=True
        )
        sizes = np.cumsum([step.schema.length for step in steps]).tolist()
        if (
            any(structure != structures[0] for structure in structures)
            or sizes != dataset.cumulative_sizes
        ):
            raise NotKnown("the parts of its ConcatDataset differ")
        names = {old: str(next(numbers)) for old in steps[0].schema.visible}
        return Select(Concat(steps), {new: old for old, new in names.items()}), arranged(
            structures[0], names.__getitem__
        )
    if kind is data.StackDataset:
        named = isinstance(dataset.datasets, dict)
        parts = [
            _convert(part, numbers)
            for part in (dataset.datasets.values() if named else dataset.datasets)
        ]
        step = parts[0][0]
        for other, _ in parts[1:]:
            step = Join(step, other, other.schema.visible, by_key=False)
        inner = [structure for _, structure in parts]
        return step, dict(zip(dataset.datasets, inner, strict=True)) if named else inner
    vision = sys.modules.get("torchvision.datasets")
    if vision and kind is getattr(vision, kind.__name__, None):
        return _vision(dataset, kind.__name__, str(next(numbers)), str(next(numbers)))
    raise NotKnown(f"{kind.__name__} is not a known dataset")


def _stored(arrays: dict[str, Any]) -> Step:
    return Stored(memory.open_source(arrays, Options()))


def _vision(dataset: Any, name: str, image: str, label: str) -> tuple[Step, Any]:
    if name not in (*_GREY, "CIFAR10", "CIFAR100", "SVHN", "ImageFolder"):
        raise NotKnown(f"{name} is not a known dataset")
    if dataset.target_transform is not None:
        raise NotKnown("it has a target_transform")
    if dataset.transform is None or compile_program(dataset.transform, pil=True).ends_as_pil:
        raise NotKnown("its transform makes no tensor")
    channels_last = False
    if name == "ImageFolder":
        folder = sys.modules["torchvision.datasets.folder"]
        if (
            dataset.loader not in (folder.default_loader, folder.pil_loader)
            or sys.modules["torchvision"].get_image_backend() != "PIL"
        ):
            raise NotKnown("it has a loader of its own")
        source = Images(
            Paths(path for path, _ in dataset.samples),
            _labels([y for _, y in dataset.samples]),
            ["image", "label"],
        )
        step: Step = Select(Stored(source), {image: "image", label: "label"})
    else:
        labels = dataset.labels if name == "SVHN" else dataset.targets
        if name == "QMNIST" and not dataset.compat:
            raise NotKnown("it has compat=False")
        if name.startswith("CIFAR"):  # the others call int() on a label
            labels = _labels(labels)
        else:
            labels = ints(np.asarray(labels[:, 0] if name == "QMNIST" else labels))
        pixels = np.asarray(dataset.data)
        channels = () if name in _GREY else (pixels.shape[1 if name == "SVHN" else -1],)
        if (
            pixels.dtype != np.uint8
            or pixels.ndim != 3 + len(channels)
            or channels not in ((), (3,))
            or labels.ndim != 1
        ):
            raise NotKnown("its data is not what the class loads")
        # CIFAR's array is a view with its channels last, of memory that has them first.
        planes = pixels.transpose(0, 3, 1, 2) if name.startswith("CIFAR") else pixels
        channels_last = planes is not pixels and not planes.flags.c_contiguous
        step = _stored({image: pixels if channels_last else planes, label: labels})
    return Transform(step, image, dataset.transform, channels_last, pil=True), [
        image,
        label,
    ]


def _labels(labels: Any) -> Any:
    if isinstance(labels, torch.Tensor | np.ndarray) and np.asarray(labels).dtype.kind in "biuf":
        return np.asarray(labels)
    if not isinstance(labels, list | tuple) or not set(map(type, labels)) <= {int, np.int64}:
        raise NotKnown("its targets are not ints")
    return ints(labels)
