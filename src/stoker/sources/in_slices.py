"""The reader for arrays that only their own library can read, such as strings in HDF5."""

import math
import operator
from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.arrays import Array, Ints, groups, ints, ranges
from stoker.batch.values import size_of
from stoker.errors import DataError
from stoker.runtime.block_cache import BlockCache
from stoker.runtime.once import WorkClaims
from stoker.runtime.threads import check_stopped
from stoker.sources.boxes import Boxes
from stoker.sources.layouts import InSlices, shapes_of

_BLOCK = 256  # items that are read together when they will be kept


class _KeptSegment(NamedTuple):
    """Room for all its items, which are read a block at a time when they are first needed."""

    items: Array
    blocks: WorkClaims


class SliceReader:
    """Reads boxes by slicing another library's array, and caches the items if they fit."""

    def __init__(self, name: str, layouts: list[InSlices], item_size: int) -> None:
        self._name, self._layouts, self._shapes = name, layouts, shapes_of(layouts)
        size = item_size * int(self._shapes.prod(axis=1).sum())
        self._cache = BlockCache[_KeptSegment]({name: size}, operator.attrgetter("items.nbytes"))

    def explain(self) -> str:
        return self._layouts[0].how

    def read(self, boxes: Boxes) -> None:
        # Called only for its bounds check.
        boxes.locate(np.zeros(len(self._layouts), np.int64), self._shapes, self._shapes)
        for number, picks in groups(boxes.segments):
            layout = self._layouts[number]
            # What is not in a file of its own may change unnoticed.
            if layout.file is not None and self._cache.keeps(self._name):
                kept = self._cache.get([self._name], number, partial(_allocate_segment, layout))
                self._read_kept(layout, boxes[picks], *kept[self._name])
            else:
                self._read_runs(layout, boxes[picks].sorted())

    def _read_runs(self, layout: InSlices, boxes: Boxes) -> None:
        """Read sorted boxes, with one slice for each run of them that touch along axis 0."""
        steps = np.diff(boxes.starts, axis=0)
        apart = (steps[:, 0] > boxes.extents[0]) | steps[:, 1:].any(axis=1)
        for picks in np.split(np.arange(len(boxes)), np.flatnonzero(apart) + 1):
            streak = boxes[picks]
            low, high = streak.starts[0].copy(), streak.starts[-1] + boxes.extents
            streak.starts[:] -= low
            streak.gather_objects(self._slice(layout, low, high))

    def _read_kept(self, layout: InSlices, boxes: Boxes, array: Array, blocks: WorkClaims) -> None:
        """Load the missing blocks under the boxes into `array`, then copy the boxes from it."""
        height = _height(layout)

        def load(numbers: Ints) -> None:
            for top in (numbers * height).tolist():
                low = ints([top] + [0] * (array.ndim - 1))
                high = ints([min(top + height, len(array)), *array.shape[1:]])
                array[top : top + height] = found = self._slice(layout, low, high)
                # The array's pointers are counted already. This adds the objects that they point
                # to.
                self._cache.count(self._name, size_of(found) - found.nbytes)

        first = boxes.starts[:, 0] // height
        last = (boxes.starts[:, 0] + boxes.extents[0] - 1) // height
        blocks.do(ranges(first, last - first + 1), load, wait=True)
        boxes.gather_objects(array)

    def _slice(self, layout: InSlices, low: Ints, high: Ints) -> Array:
        check_stopped()
        found = np.asarray(layout.array[tuple(map(slice, low.tolist(), high.tolist()))])
        if found.shape != (shape := tuple((high - low).tolist())):
            raise DataError(
                f"expected a slice of shape {shape}, found {found.shape}. The array has changed "
                "since it was opened: call stoker.open again.",
                field=self._name,
            )
        return found


def _height(layout: InSlices) -> int:
    """Return the length of a block on axis 0."""
    return max(_BLOCK // max(math.prod(layout.shape[1:]), 1), 1)


def _allocate_segment(layout: InSlices, names: list[str]) -> dict[str, _KeptSegment]:
    blocks = WorkClaims(-(-layout.shape[0] // _height(layout)))
    return {names[0]: _KeptSegment(np.empty(layout.shape, layout.dtype), blocks)}
