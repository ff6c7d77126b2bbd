"""Notices changes to a known dataset whose batches are read ahead, without workers.

PyTorch would show a change in the very next batch. So before a batch is handed out, two things are
compared: the settings that its table was made with, and the contents of its rows.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain
from operator import call, is_, itemgetter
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
_BAD_LOOKUPS = (LookupError, TypeError)  # something has shrunk, or is no index

IsUnchanged = Callable[[], bool]  # tells whether some rows still hold what they did
Noter = Callable[[Ints], IsUnchanged]  # notes what some rows hold now


class Watch:
    """Without a dataset, it watches nothing."""

    def __init__(self, dataset: Any = None) -> None:
        # Settings are compared by identity if they lie in these live views, and else by value.
        self._containers: list[Collection[Any]] = []
        self._empty: list[Collection[Any]] = []  # such as the many kinds of hooks in each module
        self._getters: list[Callable[[], object]] = []
        self._note: Noter = partial(_note_all, [])
        if dataset is not None:
            self._note = _noter_of(dataset)
            self._watch_datasets(_distinct(wrappers.all_within(dataset)))
        self._members = list(chain.from_iterable(self._containers))
        self._values = list(map(call, self._getters))

    def has_same_settings(self) -> bool:
        members = list(chain.from_iterable(self._containers))
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and not any(self._empty)
            and list(map(call, self._getters)) == self._values
        )

    def note(self, rows: Ints) -> IsUnchanged:
        try:
            return partial(_is_unchanged, self._note(rows))
        except _BAD_LOOKUPS:
            return lambda: False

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
            (self._containers if inner else self._empty).append(inner)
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


def _is_unchanged(check: IsUnchanged) -> bool:
    try:
        return check()
    except _BAD_LOOKUPS:
        return False


def _noter_of(dataset: Any) -> Noter:
    members = list(map(_noter_of, wrappers.members_of(dataset)))
    if type(dataset) is data.Subset:
        return partial(_note_subset, members[0], dataset.indices)
    if type(dataset) is data.ConcatDataset:
        return partial(_note_concatenated, members, dataset.cumulative_sizes)
    noters = members or list(map(_noter_of_column, columns_of(dataset)))
    return noters[0] if len(noters) == 1 else partial(_note_all, noters)


def _note_all(noters: list[Noter], rows: Ints) -> IsUnchanged:
    return _all_of([note(rows) for note in noters])


def _all_of(checks: list[IsUnchanged]) -> IsUnchanged:
    return lambda: all(map(call, checks))


def _note_value(get: Callable[[], object]) -> IsUnchanged:
    noted = get()
    return lambda: get() == noted


def _note_subset(note_parent: Noter, indices: Any, rows: Ints) -> IsUnchanged:
    noted = wrappers.rows_in_parent(indices, rows)
    is_parent_unchanged = note_parent(noted)
    return lambda: (
        wrappers.rows_in_parent(indices, rows).tobytes() == noted.tobytes()
        and is_parent_unchanged()
    )


def _note_concatenated(members: list[Noter], ends: list[int], rows: Ints) -> IsUnchanged:
    runs = wrappers.runs_by_member(ends, np.sort(positions(rows, ends[-1])))
    return _all_of([members[number](run) for number, run in runs])


def _noter_of_column(column: Any) -> Noter:
    array = from_tensor(column) if isinstance(column, torch.Tensor) else column
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        return partial(_note_entries, column)
    # With its axes in the order of memory, a row is copied in one piece.
    array = array.transpose(0, *sorted(range(1, array.ndim), key=lambda n: -array.strides[n]))
    if array.ndim == 1 or is_small(array):
        return lambda rows: _note_value(lambda: array[rows].tobytes())
    # Comparing all the pixels would take as long as reading them. torch counts its own writes.
    middle = array[len(array) // 2]
    if isinstance(column, torch.Tensor) and not column.is_inference():
        return lambda _: _note_value(lambda: (column._version, middle.tobytes()))
    return lambda _: _note_value(middle.tobytes)


def _note_entries(column: Any, rows: Ints) -> IsUnchanged:
    """Entries that cannot change need only be the same objects, which is far quicker to see."""
    take = itemgetter(*rows.tolist(), rows[0])  # with a single index it would give no tuple
    entries = take(column)
    kinds = set(map(type, entries))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(entries)))
    if kinds <= {int, str}:
        return lambda: all(map(is_, take(column), entries))
    return _note_value(lambda: _frozen(take(column)))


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
