"""Describes which part of each row a reader wants, and in what form."""

import operator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch.values import Ragged, Values, as_array, no_dense_rows, objects, stacked_if_alike

# Positions on one axis of a row, none negative. An int drops the axis, and None is all of it.
Axis = int | range | tuple[int, ...] | None
Shape = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Box:
    """A part of each row of one field. Axes are cut independently, as in h5py."""

    axes: tuple[Axis, ...] = ()
    origins: Ints | None = None  # [rows, axes]: added to the positions, row by row
    span: int | None = None  # read this many consecutive rows for each row, along a new axis 1
    batch_axis: int = 0  # where the row axis should lie in memory; readers may ignore it
    unscaled: bool = False  # leave out the last cast and normalisation, for a device to do
    # "dense": one array, unless the field is declared ragged. "loose": rows may differ in shape.
    # "encoded": like "loose", and items may stay undecoded. "shape": each row's shape, not values.
    form: Literal["dense", "loose", "encoded", "shape"] = "dense"

    def for_rows(self, rows: Ints | slice) -> "Box":
        """Return the box for a subset of the rows that it was made for."""
        return self if self.origins is None else replace(self, origins=self.origins[rows])

    def shape(self, row: Shape) -> Shape:
        """Return the shape that a row of shape `row` has once it is cut."""
        pairs = zip_longest(self.axes, row)
        return tuple(
            size if axis is None else len(axis) for axis, size in pairs if not isinstance(axis, int)
        )

    def cut_shapes(self, shapes: Ints) -> Ints:
        """Apply `shape` to each row of an array of shapes."""
        if not self.axes:
            return shapes
        left = [self.shape(shape) for shape in shapes.tolist()]
        return np.array(left, np.int64).reshape(len(shapes), -1)

    @property
    def whole(self) -> bool:
        """Whether the box selects all of each row."""
        return self.origins is None and all(axis is None for axis in self.axes)

    def slices(self, count: int) -> list[tuple[slice, ...]] | None:
        """Return the box of each of `count` rows as slices, or None if it is whole or has gaps."""
        runs = [axis for axis in self.axes if isinstance(axis, range) and axis.step == 1]
        if not runs or len(runs) + self.axes.count(None) < len(self.axes):
            return None
        origins = [[0] * len(self.axes)] * count if self.origins is None else self.origins.tolist()
        return [tuple(map(_shifted, self.axes, origin)) for origin in origins]

    def within(self, axes: tuple[Axis, ...]) -> "Box | None":
        """Express this box, which indexes `row[axes]`, as a box of the whole row.

        Returns None if that is impossible: origins can only shift an axis that has a step of 1.
        """
        merged: list[Axis] = []
        kept = [i for i, axis in enumerate(axes) if not isinstance(axis, int)]
        origins = None
        if self.origins is not None:
            origins = np.zeros((len(self.origins), len(axes)), np.int64)
        for i, first in enumerate(axes):
            own_axis = kept.index(i) if i in kept else len(self.axes)
            merged.append(
                _compose(first, self.axes[own_axis] if own_axis < len(self.axes) else None)
            )
            if origins is not None and self.origins is not None and own_axis < len(self.axes):
                origins[:, i] = self.origins[:, own_axis]
                unit_step = first is None or (isinstance(first, range) and first.step == 1)
                if not unit_step and origins[:, i].any():
                    return None
        return replace(self, axes=tuple(merged), origins=origins)

    def cut(self, values: Values) -> Values:
        """Cut the box out of whole rows. A reader that reads less must give the same result."""
        if self.form == "shape":
            if type(values) is Ragged and isinstance(values.values, np.ndarray):
                return self.cut_shapes(ragged_shapes(values.lengths, values.values.shape[1:]))
            array = as_array(values)
            if array.dtype == object and array.ndim == 1:
                return self.cut_shapes(ints([np.shape(row) for row in array]))
            return self.cut_shapes(np.tile(ints(array.shape[1:]), (len(array), 1)))
        if self.whole:
            return values
        array = as_array(values)
        if self.span is not None:
            flat = array.reshape(-1, *array.shape[2:])
            origins = None if self.origins is None else np.repeat(self.origins, self.span, 0)
            flat = as_array(replace(self, span=None, origins=origins).cut(flat))
            return flat.reshape(len(array), self.span, *flat.shape[1:])
        if self.origins is None and array.ndim > len(self.axes):
            return np.array(_cut(array, (None, *self.axes), (0,) * array.ndim), order="C")
        return self._cut_each(array)

    def _cut_each(self, array: Array) -> Array:
        """Cut row by row, for rows that differ in shape or origin."""
        origins = self.origins
        if origins is None:
            origins = np.zeros((len(array), len(self.axes)), int)
        pairs = zip(array, origins, strict=True)
        rows = [_cut(np.asarray(row), self.axes, origin) for row, origin in pairs]
        if array.ndim == 1 and None in self.axes and self.origins is None:
            return objects(rows)
        if not rows:
            return no_dense_rows(self.shape(array.shape[1:]), array.dtype)
        return np.stack(rows) if len({row.shape for row in rows}) == 1 else objects(rows)


