"""Applies a NumPy index to each row by itself, for rows whose shape is not known beforehand."""

from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch.box import Box, Shape, parse_axes
from stoker.batch.field import Field
from stoker.batch.meaning import Dimension
from stoker.batch.values import Values, as_array, objects, stacked_if_alike


class RowIndexError(IndexError):
    """The index does not fit the row at `position` of a batch."""

    def __init__(self, position: int, error: IndexError) -> None:
        super().__init__(f"{error}. Leave out such rows with .filter, or use a slice.")
        self.position = position


def index_rows(values: Values, index: Any, axes: int) -> Array:
    """Return `row[index]` for each row, which has so many `axes`."""
    array, position = as_array(values), 0
    try:
        is_dense = array.ndim > axes and len(array)
        if is_dense and (box := parse_axes(index, array.shape[1:])) is not None:
            return as_array(Box(box).cut(array))
        rows = objects([None] * len(array))
        for position, row in enumerate(array):
            rows[position] = _index_row(np.asarray(row), _selectors_of(index, axes), axes)
    except IndexError as error:
        raise RowIndexError(position, error) from None
    return rows


def _index_row(row: Array, selectors: list[Any], axes: int) -> Any:
    if row.ndim < axes and row.dtype == object:  # a window, with an object for each of its rows
        row = stacked_if_alike(row)
    if row.ndim >= axes or row.dtype != object:
        return np.array(row[tuple(selectors)])
    end = [number for number, selector in enumerate(selectors) if _takes_axis(selector)][row.ndim]
    outer = row[(*selectors[:end], ...)]
    inner = (_index_row(np.asarray(item), selectors[end:], axes - row.ndim) for item in outer.flat)
    return stacked_if_alike(objects(inner).reshape(outer.shape))


def indexed_shape(shape: Shape, index: Any) -> Shape:
    """Return what `index` leaves of a shape. A slice of a ragged axis is ragged, however short."""
    selectors = _selectors_of(index, len(shape))
    numbers = [number for number, selector in enumerate(selectors) if _takes_axis(selector)]
    for number, size in zip(numbers, shape, strict=True):
        if size is None:
            selectors[number] = _fitting_any_size(selectors[number])
    # An axis of the result is ragged if it differs between two made-up rows.
    short, long = (
        np.broadcast_to(0, [length if size is None else size for size in shape])[
            tuple(selectors)
        ].shape
        for length in (1, 2)
    )
    return tuple(a if a == b else None for a, b in zip(short, long, strict=True))


def indexed_dimensions(field: Field, index: Any) -> tuple[Dimension, ...]:
    """Return what `index` leaves of a field's dimensions. A list may move axes, and leaves none."""
    selectors = [
        selector for selector in _selectors_of(index, len(field.shape)) if selector is not ...
    ]
    if not field.dimensions or any(np.ndim(selector) for selector in selectors):
        return ()
    found, axes = [], zip(field.dimensions, field.shape, strict=True)
    for selector in selectors:
        dimension, size = (Dimension(), 1) if selector is None else next(axes)
        if selector is None or selector == slice(None):
            found.append(dimension)
        elif isinstance(selector, slice):
            found.append(dimension.cut(size, range(size or 0)[selector]))
    return tuple(found)


def _fitting_any_size(selector: Any) -> Any:
    if isinstance(selector, slice):
        return slice(None)
    array = np.asarray(selector)
    return np.zeros(np.count_nonzero(array) if array.dtype == bool else array.shape, np.int64)


def _selectors_of(index: Any, axes: int) -> list[Any]:
    """The index with a selector an axis. `...` stays if it stands for none, as it has effects."""
    selectors = list(index) if isinstance(index, tuple) else [index]
    at = next(
        (number for number, selector in enumerate(selectors) if selector is ...), len(selectors)
    )
    if (omitted := axes - sum(map(_takes_axis, selectors))) < 0:
        raise IndexError(f"too many indices for a row with {axes} axes: {index!r}")
    if omitted:
        selectors[at : at + 1] = [slice(None)] * omitted
    return selectors


def _takes_axis(selector: Any) -> bool:
    return selector is not None and selector is not ...
