"""The reader for arrays that only their own library can read, such as strings in HDF5."""

from functools import partial

import numpy as np

from stoker.arrays import Array, Ints, groups, ints, ranges
from stoker.batch.values import size_of
from stoker.errors import DataError
from stoker.runtime.kept import Kept
from stoker.runtime.threads import check_stopped
from stoker.sources.boxes import StoredBoxes
from stoker.sources.layouts import InSlices, shapes_of
from stoker.sources.lazy_arrays import Chunks, LazyArrays

_CHUNK_ITEMS = 256  # items that are read together when they will be kept


class SliceReader:
    """Reads boxes by slicing another library's array, and keeps the items if they fit."""

    def __init__(self, name: str, layouts: list[InSlices], item_size: int) -> None:
        self._name = name
        self._layouts = layouts
        self._shapes = shapes_of(layouts)
        self._heights = np.maximum(_CHUNK_ITEMS // self._shapes[:, 1:].prod(axis=1).clip(1), 1)
        size = item_size * int(self._shapes.prod(axis=1).sum())
        self._kept = Kept[LazyArrays](size, allowed=layouts[0].keep)

    def explain(self) -> str:
        return self._layouts[0].how

    def read(self, boxes: StoredBoxes) -> None:
        if lazy := self._kept.get(self._allocate):
            lazy.read(boxes, self._chunks_under, partial(self._load, lazy))
            return
        boxes.check_within(self._shapes)
        for segment, positions in groups(boxes.segments):
            self._read_runs(segment, boxes[positions].sorted())

    def _read_runs(self, segment: int, boxes: StoredBoxes) -> None:
        """Read sorted boxes, with one slice for each run of them that touch along axis 0."""
        steps = np.diff(boxes.starts, axis=0)
        apart = (steps[:, 0] > boxes.extents[0]) | steps[:, 1:].any(axis=1)
        for positions in np.split(np.arange(len(boxes)), np.flatnonzero(apart) + 1):
            run = boxes[positions]
            low = run.starts[0].copy()
            high = run.starts[-1] + boxes.extents
            run.starts[:] -= low
            run.gather_objects(self._slice(segment, low, high))

    def _allocate(self) -> LazyArrays:
        counts = -(-self._shapes[:, 0] // self._heights)
        lazy = LazyArrays(self._shapes, self._layouts[0].dtype, counts.tolist())
        self._kept.count(sum(array.nbytes for array in lazy.arrays))
        return lazy

    def _chunks_under(self, segment: int, boxes: StoredBoxes) -> list[Chunks]:
        first = boxes.starts[:, 0] // self._heights[segment]
        last = (boxes.starts[:, 0] + boxes.extents[0] - 1) // self._heights[segment]
        return [Chunks(segment, ranges(first, last - first + 1))]

    def _load(self, lazy: LazyArrays, chunks: Chunks) -> None:
        array = lazy.arrays[chunks.segment]
        height = int(self._heights[chunks.segment])
        for top in (chunks.numbers * height).tolist():
            low = ints([top] + [0] * (array.ndim - 1))
            high = ints([min(top + height, len(array)), *array.shape[1:]])
            array[top : top + height] = found = self._slice(chunks.segment, low, high)
            self._kept.count(size_of(found) - found.nbytes)  # the pointers are counted already

    def _slice(self, segment: int, low: Ints, high: Ints) -> Array:
        check_stopped()
        index = tuple(map(slice, low.tolist(), high.tolist()))
        found = np.asarray(self._layouts[segment].array[index])
        if found.shape != (shape := tuple((high - low).tolist())):
            raise DataError(
                f"expected a slice of shape {shape}, found {found.shape}. The array has changed "
                "since it was opened: call stoker.open again.",
                field=self._name,
            )
        return found
