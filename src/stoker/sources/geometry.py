"""Maps the wanted box of each row to boxes of the stored array, mostly alike in every batch."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from stoker.arrays import Array, DType, Ints, ints
from stoker.batch import buffers
from stoker.batch.box import Axis
from stoker.sources.boxes import StoredBoxes

_MIN_SPLIT_BYTES = 256  # bytes: listed positions are read one by one if each stands for as many


@dataclass(frozen=True, eq=False)
class Geometry:
    """Maps the box of each row to boxes of the stored array, and to their targets in the result.

    Positions that are not a plain range are either read one by one (`split`), or read with all that
    lies between them and picked out afterwards (`surplus`).
    """

    shape: tuple[int, ...]  # of a row of the result, with what is read in surplus
    row_axis: int | None  # the stored axis along which rows lie
    columns: list[int]  # the other stored axes
    # By stored axis: where a box starts, its extent, and the axis of the result that it fills.
    corner: Ints
    extents: Ints
    out_axes: list[int]
    split: tuple[int, Ints] | None  # a stored axis, and the positions that get a box each
    surplus: list[tuple[int, Ints]]  # axes of the result, and the positions to keep of each

    def allocate(self, count: int, dtype: DType, batch_axis: int) -> tuple[Array, Array]:
        """Allocate a result, and return it with a view that has the rows on axis 0."""
        at = batch_axis if batch_axis <= len(self.shape) else 0
        out = buffers.empty((*self.shape[:at], count, *self.shape[at:]), dtype)
        return out, out.transpose(at, *range(at), *range(at + 1, out.ndim)) if at else out

    def boxes(
        self,
        segments: Ints,
        rows: Ints,
        origins: Ints | None,
        out: Array,
        steps: tuple[int, ...],
        positions: Ints,
    ) -> StoredBoxes:
        """Return the boxes that fill the rows `positions` of `out`, viewed with strides `steps`."""
        strides = ints([steps[axis] for axis in self.out_axes])
        starts = np.empty((len(rows), len(self.corner)), np.int64)
        starts[:] = self.corner
        if origins is not None:
            starts[:, self.columns[: origins.shape[1]]] += origins
        if self.row_axis is not None:
            starts[:, self.row_axis] = rows
        targets = positions * steps[0]
        if self.split is not None:
            axis, picks = self.split
            segments, starts = np.repeat(segments, len(picks)), np.repeat(starts, len(picks), 0)
            starts[:, axis] += np.tile(picks, len(rows))
            targets = (targets[:, None] + np.arange(len(picks)) * strides[axis]).ravel()
        return StoredBoxes(segments, starts, self.extents, out, targets, strides)


@lru_cache(1024)
def geometry_of(
    sizes: tuple[int, ...],
    item: int,
    row_axis: int | None,
    axes: tuple[Axis, ...],
    span: int | None,
) -> Geometry:
    """Work out how to read `axes` from rows of shape `sizes`, `span` rows at a time.

    `item` is the size of an element in bytes.
    """
    shape = [] if span is None else [span]
    corner, extents, out_axes, lists = [], [], [], []
    for number, size in enumerate(sizes):
        selection = axes[number] if number < len(axes) else None
        low, extent, picks = _bounds(range(size) if selection is None else selection)
        corner.append(low)
        extents.append(extent)
        if not isinstance(selection, int):
            shape.append(extent)
        out_axes.append(0 if isinstance(selection, int) else len(shape))
        if picks is not None:
            lists.append((number, picks))

    columns = [axis for axis in range(len(sizes) + 1) if axis != row_axis][: len(sizes)]
    split = None
    if lists and math.prod(extents[lists[0][0] + 1 :]) * item >= _MIN_SPLIT_BYTES:
        number, picks = lists.pop(0)
        split = columns[number], picks
        extents[number], shape[out_axes[number] - 1] = 1, len(picks)
    surplus = [(out_axes[number], picks) for number, picks in lists]

    if row_axis is not None:
        corner.insert(row_axis, 0)
        extents.insert(row_axis, span or 1)
        out_axes.insert(row_axis, 0 if span is None else 1)
    stored = ints(corner), ints(extents), out_axes
    return Geometry(tuple(shape), row_axis, columns, *stored, split, surplus)


def _bounds(selection: int | range | tuple[int, ...]) -> tuple[int, int, Ints | None]:
    """The start and length of the range round some positions, and which of it they are."""
    if isinstance(selection, int):
        return selection, 1, None
    if isinstance(selection, range) and selection.step == 1:
        return selection.start if selection else 0, len(selection), None
    low = min(selection, default=0)
    return low, max(selection, default=-1) - low + 1, ints(selection) - low
