"""Looks through PyTorch's `Subset`, `ConcatDataset` and `StackDataset` to their members.

Only these exact types count, since a subclass may have a `__getitem__` of its own.
"""

import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import Ints
from stoker.batch.nested import children

WRAPPERS = frozenset({data.Subset, data.ConcatDataset, data.StackDataset})


def members_of(dataset: Any) -> list[Any]:
    if type(dataset) is data.Subset:
        return [dataset.dataset]
    return list(children(dataset.datasets)) if type(dataset) in WRAPPERS else []


def all_within(dataset: Any) -> list[Any]:
    """Return a dataset, and each that it wraps at any depth."""
    found = [dataset]
    for each in found:
        if type(each) in WRAPPERS:
            found += members_of(each)
    return found


def rows_in_parent(indices: Any, rows: Ints) -> Ints:
    """Look up rows in the indices of a `Subset`. Raises `TypeError` unless those are ints."""
    if isinstance(indices, torch.Tensor):
        indices = indices.numpy()
    if not isinstance(indices, np.ndarray):
        return np.asarray(array.array("q", [indices[row] for row in rows.tolist()]))
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise TypeError("the indices of a Subset are not ints")
    return indices[rows].astype(np.int64, copy=False)


def runs_by_member(ends: Sequence[int], ascending: Ints) -> Iterator[tuple[int, Ints]]:
    """Cut rows of a `ConcatDataset` into runs. Yield each member's number, and its rows in it.

    `ends` is its `cumulative_sizes`. The members without any of the rows cost nothing.
    """
    listed, start = ascending.tolist(), 0
    if listed[0] < 0:
        raise IndexError("a ConcatDataset is indexed from its end")
    while start < len(listed):
        number = bisect_right(ends, listed[start])
        stop = bisect_left(listed, ends[number], start)
        run = ascending[start:stop]
        yield number, run - ends[number - 1] if number else run
        start = stop
