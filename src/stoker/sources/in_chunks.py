"""The reader for chunked arrays: each chunk is decoded once a read, or once for good if all fit."""

import math
import operator
from functools import partial

import numpy as np

from stoker import kernels
from stoker.arrays import Ints, address, distinct, groups, ints, slices
from stoker.runtime import settings
from stoker.runtime.kept import Kept
from stoker.runtime.threads import parallel_map
from stoker.sources.boxes import StoredBoxes
from stoker.sources.layouts import InChunks, c_strides, shapes_of
from stoker.sources.lazy_arrays import Chunks, LazyArrays
from stoker.sources.plain_chunks import PlainChunks

# Decoded bytes that a thread takes at a time.
_SMALLEST_TASK, _LARGEST_TASK = 1 << 20, 1 << 22
_TILE = 64  # steps along axis 0 that neighbouring chunks fill together


class ChunkReader:
    """Reads boxes from chunked arrays.

    If the whole field fits in the budget, each chunk is decoded on first use into a full copy in
    memory. Otherwise every read decodes the chunks that it touches straight into the batch.
    With `rows_first`, which says that rows lie along axis 0, plain chunks are read in place.
    """

    def __init__(self, name: str, layouts: list[InChunks], rows_first: bool) -> None:
        self._layouts = layouts
        self._title = f"Decoding {name}"
        self._item = layouts[0].dtype.itemsize
        self._shapes = shapes_of(layouts)
        self._chunk_shapes = ints([layout.chunk for layout in layouts])
        self._grids = -(-self._shapes // self._chunk_shapes)
        self._plain = PlainChunks.of(layouts) if rows_first else None
        size = sum(math.prod(layout.shape) for layout in layouts) * self._item
        self.kept = Kept[LazyArrays](size, allowed=layouts[0].keep)

    def reads_in_place(self) -> bool:
        """Whether a row is read by itself, and not with the rest of its chunk."""
        return self._plain is not None and self._plain.is_usable()

    def close(self) -> None:
        if self._plain is not None:
            self._plain.files.close()

    def explain(self) -> str:
        first = self._layouts[0]
        size = settings.size_text(self.kept.size)
        if self.reads_in_place():
            way = "read in place through a memory map"
        elif self.kept.would_fit():
            way = f"decoded once and kept ({size})"
        else:
            way = f"not kept ({size} decoded)"
        return f"chunks of {first.chunk}, {first.how}, {way}"

    def height(self, axis: int) -> int:
        """Return the largest chunk length on an axis."""
        return int(self._chunk_shapes[:, min(axis, self._shapes.shape[1] - 1)].max())

    def decoded_bytes(self, boxes: StoredBoxes) -> int:
        """The bytes that reading the boxes decodes, if nothing has been kept."""
        if self.reads_in_place():
            return boxes.out.nbytes
        total = 0
        for segment, positions in groups(boxes.segments):
            touched = distinct(self._touched(segment, boxes[positions].sorted()))
            total += len(touched) * self._chunk_size(segment)
        return total

    def read(self, boxes: StoredBoxes) -> None:
        left = self._plain.read(boxes) if self._plain and self._plain.is_usable() else boxes
        if left is None:
            return
        if lazy := self.kept.get(self._allocate):
            lazy.read(left, partial(self._missing, lazy), partial(self._load, lazy))
        else:
            self._decode_into_batch(left)

    def _decode_into_batch(self, boxes: StoredBoxes) -> None:
        boxes.check_within(self._shapes)
        tasks = []
        for segment, positions in groups(boxes.segments):
            ordered = boxes[positions].sorted()
            for chunks in self._split_for_threads(segment, self._touched(segment, ordered)):
                tasks.append(partial(self._decode_into, ordered, chunks))
        parallel_map(operator.call, tasks, self._title)

    def _allocate(self) -> LazyArrays:
        counts = [math.prod(grid) for grid in self._grids.tolist()]
        return LazyArrays(self._shapes, self._layouts[0].dtype, counts, self._title)

    def _missing(self, lazy: LazyArrays, segment: int, boxes: StoredBoxes) -> list[Chunks]:
        numbers = lazy.missing(segment, self._touched(segment, boxes.sorted()))
        return self._split_for_threads(segment, numbers)

    def _load(self, lazy: LazyArrays, chunks: Chunks) -> None:
        """Decode chunks into the full copy, which is cut into tiles along axis 0 for that."""
        array = lazy.arrays[chunks.segment]
        height = int(self._chunk_shapes[chunks.segment, 0])
        side_by_side = math.prod(self._grids[chunks.segment, 1:].tolist())
        slabs = distinct(chunks.numbers // side_by_side) * height
        tile = _TILE if side_by_side > 1 and height >= 2 * _TILE else height
        # The last tile of a slab may overlap the next slab, which copies a few bytes twice.
        tops = distinct((slabs[:, None] + np.arange(0, height, tile)).ravel())
        starts = np.zeros((len(tops), array.ndim), np.int64)
        starts[:, 0] = tops
        extents = ints([tile, *array.shape[1:]])
        strides = ints(c_strides(array.shape, self._item))
        self._decode_into(
            StoredBoxes(tops, starts, extents, array, tops * strides[0], strides), chunks
        )

    def _decode_into(self, boxes: StoredBoxes, chunks: Chunks) -> None:
        """Decode chunks, and copy them into the sorted boxes that they meet."""
        segment, numbers = chunks
        layout = self._layouts[segment]
        chunk = self._chunk_shapes[segment]
        in_grid = np.stack(np.unravel_index(numbers, self._grids[segment].tolist()), 1)
        origins = ints(in_grid * chunk)
        # `sources` are raw addresses, which are valid only while `_owner` is alive.
        sources, _owner = layout.decoder.decode(origins)
        limits = origins[:, :1] + ints([1 - boxes.extents[0], chunk[0]])
        kernels.io.chunks.scatter(
            (sources, origins, chunk, ints(c_strides(layout.chunk, self._item))),
            (boxes.targets + address(boxes.out), boxes.starts, boxes.extents, boxes.strides),
            self._shapes[segment],
            ints(np.searchsorted(boxes.starts[:, 0], limits)),
            self._item,
        )

    def _touched(self, segment: int, boxes: StoredBoxes) -> Ints:
        """Return the numbers of the chunks that the sorted boxes overlap. Some may repeat."""
        chunk = self._chunk_shapes[segment]
        return kernels.io.chunks.touched(boxes.starts, boxes.extents, chunk, self._grids[segment])

    def _split_for_threads(self, segment: int, numbers: Ints) -> list[Chunks]:
        """Split chunks into eight tasks, within the limits on a task's bytes."""
        numbers = distinct(numbers)
        chunk_size = self._chunk_size(segment)
        size = min(max(len(numbers) * chunk_size // 8, _SMALLEST_TASK), _LARGEST_TASK)
        size = min(size, settings.memory() // 32)  # each thread holds one, outside of the budget
        return [Chunks(segment, numbers[task]) for task in slices(len(numbers), size // chunk_size)]

    def _chunk_size(self, segment: int) -> int:
        return math.prod(self._layouts[segment].chunk) * self._item
