"""Reads chunks that need no decoding from memory maps, as if their array were contiguous.

Appending to an HDF5 dataset gives such chunks, and so does anndata by default.
"""

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, distinct, ints, offsets_of, slices
from stoker.runtime import settings
from stoker.sources.boxes import StoredBoxes
from stoker.sources.in_place import is_dense
from stoker.sources.layouts import InChunks, c_strides, shapes_of
from stoker.storage.file_sets import Files
from stoker.storage.files import File

_LARGEST_HINT = 1 << 20  # bytes
_MOST_PIECES = 1 << 17  # pieces of boxes that are planned at a time


class PlainChunks:
    """Arrays that are cut into uncompressed chunks along axis 0 alone.

    Such a chunk is a stretch of the array's own bytes, wherever in the file it lies.
    """

    def __init__(self, layouts: list[InChunks], files: list[File]) -> None:
        self._layouts = layouts
        self._item = layouts[0].dtype.itemsize
        self.files, self._numbers = Files.of_segments(files)
        self._shapes = shapes_of(layouts)
        self._strides = ints([c_strides(layout.shape, self._item) for layout in layouts])
        self._heights = ints([layout.chunk[0] for layout in layouts])
        self._least_height = int(self._heights.min())
        self._sizes = self._heights * self._strides[:, 0]  # of a chunk, in bytes
        # Chunks are numbered through all segments.
        self._firsts = offsets_of(-(-self._shapes[:, 0] // self._heights))
        self._offsets = np.zeros(self._firsts[-1], np.int64)
        self._is_listed, self._is_complete = np.zeros((2, len(layouts)), bool)
        # A disk reads whole chunks much faster than their rows one by one, which pays if the other
        # rows can stay in the page cache until their turn.
        fits = self._shapes[:, 0] @ self._strides[:, 0] <= settings.memory()
        self._hints_chunks = fits and self._sizes.max() <= _LARGEST_HINT

    @staticmethod
    def of(layouts: list[InChunks]) -> "PlainChunks | None":
        """Return None unless all arrays are of this kind, in local files."""
        files = [
            layout.file
            for layout in layouts
            if layout.chunk_offsets and layout.chunk[1:] == layout.shape[1:]
            if isinstance(layout.file, File) and not layout.file.is_remote
        ]
        return PlainChunks(layouts, files) if len(files) == len(layouts) else None

    def is_usable(self) -> bool:
        """Whether the files can be mapped, and the first array has all its chunks.

        The first stands for the others, since listing the chunks of all would delay the start.
        """
        return self.files.maps() is not None and bool(self._are_complete(ints([0]))[0])

    def read(self, boxes: StoredBoxes) -> StoredBoxes | None:
        """Read the boxes. Return those of arrays with unwritten chunks, if there are any."""
        left = None
        if (maps := self.files.maps()) is None:
            return boxes
        if not (is_complete := self._are_complete(boxes.segments)).all():
            boxes, left = boxes[np.flatnonzero(is_complete)], boxes[np.flatnonzero(~is_complete)]
        most_chunks = int(boxes.extents[0] - 1) // self._least_height + 2  # that one box meets
        for section in slices(len(boxes), _MOST_PIECES // most_chunks):
            self._copy(boxes[section], most_chunks, maps.bases)
        return left

    def _copy(self, boxes: StoredBoxes, most_chunks: int, bases: Ints) -> None:
        # The kernel relies on this check of the bounds, and on the size of the table.
        in_array = boxes.locate(np.zeros_like(self._heights), self._shapes, self._strides)
        table = np.empty((5, most_chunks * len(boxes)), np.int64)
        count = kernels.io.chunks.cut(
            (self._firsts, self._heights, self._sizes),
            self._offsets,
            (boxes.segments, boxes.starts, in_array, boxes.targets),
            int(boxes.extents[0]),
            int(boxes.strides[0]),
            table,
        )
        segments, chunk_offsets, offsets, targets, heights = table[:, :count]
        numbers = self._numbers[segments]
        if self._hints_chunks:
            reading = self.files.reading_maps(numbers, chunk_offsets, int(self._sizes.max()), True)
        else:
            reach = boxes.byte_span(self._strides)
            # A piece ends with its chunk at the latest.
            size = min(reach, int(self._sizes.max()))
            reading = self.files.reading_maps(numbers, offsets, size, is_dense(boxes, reach))
        no_starts = np.empty((count, 0), np.int64)  # a gather goes by addresses
        pieces = StoredBoxes(segments, no_starts, boxes.extents, boxes.out, targets, boxes.strides)
        with reading:
            sources, is_cut = bases[numbers] + offsets, count > len(boxes)
            pieces.gather(sources, self._strides, heights if is_cut else None)

    def _are_complete(self, segments: Ints) -> Array:
        """Return whether each segment has all its chunks, which are looked up on first use."""
        for number in distinct(segments[~self._is_listed[segments]]).tolist():
            find = self._layouts[number].chunk_offsets
            if find is not None and (offsets := find()) is not None:
                self._offsets[self._firsts[number] : self._firsts[number + 1]] = offsets
                self._is_complete[number] = True
            self._is_listed[number] = True  # last, since other threads go by it
        return self._is_complete[segments]
