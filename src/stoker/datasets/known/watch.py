"""Notices changes to a known dataset whose batches are read ahead, without workers.

PyTorch would show a change in the very next batch. So before a batch is handed out, two things are
compared: the settings that its table was made with, and the contents of its rows.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from operator import call, is_
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import Ints
from stoker.batch.box import positions
from stoker.batch.tensors import from_tensor
from stoker.batch.transport import is_plain
from stoker.datasets.known import vision, wrappers
from stoker.datasets.known.snapshots import columns_of, is_small
from stoker.datasets.lifting.varying import is_immutable
from stoker.steps.transform.views import views_of

_TRANSFORM_LIBRARIES = ("torchvision.", "timm.", "torch.nn.modules.container")
_LARGEST_OPTION = 1024  # bytes. Kernels take a number for each channel, but no matrix.

Contents = Callable[[Ints], object]  # gives what some rows hold, in a form that `==` compares


class Watch:
    """Without a dataset, it watches nothing."""

    def __init__(self, dataset: Any = None) -> None:
        # Settings are compared by identity if they lie in these live views, and else by value.
        self._containers: list[Collection[Any]] = []
        self._getters: list[Callable[[], object]] = []
        self._contents: Contents = lambda _: None
        if dataset is not None:
            self._contents = _contents_of(dataset)
            self._watch_datasets(_distinct(wrappers.all_within(dataset)))
        self._members = list(chain.from_iterable(self._containers))
        self._values = list(map(call, self._getters))

    def has_same_settings(self) -> bool:
        members = list(chain.from_iterable(self._containers))
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and list(map(call, self._getters)) == self._values
        )

    def contents(self, rows: Ints) -> object:
        try:
            return self._contents(rows)
        except (LookupError, TypeError):  # something has shrunk, or is no index
            return object()

    def _watch_datasets(self, datasets: list[Any]) -> None:
        self._getters.append(torch.get_default_dtype)
        for dataset in datasets:
            attributes = vars(dataset)
            self._containers.append(attributes.values())
            for name in attributes.keys() & {"tensors", "datasets", "cumulative_sizes"}:
                found = attributes[name]
                self._containers.append(found.values() if isinstance(found, dict) else found)
            if vision.is_timms(dataset):
                self._containers.append(vars(dataset.reader).values())
            self._getters += [partial(_layout_of, column) for column in columns_of(dataset)]
        for transform in _distinct(x.transform for x in datasets if vision.is_dataset(x)):
            self._watch_transform(transform)

    def _watch_transform(self, value: Any) -> None:
        """Watch a transform or one of its options, as far as kernels may stand in for it.

        The user's own transforms run when their batch is due, unless they only make views.
        """
        inner: Collection[Any] = ()
        if isinstance(value, np.ndarray | torch.Tensor):
            if value.nbytes <= _LARGEST_OPTION and not getattr(value, "requires_grad", False):
                self._getters.append(partial(_frozen, value))
        elif isinstance(value, list | tuple | dict):
            inner = value.values() if isinstance(value, dict) else value
        elif type(value).__module__.startswith(_TRANSFORM_LIBRARIES):
            inner = getattr(value, "__dict__", {}).values() if callable(value) else ()
        elif callable(value) and (calls := _calls_of(value)):
            self._getters.append(partial(_calls_of, value))
            inner = tuple(_distinct(transform for transform, _ in calls))
        if not isinstance(inner, tuple):
            self._containers.append(inner)
        for each in inner:
            self._watch_transform(each)


def _distinct(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())


def _calls_of(transform: Any) -> list[tuple[Any, int]]:
    views = views_of(transform)
    return views.calls if views else []


def _layout_of(column: Any) -> object:
    """Return a column's length, and how and where it lies in memory."""
    if isinstance(column, torch.Tensor):
        return column.shape, column.stride(), column.dtype, column.data_ptr()
    if isinstance(column, np.ndarray):
        return column.shape, column.strides, column.dtype
    return len(column)


def _contents_of(dataset: Any) -> Contents:
    members = list(map(_contents_of, wrappers.members_of(dataset)))
    if type(dataset) is data.Subset:
        return partial(_contents_of_subset, members[0], dataset.indices)
    if type(dataset) is data.ConcatDataset:
        return partial(_contents_of_concatenated, members, dataset.cumulative_sizes)
    sources = members or list(map(_contents_of_column, columns_of(dataset)))
    return lambda rows: [contents(rows) for contents in sources]


def _contents_of_subset(parent: Contents, indices: Any, rows: Ints) -> object:
    rows = wrappers.rows_in_parent(indices, rows)
    return rows.tobytes(), parent(rows)


def _contents_of_concatenated(members: list[Contents], ends: list[int], rows: Ints) -> object:
    runs = wrappers.runs_by_member(ends, np.sort(positions(rows, ends[-1])))
    return [members[number](run) for number, run in runs]


def _contents_of_column(column: Any) -> Contents:
    array = from_tensor(column) if isinstance(column, torch.Tensor) else column
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        return partial(_contents_of_list, column)
    # With its axes in the order of memory, a row is copied in one piece.
    array = array.transpose(0, *sorted(range(1, array.ndim), key=lambda n: -array.strides[n]))
    if array.ndim == 1 or is_small(array):
        return lambda rows: array[rows].tobytes()
    # Comparing all the pixels would take as long as reading them. torch counts its own writes.
    middle = array[len(array) // 2]
    if isinstance(column, torch.Tensor) and not column.is_inference():
        return lambda _: (column._version, middle.tobytes())
    return lambda _: middle.tobytes()


def _contents_of_list(column: Any, rows: Ints) -> object:
    entries = [column[row] for row in rows.tolist()]
    kinds = set(map(type, entries))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(entries)))
    return entries if kinds <= {int, str} else _frozen(entries)


def _frozen(value: Any) -> object:
    """Return a copy that `==` compares, types and all. That of an unknown object equals none."""
    kind = type(value)
    if kind in (list, tuple, dict):
        return kind, *map(_frozen, value.items() if kind is dict else value)
    if kind is torch.Tensor and is_plain(value):
        return kind, _frozen(from_tensor(value))
    if kind is np.ndarray:
        cells = _frozen(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return value.dtype, value.shape, cells
    return (kind, value) if is_immutable(value) else object()
