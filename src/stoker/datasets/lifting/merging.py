"""Puts the samples of a `ConcatDataset`'s members together, in the order of the batch."""

from collections.abc import Sequence
from typing import Any

from stoker.batch import buffers
from stoker.datasets.lifting.varying import CONTAINERS, Each, Stack, resolved, rows_of, varies

Positions = Sequence[list[int]]  # in the batch, of each member's rows


def merged(values: Sequence[Any], positions: Positions) -> Any:
    """Return one value for all rows, from one for the rows of each member."""
    values = list(map(resolved, values))
    first, is_one_type = values[0], len(set(map(type, values))) == 1
    if is_one_type and isinstance(first, Stack):
        if len({(each.kind, each.array.dtype, each.row_shape) for each in values}) == 1:
            count = sum(map(len, positions))
            array = buffers.empty((count, *first.row_shape), first.array.dtype)
            for stack, chosen in zip(values, positions, strict=True):
                array[chosen] = stack.array
            return Stack(array, first.kind)
    if is_one_type and type(first) in CONTAINERS and all(map(varies, values)):
        if all(_keys_of(each) == _keys_of(first) for each in values):
            items = {k: merged([each[k] for each in values], positions) for k in _keys_of(first)}
            return items if type(first) is dict else type(first)(items.values())
    rows = [rows_of(each, len(chosen)) for each, chosen in zip(values, positions, strict=True)]
    return Each(interleaved(rows, positions))


def interleaved(rows: Sequence[Sequence[Any]], positions: Positions) -> list[Any]:
    """Return the rows of all members as one list."""
    found: list[Any] = [None] * sum(map(len, positions))
    for members_rows, chosen in zip(rows, positions, strict=True):
        for row, position in zip(members_rows, chosen, strict=True):
            found[position] = row
    return found


def _keys_of(container: Any) -> list[Any]:
    return list(container if type(container) is dict else range(len(container)))
