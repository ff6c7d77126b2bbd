"""The reader for chunked arrays: each chunk is decoded once a read, or once for good if all fit."""

import math
import operator
from dataclasses import dataclass
from functools import partial

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, distinct, groups, ints, offsets_of, slices
from stoker.runtime import budget, settings
from stoker.runtime.block_cache import NEVER, BlockCache
from stoker.runtime.once import WorkClaims
from stoker.runtime.threads import parallel_map
from stoker.sources.boxes import Boxes
from stoker.sources.layouts import InChunks, c_strides, shapes_of
from stoker.sources.plain_chunks import PlainChunks
from stoker.storage.memory_maps import huge_pages

# Decoded bytes that a thread takes at a time.
_SMALLEST_SHARE, _LARGEST_SHARE = 1 << 20, 1 << 22
_TILE = 64  # steps along axis 0 that neighbouring chunks fill together


@dataclass(frozen=True)
class _DecodedArrays:
    """Room for all segments, decoded and in C order, and which of their chunks are there yet."""

    memory: Array
    bases: Ints
    claims: list[WorkClaims]
    complete: Array


class ChunkReader:
    """Reads boxes from chunked arrays.

    If the whole field fits in the budget, each chunk is decoded on first use into a full copy in
    memory. Otherwise every read decodes the chunks that it touches straight into the batch.
    With `rows_first`, which says that rows lie along axis 0, plain chunks are read in place.
    """

    def __init__(self, name: str, layouts: list[InChunks], rows_first: bool) -> None:
        self._name, self._layouts = name, layouts
        self._item = layouts[0].dtype.itemsize
        self._shapes = shapes_of(layouts)
        self._chunks = ints([layout.chunk for layout in layouts])
        self._grids = -(-self._shapes // self._chunks)
        self._strides = ints([c_strides(layout.shape, self._item) for layout in layouts])
        self._sizes = [math.prod(layout.shape) * self._item for layout in layouts]
        self.size = sum(self._sizes)
        # All segments are one block, so that a read from memory is one gather.
        self._cache = BlockCache[_DecodedArrays](
            {name: self.size}, operator.attrgetter("memory.nbytes")
        )
        self._plain = PlainChunks.of(layouts) if rows_first else None

    def reads_in_place(self) -> bool:
        """Whether a row is read by itself, and not with the rest of its chunk."""
        return self._plain is not None and self._plain.is_usable()

    def explain(self) -> str:
        first, size = self._layouts[0], settings.size_text(self.size)
        if self.reads_in_place():
            return f"chunks of {first.chunk}, {first.how}, read in place through a memory map"
        keeps = budget.fits(self.lacking())
        kept = f"decoded once and kept ({size})" if keeps else f"not kept ({size} decoded)"
        return f"chunks of {first.chunk}, {first.how}, {kept}"

    def keeps(self) -> bool:
        """Return whether decoded chunks are kept, first reserving their memory if it fits."""
        return self._layouts[0].keep and self._cache.keeps(self._name)

    def lacking(self) -> int:
        """The bytes that the budget must still grant for it to keep its chunks."""
        return self._cache.lacking(self._name) if self._layouts[0].keep else NEVER

    def height(self, axis: int) -> int:
        """Return the largest chunk length on an axis."""
        return int(self._chunks[:, min(axis, self._chunks.shape[1] - 1)].max())

    def cost(self, boxes: Boxes) -> int:
        """The bytes that reading the boxes decodes, if nothing has been kept."""
        if self.reads_in_place():
            return boxes.out.nbytes
        return sum(
            len(distinct(self._overlapping_chunks(number, boxes[picks].sorted())))
            * self._chunk_size(number)
            for number, picks in groups(boxes.segments)
        )

    def read(self, boxes: Boxes) -> None:
        left = self._plain.read(boxes) if self._plain and self._plain.is_usable() else boxes
        if left is not None:
            self._decode_and_read(left)

    def _decode_and_read(self, boxes: Boxes) -> None:
        decoded = self._cached_arrays()
        bases = np.zeros(len(self._layouts), np.int64) if decoded is None else decoded.bases
        sources = boxes.locate(bases, self._shapes, self._strides)
        if decoded is None:
            jobs = [
                partial(self._decode_into, number, ordered, chunks)
                for number, picks in groups(boxes.segments)
                for ordered in [boxes[picks].sorted()]
                for chunks in self._split_into_tasks(
                    number, self._overlapping_chunks(number, ordered)
                )
            ]
            parallel_map(lambda job: job(), jobs, f"Decoding {self._name}")
            return
        if not decoded.complete.all():
            self._fill(decoded, boxes)
        boxes.gather(sources, self._strides)

    def _cached_arrays(self) -> _DecodedArrays | None:
        """Return the memory for the decoded field, or None if it is not kept."""
        return (
            self._cache.get([self._name], 0, self._allocate)[self._name] if self.keeps() else None
        )

    def _allocate(self, _: list[str]) -> dict[str, _DecodedArrays]:
        memory = huge_pages(self.size)
        bases = address(memory) + offsets_of(self._sizes)[:-1]
        claims = [WorkClaims(math.prod(grid)) for grid in self._grids.tolist()]
        return {self._name: _DecodedArrays(memory, bases, claims, np.zeros(len(bases), bool))}

    def _fill(self, decoded: _DecodedArrays, boxes: Boxes) -> None:
        """See that the chunks under the boxes are decoded, by this thread or by others."""
        shares = []
        boxes = boxes[np.flatnonzero(~decoded.complete[boxes.segments])]
        for number, picks in groups(boxes.segments):
            chunks = self._overlapping_chunks(number, boxes[picks].sorted())
            missing = chunks[~decoded.claims[number].done[chunks]]
            shares += [(number, share) for share in self._split_into_tasks(number, missing)]

        def fill(share: tuple[int, Ints], wait: bool = False) -> None:
            work = partial(self._keep, decoded, share[0])
            decoded.claims[share[0]].do(share[1], work, wait=wait)

        # The first pass skips chunks that other threads have claimed, so that no pool thread sits
        # idle. The second waits for those, and takes over any whose thread has failed.
        parallel_map(fill, shares, f"Decoding {self._name}")
        for share in shares:
            fill(share, wait=True)
        for number in {number for number, _ in shares}:
            decoded.complete[number] = decoded.claims[number].done.all()

    def _keep(self, decoded: _DecodedArrays, number: int, chunks: Ints) -> None:
        """Decode chunks of segment `number` into their places in the full copy."""
        height = int(self._chunks[number, 0])
        slabs = distinct(chunks // math.prod(self._grids[number, 1:].tolist())) * height
        has_neighbours = self._grids[number, 1:].prod() > 1
        tile = _TILE if has_neighbours and height >= 2 * _TILE else height
        # The last tile of a slab may overlap the next slab, which copies a few bytes twice.
        tops = distinct((slabs[:, None] + np.arange(0, height, tile)).ravel())
        starts = np.zeros((len(tops), self._shapes.shape[1]), np.int64)
        starts[:, 0] = tops
        extents, strides = ints([tile, *self._shapes[number, 1:]]), self._strides[number]
        targets = decoded.bases[number] - address(decoded.memory) + tops * strides[0]
        tiles = Boxes(tops, starts, extents, decoded.memory, targets, strides)
        self._decode_into(number, tiles, chunks)

    def _decode_into(self, number: int, boxes: Boxes, chunks: Ints) -> None:
        """Decode chunks, and copy them into the sorted boxes that they meet."""
        layout, chunk = self._layouts[number], self._chunks[number]
        origins = ints(np.stack(np.unravel_index(chunks, self._grids[number].tolist()), 1) * chunk)
        # `sources` are raw addresses, which are valid only while `_owner` is alive.
        sources, _owner = layout.decoder.decode(origins)
        limits = origins[:, :1] + ints([1 - boxes.extents[0], chunk[0]])
        spans = ints(np.searchsorted(boxes.starts[:, 0], limits))
        strides, shape = ints(c_strides(layout.chunk, self._item)), self._shapes[number]
        targets = boxes.targets + address(boxes.out)
        kernels.io.chunks.scatter(
            (sources, origins, chunk, strides),
            (targets, boxes.starts, boxes.extents, boxes.strides),
            shape,
            spans,
            self._item,
        )

    def _overlapping_chunks(self, number: int, boxes: Boxes) -> Ints:
        """Return the flat numbers of the chunks that the sorted boxes overlap."""
        chunk, grid = self._chunks[number], self._grids[number]
        return kernels.io.chunks.touched(boxes.starts, boxes.extents, chunk, grid)

    def _split_into_tasks(self, number: int, chunks: Ints) -> list[Ints]:
        """Split chunks into tasks for threads: eight, within the limits on a task's bytes."""
        chunks, size = distinct(chunks), self._chunk_size(number)
        share = min(max(len(chunks) * size // 8, _SMALLEST_SHARE), _LARGEST_SHARE)
        share = min(share, settings.memory() // 32)  # each thread holds one, outside of the budget
        return [chunks[part] for part in slices(len(chunks), share // size)]

    def _chunk_size(self, number: int) -> int:
        return math.prod(self._layouts[number].chunk) * self._item
