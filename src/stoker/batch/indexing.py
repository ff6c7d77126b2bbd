"""Reads a NumPy index into a row: as a box where it is one, and else for each row by itself."""

from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch.box import Axis, Box, Shape, positions
from stoker.batch.field import Field
from stoker.batch.meaning import Dimension
from stoker.batch.values import Values, as_array, objects, stacked_if_alike
from stoker.errors import BadItem


class RowIndexError(BadItem, IndexError):
    """The index does not fit one row."""


def selectors_of(index: Any, axes: int) -> list[Any]:
    """Return the index with a selector for each axis.

    A `...` that stands for no axis stays, since it can make NumPy reorder the others.
    """
    selectors = list(np.index_exp[index])
    ellipses = [number for number, selector in enumerate(selectors) if selector is ...]
    omitted = axes - sum(map(takes_axis, selectors))
    if omitted < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for {axes} axes: {index!r:.80}")
    if omitted:
        start = ellipses[0] if ellipses else len(selectors)
        selectors[start : start + 1] = [slice(None)] * omitted
    return selectors


def takes_axis(selector: Any) -> bool:
    return selector is not None and selector is not ...


def parse_axes(index: Any, shape: Shape) -> tuple[Axis, ...] | None:
    """Convert a NumPy index into one row to the axes of a box.

    Returns None if the index cuts a ragged axis, or adds or reorders axes.
    """
    if _reshapes(list(np.index_exp[index])):
        return None
    selectors = [each for each in selectors_of(index, len(shape)) if each is not ...]
    if sum(np.ndim(selector) > 0 for selector in selectors) > 1:
        raise IndexError(f"at most one axis of a row can take a list of positions: {index!r}")
    axes: list[Axis] = []
    for selector, size in zip(selectors, shape, strict=True):
        if isinstance(selector, slice) and selector == slice(None):
            axes.append(None)
        elif size is None:
            return None
        elif isinstance(selector, slice):
            axes.append(range(size)[selector])
        else:
            found = positions(selector, size)
            axes.append(tuple(found.tolist()) if found.ndim else int(found))
    return tuple(axes)


def _reshapes(selectors: list[Any]) -> bool:
    """Return whether NumPy would add or reorder axes for this index.

    `None` adds an axis. A list's axis comes first if a slice separates the list from an int.
    """
    if any(selector is None for selector in selectors):
        return True
    picks = [i for i, x in enumerate(selectors) if x is not ... and not isinstance(x, slice)]
    one_list = sum(np.ndim(selectors[i]) > 0 for i in picks) == 1
    return one_list and picks[-1] - picks[0] >= len(picks)


def index_rows(values: Values, index: Any, axes: int) -> Array:
    """Return `row[index]` for each row, which has so many `axes`."""
    array, position = as_array(values), 0
    try:
        is_dense = array.ndim > axes and len(array)
        if is_dense and (box := parse_axes(index, array.shape[1:])) is not None:
            return as_array(Box(box).cut(array))
        rows = objects([None] * len(array))
        for position, row in enumerate(array):
            rows[position] = _index_row(np.asarray(row), selectors_of(index, axes), axes)
    except IndexError as error:
        remedy = "Leave out such rows with .filter, or use a slice."
        raise RowIndexError(f"{error}. {remedy}", position) from None
    return rows


def _index_row(row: Array, selectors: list[Any], axes: int) -> Any:
    if row.ndim < axes and row.dtype == object:  # a window, with an object for each of its rows
        row = stacked_if_alike(row)
    if row.ndim >= axes or row.dtype != object:
        return np.array(row[tuple(selectors)])
    end = [number for number, selector in enumerate(selectors) if takes_axis(selector)][row.ndim]
    outer = row[(*selectors[:end], ...)]
    inner = (_index_row(np.asarray(item), selectors[end:], axes - row.ndim) for item in outer.flat)
    return stacked_if_alike(objects(inner).reshape(outer.shape))


def indexed_shape(shape: Shape, index: Any) -> Shape:
    """Return what `index` leaves of a shape. A slice of a ragged axis is ragged, however short."""
    selectors = selectors_of(index, len(shape))
    numbers = [number for number, selector in enumerate(selectors) if takes_axis(selector)]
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
    selectors = [each for each in selectors_of(index, len(field.shape)) if each is not ...]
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
