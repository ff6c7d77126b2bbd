"""Rectangular regions (boxes) of stored arrays, and the copy of them into a batch."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, slices
from stoker.runtime.threads import parallel_map

_BYTES_PER_TASK = 1 << 25  # a copy of more bytes than this is shared between threads


@dataclass(frozen=True, eq=False)
class StoredBoxes:
    """Equally sized regions of stored arrays, each with its destination in `out`.

    Axes are in stored order. `targets` and `strides` are in bytes of `out`.
    """

    segments: Ints
    starts: Ints  # [boxes, axes]
    extents: Ints
    out: Array
    targets: Ints
    strides: Ints

    def __len__(self) -> int:
        return len(self.segments)

    def __getitem__(self, positions: Ints | slice) -> "StoredBoxes":
        segments, starts, targets = (
            self.segments[positions],
            self.starts[positions],
            self.targets[positions],
        )
        return StoredBoxes(segments, starts, self.extents, self.out, targets, self.strides)

    @property
    def size(self) -> int:
        """The bytes of one box."""
        return int(math.prod(self.extents.tolist()) * self.out.itemsize)

    def byte_span(self, strides: Ints) -> int:
        """Return the most bytes from the first of a box to its last, in any segment."""
        return int((strides @ (self.extents - 1)).max()) + self.out.itemsize

    def sorted(self) -> "StoredBoxes":
        """Return the boxes in the order of their starts on axis 0."""
        return self[np.argsort(self.starts[:, 0])]

    def locate(self, bases: Ints, shapes: Ints, strides: Ints) -> Ints:
        """Return each box's address or file offset, given the base of each segment.

        Raises IndexError for a box outside its array. The copy kernels rely on this check.
        """
        found = np.empty(len(self), np.int64)
        arguments = (self.segments, self.starts, self.extents, found)
        if not kernels.io.copy.locate(bases, shapes, strides, *arguments):
            raise IndexError("the part that was asked for reaches outside the stored array")
        return found

    def check_within(self, shapes: Ints) -> None:
        """Raise IndexError for a box outside its array, given the shape of each segment."""
        self.locate(np.zeros(len(shapes), np.int64), shapes, shapes)

    def gather(self, sources: Ints, strides: Ints, heights: Ints | None = None) -> None:
        """Copy the boxes from their addresses, given each segment's strides.

        With `heights`, only so many steps of each box on axis 0 are copied.
        """
        targets, item = self.targets + address(self.out), self.out.itemsize

        def copy(task: slice) -> None:
            boxes = (self.segments[task], self.extents, targets[task], self.strides)
            limits = None if heights is None else heights[task]
            kernels.io.copy.gather(sources[task], strides, *boxes, item, limits)

        parallel_map(copy, slices(len(self), _BYTES_PER_TASK // self.size))

    def gather_objects(self, array: Array) -> None:
        """Copy from one array through NumPy, which counts references."""
        grid = np.indices(self.extents.tolist()).reshape(len(self.extents), -1)
        positions = (self.targets[:, None] + self.strides @ grid) // self.out.itemsize
        index = tuple(self.starts[:, axis, None] + steps for axis, steps in enumerate(grid))
        self.out.reshape(-1)[positions] = array[index]


class BoxReader(Protocol):
    """Reads from those segments of a column that are stored alike."""

    def read(self, boxes: StoredBoxes) -> None: ...

    def explain(self) -> str: ...
