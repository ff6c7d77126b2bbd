"""Takes rows of several images, such as windows of frames, apart into single images and back."""

import math
from dataclasses import dataclass
from itertools import chain

import numpy as np

from stoker.arrays import Array, Ints, ints, offsets_of, ranges
from stoker.batch.values import Values, as_array, objects


@dataclass(frozen=True)
class Clips:
    """`shapes` has, for each row, the lengths of the axes that come before those of an image."""

    shapes: list[tuple[int, ...]]

    @staticmethod
    def apart(values: Values, axes: int) -> tuple[Array, "Clips"]:
        """Return the frames of all rows one after another, given how many axes they lie along."""
        array = as_array(values)
        if array.ndim > axes:
            shape = array.shape[1 : 1 + axes]
            frames = array.reshape(len(array) * math.prod(shape), *array.shape[1 + axes :])
            return frames, Clips([shape] * len(array))
        shapes, found = [], []
        for row in array:
            lengths, items = [], [row]
            for _ in range(axes):
                lengths.append(len(items[0]) if items else 0)
                items = list(chain.from_iterable(items))
            shapes.append(tuple(lengths))
            found += items
        return objects(found), Clips(shapes)

    @property
    def counts(self) -> Ints:
        return ints(list(map(math.prod, self.shapes)))

    @property
    def rows(self) -> Ints:
        """The row of each frame."""
        return np.repeat(np.arange(len(self.shapes)), self.counts)

    @property
    def frames(self) -> Ints:
        """The number of each frame in its row."""
        return ranges(np.zeros(len(self.shapes), np.int64), self.counts)

    def odd_row(self, frames: Array) -> int | None:
        """Return the first row whose frames differ in shape, if there is one."""
        rows = np.split(frames, offsets_of(self.counts)[1:-1]) if frames.dtype == object else []
        return next((n for n, row in enumerate(rows) if len({x.shape for x in row}) > 1), None)

    def together(self, frames: Array) -> Array:
        """Put frames back into their rows. The frames of each row must have one shape."""
        if frames.dtype != object and len(set(self.shapes)) == 1:
            return frames.reshape(len(self.shapes), *self.shapes[0], *frames.shape[1:])
        clips = np.split(frames, offsets_of(self.counts)[1:-1])
        rows = (
            np.stack(clip.tolist()) if clip.dtype == object and len(clip) else clip
            for clip in clips
        )
        return objects(
            r.reshape(*shape, *r.shape[1:]) for r, shape in zip(rows, self.shapes, strict=True)
        )
