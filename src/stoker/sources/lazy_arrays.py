"""Arrays in memory that are filled a chunk at a time, as their rows are first asked for."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stoker.arrays import DType, Ints, address, groups, ints, offsets_of
from stoker.runtime.once import WorkClaims
from stoker.runtime.threads import parallel_map
from stoker.sources.boxes import StoredBoxes
from stoker.sources.layouts import c_strides
from stoker.storage.memory_maps import huge_pages


class Chunks(NamedTuple):
    """Chunks of one segment's array, by their numbers, which one thread takes on together."""

    segment: int
    numbers: Ints


class LazyArrays:
    """An array in C order for each segment, with `chunk_counts` chunks that are each loaded once.

    The caller decides which items a chunk stands for. It says which chunks are needed, and gives a
    function `load` that writes them to `arrays`. `title` labels the progress bar.
    """

    def __init__(
        self, shapes: Ints, dtype: DType, chunk_counts: Sequence[int], title: str | None = None
    ) -> None:
        self._shapes = shapes
        self._title = title
        sizes = [tuple(shape) for shape in shapes.tolist()]
        if dtype.hasobject:
            self.arrays = [np.empty(shape, dtype) for shape in sizes]
        else:
            offsets = offsets_of([math.prod(shape) * dtype.itemsize for shape in sizes]).tolist()
            memory = huge_pages(offsets[-1])
            pairs = zip(sizes, offsets, strict=False)
            self.arrays = [np.ndarray(shape, dtype, memory, offset) for shape, offset in pairs]
        self._bases = ints([address(array) for array in self.arrays])
        self._strides = ints([c_strides(shape, dtype.itemsize) for shape in sizes])
        self._claims = [WorkClaims(count) for count in chunk_counts]
        self._is_filled = ints(chunk_counts) == 0

    @property
    def is_filled(self) -> bool:
        return bool(self._is_filled.all())

    def read(
        self,
        boxes: StoredBoxes,
        chunks_under: Callable[[int, StoredBoxes], list[Chunks]],
        load: Callable[[Chunks], None],
    ) -> None:
        """Copy the boxes, after loading the chunks under them. Those are asked for by segment."""
        sources = boxes.locate(self._bases, self._shapes, self._strides)
        if not self.is_filled:
            waiting = boxes[np.flatnonzero(~self._is_filled[boxes.segments])]
            needed = []
            for segment, positions in groups(waiting.segments):
                needed += chunks_under(segment, waiting[positions])
            self.fill(needed, load)
        if boxes.out.dtype.hasobject:
            for segment, positions in groups(boxes.segments):
                boxes[positions].gather_objects(self.arrays[segment])
        else:
            boxes.gather(sources, self._strides)

    def missing(self, segment: int, numbers: Ints) -> Ints:
        """Return those of a segment's chunks that have not been loaded."""
        return numbers[~self._claims[segment].done[numbers]]

    def fill(self, needed: list[Chunks], load: Callable[[Chunks], None]) -> None:
        """Return once these chunks have been loaded, by this thread or by others."""

        def claim(chunks: Chunks, wait: bool) -> None:
            segment, numbers = chunks
            self._claims[segment].do(numbers, lambda free: load(Chunks(segment, free)), wait=wait)

        # The first pass skips chunks that other threads have claimed, so that no pool thread sits
        # idle. The second waits for those, and takes over any whose thread has failed.
        parallel_map(partial(claim, wait=False), needed, self._title)
        for chunks in needed:
            claim(chunks, wait=True)
        for segment in {chunks.segment for chunks in needed}:
            if self._claims[segment].done.all():
                self._is_filled[segment] = True
