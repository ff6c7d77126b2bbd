"""Finds the user's own datasets and rows behind PyTorch's `Subset` and `ConcatDataset`."""

from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from stoker.datasets import guards
from stoker.errors import NoFastPath

_PLAIN_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor)


class Portion(NamedTuple):
    """The `rows` of one dataset, which are at these `positions` of a batch."""

    dataset: Any
    rows: list[Any]
    positions: list[int]


def portions_of(dataset: Any, rows: list[Any]) -> list[Portion]:
    """Return a batch's rows as the wrappers would pass them on. None of the user's code runs."""
    return _unwrap(Portion(dataset, rows, list(range(len(rows)))))


def _unwrap(portion: Portion) -> list[Portion]:
    dataset, rows, positions = portion
    if type(dataset) not in (data.Subset, data.ConcatDataset):
        return [portion]
    guards.check_code(dataset)
    if type(dataset) is data.Subset:
        if type(indices := dataset.indices) not in _PLAIN_SEQUENCES:
            raise NoFastPath(f"the indices of its Subset are a {type(indices).__name__}")
        return _unwrap(Portion(dataset.dataset, [indices[row] for row in rows], positions))
    if not set(map(type, rows)) <= {int, np.int64} or min(rows, default=0) < 0:
        raise NoFastPath("the indices of its ConcatDataset are negative, or not ints")
    ends = dataset.cumulative_sizes
    by_number: dict[int, Portion] = {}
    for row, position in zip(rows, positions, strict=True):
        if (number := bisect_right(ends, row)) not in by_number:
            by_number[number] = Portion(dataset.datasets[number], [], [])
        by_number[number].rows.append(row - ends[number - 1] if number else row)
        by_number[number].positions.append(position)
    return [inner for each in by_number.values() for inner in _unwrap(each)]
