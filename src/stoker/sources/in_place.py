"""Readers for arrays whose bytes need no decoding: in memory, and in files."""

import numpy as np

from stoker.arrays import Ints, address, groups, ints, slices
from stoker.runtime.threads import parallel_map
from stoker.sources.boxes import StoredBoxes
from stoker.sources.layouts import Compressed, InFile, InMemory, shapes_of
from stoker.storage.file_sets import Files

_GAP = 1 << 15  # reading so many unwanted bytes costs about as much as a few more calls
# Bytes that a thread reads at a time.
_BYTES_PER_TASK = 1 << 22


class MemoryReader:
    """Copies boxes from arrays in memory."""

    def __init__(self, layouts: list[InMemory | Compressed]) -> None:
        self._layouts = layouts
        self._shapes = shapes_of(layouts)

    def explain(self) -> str:
        if isinstance(self._layouts[0], Compressed):
            return "decompressed whole, once, then gathered from memory"
        return "gathered from memory"

    def read(self, boxes: StoredBoxes) -> None:
        bases, strides = np.zeros(len(self._layouts), np.int64), np.zeros_like(self._shapes)
        for number in np.unique(boxes.segments).tolist() if len(bases) > 1 else [0]:
            array = self._layouts[number].array  # its address changes with pickling
            bases[number], strides[number] = address(array), array.strides
        sources = boxes.locate(bases, self._shapes, strides)
        if boxes.out.dtype.hasobject:
            for number, picks in groups(boxes.segments):
                boxes[picks].gather_objects(self._layouts[number].array)
        else:
            boxes.gather(sources, strides)


class FileReader:
    """Copies boxes from files: through memory maps where that is safe, else with system calls."""

    def __init__(self, layouts: list[InFile]) -> None:
        self.files, self._numbers = Files.of_segments([layout.file for layout in layouts])
        self._offsets = ints([layout.offset for layout in layouts])
        self._shapes = shapes_of(layouts)
        self._strides = ints([layout.strides for layout in layouts])

    def close(self) -> None:
        self.files.close()

    def explain(self) -> str:
        return f"read in place, {self.files.explain()}"

    def read(self, boxes: StoredBoxes) -> None:
        offsets = boxes.locate(self._offsets, self._shapes, self._strides)
        numbers, reach = self._numbers[boxes.segments], boxes.byte_span(self._strides)
        if (maps := self.files.maps()) and self.files.fill_maps(numbers, offsets, reach):
            with self.files.reading_maps(numbers, offsets, reach, is_dense(boxes, reach)):
                boxes.gather(maps.bases[numbers] + offsets, self._strides)
            return
        size = _BYTES_PER_TASK * (16 if self.files.are_downloaded_again else 1)
        tasks = slices(len(boxes), size // reach)
        parallel_map(lambda task: self._read(boxes[task], offsets[task]), tasks)

    def _read(self, boxes: StoredBoxes, offsets: Ints) -> None:
        if (self._strides == self._strides[0]).all():
            self._read_alike(boxes, offsets)
        else:
            for _, picks in groups(boxes.segments):
                self._read_alike(boxes[picks], offsets[picks])

    def _read_alike(self, boxes: StoredBoxes, offsets: Ints) -> None:
        """Read boxes that share their strides, with system calls.

        One call covers the axes whose gaps are at most `_GAP`. It reads straight into the result if
        the bytes are laid out as there, and otherwise into a buffer from which they are gathered.
        """
        strides, extents = self._strides[boxes.segments[0]], boxes.extents
        size, inner, in_place = boxes.out.itemsize, [], True
        axes = [axis for axis in np.argsort(strides).tolist() if extents[axis] > 1]
        while axes and strides[axes[0]] <= size + _GAP:
            inner.append(axis := axes.pop(0))
            in_place = in_place and strides[axis] == boxes.strides[axis] == size
            size += int(strides[axis] * (extents[axis] - 1))
        grid = np.indices(extents[axes].tolist()).reshape(len(axes), -1 if axes else 1)
        offsets = (offsets[:, None] + strides[axes] @ grid).ravel()
        targets = (boxes.targets[:, None] + boxes.strides[axes] @ grid).ravel()
        numbers = np.repeat(self._numbers[boxes.segments], grid.shape[1])
        sizes = np.full(len(offsets), size)
        if in_place:
            self.files.read(numbers, offsets, sizes, targets + address(boxes.out))
            return
        for task in slices(len(offsets), _BYTES_PER_TASK // size):
            pieces = np.empty((task.stop - task.start, size), np.uint8)
            sources = address(pieces) + np.arange(len(pieces)) * size
            self.files.read(numbers[task], offsets[task], sizes[task], sources)
            zeros = np.zeros(len(pieces), np.int64)
            shape = (extents[inner], boxes.out, targets[task], boxes.strides[inner])
            StoredBoxes(zeros, zeros, *shape).gather(sources, strides[None, inner].copy())


def is_dense(boxes: StoredBoxes, reach: int) -> bool:
    """Whether a box fills enough of the `reach` bytes that it spans for all to be prefetched."""
    return reach <= 8 * boxes.size + _GAP
