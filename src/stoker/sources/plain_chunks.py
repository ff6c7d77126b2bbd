"""Reads chunks that need no decoding from memory maps, as if their array were contiguous.

Appending to an HDF5 dataset gives such chunks, and so does anndata by default.
"""

import numpy as np

from stoker import kernels
from stoker.arrays import Ints, distinct, ints, offsets_of
from stoker.runtime import settings
from stoker.sources.boxes import Boxes
from stoker.sources.in_place import is_dense
from stoker.sources.layouts import InChunks, c_strides, shapes_of
from stoker.storage.files import File, Files, RemoteFile

_LARGEST_HINT = 1 << 20  # bytes


class PlainChunks:
    """Arrays that are cut into uncompressed chunks along axis 0 alone.

    Such a chunk is a stretch of the array's own bytes, wherever in the file it lies.
    """

    def __init__(self, layouts: list[InChunks], files: list[File]) -> None:
        self._layouts, self._item = layouts, layouts[0].dtype.itemsize
        self._files, self._numbers = Files.of_segments(files)
        self._shapes = shapes_of(layouts)
        self._strides = ints([c_strides(layout.shape, self._item) for layout in layouts])
        self._heights = ints([layout.chunk[0] for layout in layouts])
        self._sizes = self._heights * self._strides[:, 0]  # of a chunk, in bytes
        # Chunks are numbered through all segments.
        self._firsts = offsets_of(-(-self._shapes[:, 0] // self._heights))
        self._offsets = np.zeros(self._firsts[-1], np.int64)
        self._is_located = np.zeros(len(layouts), bool)
        self._has_gaps = False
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
            if isinstance(layout.file, File) and not isinstance(layout.file, RemoteFile)
        ]
        return PlainChunks(layouts, files) if len(files) == len(layouts) else None

    @property
    def is_usable(self) -> bool:
        """Whether the files are mapped, and no chunk has been found missing so far."""
        return self._files.bases() is not None and self._locate(ints([0]))

    def can_read(self, boxes: Boxes) -> bool:
        """Whether `read` takes these boxes. Each may meet two chunks at most."""
        is_low = boxes.extents[0] <= self._heights.min()
        return bool(is_low) and self._files.bases() is not None and self._locate(boxes.segments)

    def read(self, boxes: Boxes) -> None:
        bases = self._files.bases()
        assert bases is not None
        # The kernel relies on this check of the bounds.
        places = boxes.locate(np.zeros_like(self._heights), self._shapes, self._strides)
        table = np.empty((5, 2 * len(boxes)), np.int64)
        count = kernels.chunks.cut(
            (self._firsts, self._heights, self._sizes),
            self._offsets,
            (boxes.segments, boxes.starts, places, boxes.targets),
            int(boxes.extents[0]),
            int(boxes.strides[0]),
            table,
        )
        segments, chunks, offsets, targets, heights = table[:, :count]
        numbers, reach = self._numbers[segments], boxes.byte_span(self._strides)
        hint = offsets, reach, is_dense(boxes, reach)
        if self._hints_chunks:
            hint = chunks, int(self._sizes.max()), True
        no_starts = np.empty((count, 0), np.int64)  # a gather goes by addresses
        pieces = Boxes(segments, no_starts, boxes.extents, boxes.out, targets, boxes.strides)
        with self._files.reading_maps(numbers, *hint):
            sources, is_cut = bases[numbers] + offsets, count > len(boxes)
            pieces.gather(sources, self._strides, heights if is_cut else None)

    def _locate(self, segments: Ints) -> bool:
        """Look up the chunks of these segments, and return whether all are in their files."""
        if self._is_located.all():
            return True
        for number in distinct(segments[~self._is_located[segments]]).tolist():
            find = self._layouts[number].chunk_offsets
            if self._has_gaps or find is None or (offsets := find()) is None:
                self._has_gaps = True
                break
            self._offsets[self._firsts[number] : self._firsts[number + 1]] = offsets
            self._is_located[number] = True  # only now, since other threads go by it
        return not self._has_gaps
