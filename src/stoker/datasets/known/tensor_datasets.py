"""Gathers a batch of a `TensorDataset`, or of PyTorch's wrappers of some, at the time it is due.

Training loops write to such tensors, also through NumPy, where nothing counts the writes. Checking
a batch that was read ahead would take longer than gathering it.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from stoker.arrays import Ints, groups, ints
from stoker.batch import buffers
from stoker.batch.tensors import from_tensor, to_torch
from stoker.batch.transport import is_plain
from stoker.errors import NoFastPath

_SHORT_ROW = 1024  # bytes, below which a batch gains nothing from a recycled buffer
_MOST_COPIED = 16 << 20  # bytes of a tensor that is copied for an epoch


def holds_only_tensors(dataset: Any) -> bool:
    parts = parts_of(dataset)
    return all(map(holds_only_tensors, parts)) if parts else type(dataset) is data.TensorDataset


def parts_of(dataset: Any) -> list[Any]:
    """Return the datasets inside one of PyTorch's wrappers."""
    if type(dataset) is data.Subset:
        return [dataset.dataset]
    if type(dataset) not in (data.ConcatDataset, data.StackDataset):
        return []
    parts = dataset.datasets
    return list(parts.values() if isinstance(parts, dict) else parts)


def gather(dataset: Any, rows: Ints) -> Any:
    """Return what `default_collate` makes of these rows. Raises if that takes the samples."""
    kind = type(dataset)
    if kind is data.TensorDataset and all(map(is_plain, dataset.tensors)):
        return [_take(tensor, rows) for tensor in dataset.tensors]
    if kind is data.Subset:
        return gather(dataset.dataset, rows_in_parent(dataset, rows))
    if kind is data.StackDataset:
        parts = [gather(part, rows) for part in parts_of(dataset)]
        is_named = isinstance(dataset.datasets, dict)
        return dict(zip(dataset.datasets, parts, strict=True)) if is_named else parts
    if kind is data.ConcatDataset:
        numbers, slots, own_rows = zip(*rows_by_part(dataset, rows), strict=True)
        if len(numbers) <= len(rows) // 2 + 1:
            parts = list(map(gather, map(dataset.datasets.__getitem__, numbers), own_rows))
            return _merged(parts, slots)
    raise NoFastPath("its rows cannot be gathered")


def rows_in_parent(subset: Any, rows: Ints) -> Ints:
    if isinstance(indices := subset.indices, np.ndarray | torch.Tensor):
        return ints(np.asarray(indices)[rows])
    return np.fromiter(map(indices.__getitem__, rows.tolist()), np.int64, len(rows))


def rows_by_part(concat: Any, rows: Ints) -> Iterator[tuple[int, Ints, Ints]]:
    """Yield the number of each part that has some of the rows, their places, and its own rows."""
    starts = ints([0, *concat.cumulative_sizes])
    rows = np.where(rows < 0, rows + starts[-1], rows)
    for number, slots in groups(np.searchsorted(starts, rows, "right") - 1):
        yield number, slots, rows[slots] - starts[number]


def snapshot(dataset: Any) -> Any:
    """Return the dataset with copies of its small tensors, which later writes do not reach."""
    if type(dataset) is not data.TensorDataset and not parts_of(dataset):
        return dataset
    dataset, parts = copy.copy(dataset), list(map(snapshot, parts_of(dataset)))
    if not parts:
        dataset.tensors = tuple(x.clone() if _is_worth_copying(x) else x for x in dataset.tensors)
    elif type(dataset) is data.Subset:
        [dataset.dataset] = parts
    elif isinstance(dataset.datasets, dict):
        dataset.datasets = dict(zip(dataset.datasets, parts, strict=True))
    else:
        dataset.datasets = parts
    return dataset


def _is_worth_copying(tensor: Any) -> bool:
    return is_plain(tensor) and not tensor.is_shared() and tensor.nbytes <= _MOST_COPIED


def _take(tensor: torch.Tensor, rows: Ints) -> Any:
    array = from_tensor(tensor)
    if not array.flags.c_contiguous:
        return to_torch(np.ascontiguousarray(array[rows]))
    if array[:1].nbytes < _SHORT_ROW:
        return to_torch(array.take(rows, 0))
    # torch's own threads share a copy this short, which Stoker's would take too long to wake for.
    out = to_torch(buffers.empty((len(rows), *array.shape[1:]), array.dtype))
    return torch.index_select(tensor, 0, torch.from_numpy(rows), out=out)


def _merged(parts: list[Any], slots: Sequence[Ints]) -> Any:
    if isinstance(first := parts[0], dict):
        return {key: _merged([part[key] for part in parts], slots) for key in first}
    if isinstance(first, list):
        return [_merged(list(column), slots) for column in zip(*parts, strict=True)]
    if any((part.dtype, part.shape[1:]) != (first.dtype, first.shape[1:]) for part in parts):
        raise NoFastPath("its parts differ")
    arrays = list(map(from_tensor, parts))
    out = buffers.empty((sum(map(len, slots)), *first.shape[1:]), arrays[0].dtype)
    for array, own in zip(arrays, slots, strict=True):
        out[own] = array
    return to_torch(out)
