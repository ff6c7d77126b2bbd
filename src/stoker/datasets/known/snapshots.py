"""Copies a known dataset at the start of an epoch, as starting PyTorch's workers would.

A change in mid-epoch then shows in the next epoch, even if no worker is started.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import Array
from stoker.batch.nested import map_leaves
from stoker.batch.transport import is_plain
from stoker.datasets.known import vision, wrappers
from stoker.datasets.lifting.varying import is_immutable

_MOST_COPIED = 16 << 20  # bytes of an array that is compared row by row, or copied for workers


def snapshot(dataset: Any) -> Any:
    """Return the dataset with copies of its lists and small arrays, out of later writes' reach."""
    copies: dict[int, Any] = {}
    for each in reversed(wrappers.all_within(dataset)):  # members before their wrappers
        if id(each) not in copies:
            copies[id(each)] = _copy_dataset(each, lambda member: copies[id(member)])
    return copies[id(dataset)]


def has_mutable_entries(dataset: Any) -> bool:
    """Whether its lists hold objects that a snapshot shares with it, to judge by their first."""
    lists = [column for column in columns_of(dataset) if isinstance(column, list | tuple)]
    return not all(is_immutable(entries[0]) for entries in lists if entries)


def columns_of(dataset: Any) -> list[Any]:
    """Return the lists and arrays in which a dataset has an entry for each row."""
    if type(dataset) is data.Subset:
        return [dataset.indices]
    if type(dataset) is data.TensorDataset:
        return list(dataset.tensors)
    return vision.columns_of(dataset) if vision.is_dataset(dataset) else []


def is_small(array: Array | torch.Tensor) -> bool:
    return array.nbytes <= _MOST_COPIED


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
        return column.clone() if is_private and is_small(column) else column
    is_copied = type(column) is list or (type(column) is np.ndarray and is_small(column))
    return copy.copy(column) if is_copied else column
