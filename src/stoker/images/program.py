"""A list of known operations, and the ways to run it on a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stoker.arrays import Array, Keys, slices
from stoker.batch import keys
from stoker.batch.values import Values, concatenate
from stoker.codecs.images import Reach
from stoker.images import operations as ops
from stoker.images.canvas import Canvas
from stoker.runtime.threads import parallel_map

_TOGETHER = 8  # images that are finished in one call, once they have a size in common

# Gives the image at a place, as [1, channels, height, width].
Load = Callable[[int, Reach | None], Array]


@dataclass(frozen=True)
class Program:
    operations: list[ops.Operation]
    ends_as_pil: bool = False

    @property
    def sizing(self) -> bool:
        """Whether its results have one size, whatever the size of the images."""
        return any(operation.sizing for operation in self.operations)

    def unscaled(self) -> "Program":
        """Without the changes of values that it ends in."""
        head = list(self.operations)
        while head and isinstance(head[-1], ops.Pointwise):
            head.pop()
        return replace(self, operations=head)

    def scaling(self, channels: int) -> tuple[Array, Array] | None:
        """The scale and shift that turn the bytes from `unscaled` into the full result, if any."""
        head = self.unscaled().operations
        if any(isinstance(operation, ops.Pointwise) for operation in head):
            return None
        pixel = np.zeros((1, channels, 1, 1), np.uint8)
        lookup = Program(self.operations[len(head) :]).run(pixel, np.empty((1, 0))).lookup
        if lookup is None or not lookup.lines.size:
            return None
        scale, shift = lookup.lines.T.astype(np.float32)[..., None, None]
        return scale, shift

    @property
    def draws(self) -> int:
        return sum(operation.draws for operation in self.operations)

    def draw(self, own: Keys) -> Array:
        """A row of uniform numbers for each key."""
        numbers = np.tile(np.arange(self.draws), len(own))
        return keys.uniform(np.repeat(own, self.draws), numbers).reshape(len(own), self.draws)

    def run(self, images: Array, draws: Array) -> Canvas:
        """On images of one size."""
        canvas = Canvas(images)
        for operation in self.operations:
            canvas = operation.run(canvas, draws[:, : operation.draws])
            draws = draws[:, operation.draws :]
        return canvas

    def run_apart(self, load: Load, draws: Array) -> Values:
        """On images that may differ in size, and go on doing so."""

        def run(place: int) -> Array:
            return np.ascontiguousarray(self._run_one(load, place, draws))

        return concatenate(parallel_map(run, range(len(draws))))

    def run_into(self, out: Array, load: Load, draws: Array) -> None:
        """One by one until the images have a size in common, and then a few at a time."""
        cut = 1 + [operation.sizing for operation in self.operations].index(True)
        head, tail = Program(self.operations[:cut]), Program(self.operations[cut:])

        def run(rows: slice) -> None:
            sized = [head._run_one(load, place, draws) for place in range(rows.start, rows.stop)]
            tail.run(_stacked(sized), draws[rows, head.draws :]).render(out[rows])

        parallel_map(run, slices(len(draws), _TOGETHER))

    def _run_one(self, load: Load, place: int, draws: Array) -> Array:
        reach = partial(self.operations[0].reach, draws[place]) if self.operations else None
        return self.run(load(place, reach), draws[place : place + 1]).view()


def _stacked(images: list[Array]) -> Array:
    """Without transposing images whose channels lie last in memory."""
    if images[0].strides[1] != images[0].itemsize:
        return np.concatenate(images)
    stacked = np.concatenate([image.transpose(0, 2, 3, 1) for image in images])
    return stacked.transpose(0, 3, 1, 2)
