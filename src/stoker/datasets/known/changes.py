"""Makes a change to a dataset show when it would under PyTorch, although batches are read ahead.

Without workers that is in the very next batch, so the dataset is watched. With workers it is in the
next epoch, so batches are read from a snapshot.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import Array, Ints
from stoker.batch.box import positions
from stoker.batch.nested import map_leaves
from stoker.batch.tensors import from_tensor
from stoker.batch.transport import is_plain
from stoker.datasets.known import vision, wrappers

_MOST_COPIED = 16 << 20  # bytes of an array that is compared row by row, or copied for workers
_TRANSFORM_LIBRARIES = ("torchvision.", "timm.", "torch.nn.modules.container")

Contents = Callable[[Ints], object]  # gives what some rows hold, in a form that `==` compares


@dataclass(frozen=True)
class Watch:
    """Notices changes to the attributes that a table was made from, and to the values of rows.

    By default it watches nothing.
    """

    _contents: Contents = len
    _containers: list[Collection[Any]] = field(default_factory=list)  # live views of attributes
    _attributes: list[Any] = field(default_factory=list)  # all that those held at the start
    _columns: list[Any] = field(default_factory=list)
    _layouts: list[object] = field(default_factory=list)  # of the columns, at the start

    @classmethod
    def of(cls, dataset: Any) -> "Watch":
        datasets = list(_distinct(wrappers.all_within(dataset)))
        containers = [container for each in datasets for container in _containers_of(each)]
        columns = [column for each in datasets for column in _columns_of(each)]
        attributes = list(chain.from_iterable(containers))
        layouts = list(map(_layout_of, columns))
        return cls(_contents_of(dataset), containers, attributes, columns, layouts)

    def has_same_attributes(self) -> bool:
        now = list(chain.from_iterable(self._containers))
        return len(now) == len(self._attributes) and all(map(is_, now, self._attributes))

    def has_same_layouts(self) -> bool:
        """Whether each column has the length that it had, and lies in the same memory."""
        return list(map(_layout_of, self._columns)) == self._layouts

    def contents(self, rows: Ints) -> object:
        try:
            return self._contents(rows)
        except (LookupError, TypeError):  # something has shrunk, or is no index
            return object()

    def still_hold(self, rows: Ints, contents: object) -> bool:
        try:
            return self.contents(rows) == contents
        except (ValueError, RuntimeError):  # an array in a list has been replaced
            return False


def snapshot(dataset: Any) -> Any:
    """Return the dataset with copies of its lists and small arrays, out of later writes' reach."""
    copies: dict[int, Any] = {}
    for each in reversed(wrappers.all_within(dataset)):  # members before their wrappers
        if id(each) not in copies:
            copies[id(each)] = _copy_dataset(each, lambda member: copies[id(member)])
    return copies[id(dataset)]


def _copy_dataset(dataset: Any, copy_of: Callable[[Any], Any]) -> Any:
    clone, kind = copy.copy(dataset), type(dataset)
    if kind is data.Subset:
        clone.dataset = copy_of(dataset.dataset)
        clone.indices = _copy_column(dataset.indices)
    elif kind in wrappers.WRAPPERS:
        clone.datasets = map_leaves(copy_of, dataset.datasets)
    elif kind is data.TensorDataset:
        clone.tensors = tuple(map(_copy_column, dataset.tensors))
    elif vision.is_timms(dataset):
        clone.reader = copy.copy(dataset.reader)
        clone.reader.samples = _copy_column(dataset.reader.samples)
    elif vision.is_dataset(dataset):
        for name in vision.column_names(dataset):
            setattr(clone, name, _copy_column(getattr(dataset, name)))
    return clone