# The fields to read, and the part of each.
Wanted = dict[str, Box]

# All of each row: as one array, as rows that may differ in shape, or only their shapes.
WHOLE = Box()
LOOSE = Box(form="loose")
SHAPE = Box(form="shape")


def ragged_shapes(lengths: Ints, rest: Shape) -> Ints:
    """Return the shapes of rows that differ in their first axis only."""
    shapes = np.tile(ints([0, *rest]), (len(lengths), 1))  # type: ignore[arg-type]
    shapes[:, 0] = lengths
    return shapes


def positions(index: Any, size: int) -> Ints:
    """Convert an int, slice, ints or mask to positions in `range(size)`, or raise IndexError."""
    if isinstance(index, slice):
        return np.arange(*index.indices(size), dtype=np.int64)
    array = np.asarray(index)
    if array.dtype == bool and array.ndim:
        if array.shape != (size,):
            raise IndexError(f"a mask of shape {array.shape} does not fit a length of {size}")
        return np.flatnonzero(array)
    if not array.size:
        return np.zeros(array.shape, np.int64)
    if array.dtype.kind not in "iu" and type(index) is not int:
        raise IndexError(f"expected ints, a slice or a mask as the index, found {index!r:.80}")
    low, high = operator.index(array.min()), operator.index(array.max())
    if low < -size or high >= size:
        raise IndexError(f"index {high if high >= size else low} is out of range for length {size}")
    array = array.astype(np.int64, order="C")
    return np.where(array < 0, array + size, array) if low < 0 else array


def _shifted(axis: Axis, shift: int) -> slice:
    return slice(axis.start + shift, axis.stop + shift) if isinstance(axis, range) else slice(None)


def _compose(first: Axis, second: Axis) -> Axis:
    """Return the positions that `second` picks among those that `first` has picked."""
    if first is None:
        return second
    if second is None or isinstance(first, int):
        return first
    if isinstance(second, int):
        return first[second]
    if isinstance(first, range) and isinstance(second, range):
        start, step = first.start + second.start * first.step, first.step * second.step
        return range(start, start + len(second) * step, step)
    return tuple(first[i] for i in second)


def _cut(array: Array, axes: tuple[Axis, ...], origin: Any) -> Array:
    if array.dtype == object and 0 < array.ndim < len(axes):  # a window of ragged rows
        outer, rest = axes[: array.ndim], (axes[array.ndim :], origin[array.ndim :])
        inner = objects(_cut(np.asarray(item), *rest) for item in array.flat).reshape(array.shape)
        picked = _cut(inner, outer, origin)
        return picked if all(isinstance(axis, int) for axis in outer) else stacked_if_alike(picked)
    # Last axis first, so that an int, which drops its axis, does not renumber those still to cut.
    for number in reversed(range(len(axes))):
        axis, shift = axes[number], origin[number]
        if isinstance(axis, range) and axis.step == 1:
            array = array[(slice(None),) * number + (slice(axis.start + shift, axis.stop + shift),)]
        elif axis is not None:
            array = np.take(array, np.asarray(axis, np.int64) + shift, axis=number)
    return array
