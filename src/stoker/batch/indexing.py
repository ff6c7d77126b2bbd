"""Applies a NumPy index to each row by itself, for rows whose shape is not known beforehand."""

from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch.box import Box, Shape, parse_axes
from stoker.batch.field import Field
from stoker.batch.meaning import Dimension
from stoker.batch.values import Values, as_array, objects, stacked_if_alike


class RowIndexError(IndexError):
    """The index does not fit the row at `place` of a batch."""

    def __init__(self, place: int, error: IndexError) -> None:
        super().__init__(f"{error}. Leave out such rows with .filter, or use a slice.")
        self.place = place


def index_rows(values: Values, index: Any, axes: int) -> Array:
    """Return `row[index]` for each row, which has so many `axes`."""
    array, place = as_array(values), 0
    try:
        is_dense = array.ndim > axes and len(array)
        if is_dense and (box := parse_axes(index, array.shape[1:])) is not None:
            return as_array(Box(box).cut(array))
        rows = objects([None] * len(array))
        for place, row in enumerate(array):
            rows[place] = _index_row(np.asarray(row), _parts_of(index, axes), axes)
    except IndexError as error:
        raise RowIndexError(place, error) from None
    return rows


def _index_row(row: Array, parts: list[Any], axes: int) -> Any:
    if row.ndim < axes and row.dtype == object:  # a window, with an object for each of its rows
        row = stacked_if_alike(row)
    if row.ndim >= axes or row.dtype != object:
        return np.array(row[tuple(parts)])
    end = [number for number, part in enumerate(parts) if _takes_axis(part)][row.ndim]
    outer = row[(*parts[:end], ...)]
    inner = (_index_row(np.asarray(item), parts[end:], axes - row.ndim) for item in outer.flat)
    return stacked_if_alike(objects(inner).reshape(outer.shape))


def indexed_shape(shape: Shape, index: Any) -> Shape:
    """Return what `index` leaves of a shape. A slice of a ragged axis is ragged, however short."""
    parts = _parts_of(index, len(shape))
    numbers = [number for number, part in enumerate(parts) if _takes_axis(part)]
    for number, size in zip(numbers, shape, strict=True):
        if size is None:
            parts[number] = _fitting_any_size(parts[number])
    # An axis of the result is ragged if it differs between two made-up rows.
    short, long = (
        np.broadcast_to(0, [length if size is None else size for size in shape])[tuple(parts)].shape
        for length in (1, 2)
    )
    return tuple(a if a == b else None for a, b in zip(short, long, strict=True))


def indexed_dimensions(field: Field, index: Any) -> tuple[Dimension, ...]:
    """Return what `index` leaves of a field's dimensions. A list may move axes, and leaves none."""
    parts = [part for part in _parts_of(index, len(field.shape)) if part is not ...]
    if not field.dimensions or any(np.ndim(part) for part in parts):
        return ()
    found, axes = [], zip(field.dimensions, field.shape, strict=True)
    for part in parts:
        dimension, size = (Dimension(), 1) if part is None else next(axes)
        if part is None or part == slice(None):
            found.append(dimension)
        elif isinstance(part, slice):
            found.append(dimension.cut(size, range(size or 0)[part]))
    return tuple(found)


def _fitting_any_size(part: Any) -> Any:
    if isinstance(part, slice):
        return slice(None)
    array = np.asarray(part)
    return np.zeros(np.count_nonzero(array) if array.dtype == bool else array.shape, np.int64)


def _parts_of(index: Any, axes: int) -> list[Any]:
    """The index with a part for each axis. `...` stays if it stands for none, as it has effects."""
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((number for number, part in enumerate(parts) if part is ...), len(parts))
    if (omitted := axes - sum(map(_takes_axis, parts))) < 0:
        raise IndexError(f"too many indices for a row with {axes} axes: {index!r}")
    if omitted:
        parts[at : at + 1] = [slice(None)] * omitted
    return parts


def _takes_axis(part: Any) -> bool:
    return part is not None and part is not ...