def _copy_column(column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        # PyTorch's workers, too, see the writes to a shared tensor.
        is_private = is_plain(column) and not column.is_shared()  # type: ignore[no-untyped-call]
        return column.clone() if is_private and _is_small(column) else column
    is_copied = type(column) is list or (type(column) is np.ndarray and _is_small(column))
    return copy.copy(column) if is_copied else column


def _is_small(array: Array | torch.Tensor) -> bool:
    return array.nbytes <= _MOST_COPIED


def _distinct(items: list[Any]) -> Iterable[Any]:
    return {id(item): item for item in items}.values()


def _containers_of(dataset: Any) -> Iterator[Collection[Any]]:
    """Attributes may be assigned, and collections of tensors or of datasets may be edited."""
    attributes = vars(dataset)
    yield attributes.values()
    for name in attributes.keys() & {"tensors", "datasets", "cumulative_sizes"}:
        found = attributes[name]
        yield found.values() if isinstance(found, dict) else found
    if vision.is_timms(dataset):
        yield vars(dataset.reader).values()
    for name in attributes.keys() & {"transform", "target_transform"}:
        yield from _containers_of_transform(attributes[name])


def _containers_of_transform(transform: Any) -> Iterator[Collection[Any]]:
    """Only a library's transforms are watched. The user's own run when their batch is due."""
    is_watched = type(transform).__module__.startswith(_TRANSFORM_LIBRARIES)
    if not is_watched or not callable(transform) or not hasattr(transform, "__dict__"):
        return
    attributes = vars(transform)
    containers: list[Collection[Any]] = [attributes.values()]
    containers += [value for value in attributes.values() if type(value) is list]
    if isinstance(transform, torch.nn.Sequential):
        containers.append(transform._modules.values())
    yield from containers
    for inner in chain.from_iterable(containers):
        yield from _containers_of_transform(inner)


def _columns_of(dataset: Any) -> list[Any]:
    """Return the lists and arrays in which a dataset has an entry for each row."""
    if type(dataset) is data.Subset:
        return [dataset.indices]
    if type(dataset) is data.TensorDataset:
        return list(dataset.tensors)
    return vision.columns_of(dataset) if vision.is_dataset(dataset) else []


def _layout_of(column: Any) -> object:
    if isinstance(column, torch.Tensor) and is_plain(column):
        return column.shape, column.stride(), column.dtype, column.data_ptr()
    return column.__array_interface__ if isinstance(column, np.ndarray) else len(column)


def _contents_of(dataset: Any) -> Contents:
    members = list(map(_contents_of, wrappers.members_of(dataset)))
    if type(dataset) is data.Subset:
        return partial(_contents_of_subset, members[0], dataset.indices)
    if type(dataset) is data.ConcatDataset:
        return partial(_contents_of_concatenated, members, dataset.cumulative_sizes)
    sources = members or list(map(_contents_of_column, _columns_of(dataset)))
    return lambda rows: [contents(rows) for contents in sources]


def _contents_of_subset(parent: Contents, indices: Any, rows: Ints) -> object:
    rows = wrappers.rows_in_parent(indices, rows)
    return rows.tobytes(), parent(rows)


def _contents_of_concatenated(members: list[Contents], ends: list[int], rows: Ints) -> object:
    runs = wrappers.runs_by_member(ends, np.sort(positions(rows, ends[-1])))
    return [members[number](run) for number, run in runs]


def _contents_of_column(column: Any) -> Contents:
    if not isinstance(column, np.ndarray | torch.Tensor):
        return lambda rows: [column[row] for row in rows.tolist()]
    array = from_tensor(column) if isinstance(column, torch.Tensor) else column
    # With its axes in the order of memory, a row is copied in one piece.
    array = array.transpose(0, *sorted(range(1, array.ndim), key=lambda n: -array.strides[n]))
    if array.ndim == 1 or _is_small(array):
        return lambda rows: array[rows].tobytes()
    # Comparing all the pixels would take as long as reading them. torch counts its own writes.
    middle = array[len(array) // 2]
    if isinstance(column, torch.Tensor) and not column.is_inference():
        return lambda _: (column._version, middle.tobytes())
    return lambda _: middle.tobytes()
