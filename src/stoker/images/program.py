"""Runs a sequence of image operations on a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stoker.arrays import Array, Keys, slices
from stoker.batch import keys
from stoker.batch.values import Values, concatenate
from stoker.codecs.images import RowsNeeded
from stoker.images import operations as ops
from stoker.images.canvas import Canvas
from stoker.runtime.threads import parallel_map

_GROUP_SIZE = 8  # images that are finished in one call, once they have a size in common

# Loads the image at an index of the batch, as [1, channels, height, width].
Load = Callable[[int, RowsNeeded | None], Array]


@dataclass(frozen=True)
class Program:
    """The operations that a torchvision transform was compiled to.

    `ends_as_pil` says whether the transform would return a PIL image and not a tensor.
    """

    operations: list[ops.Operation]
    ends_as_pil: bool = False

    @property
    def has_fixed_size(self) -> bool:
        """Whether its results have one size, whatever the size of the images."""
        return any(operation.has_fixed_size for operation in self.operations)

    def unscaled(self) -> "Program":
        """Return the program without the pointwise operations at its end."""
        head = list(self.operations)
        while head and isinstance(head[-1], ops.Pointwise):
            head.pop()
        return replace(self, operations=head)

    def scaling(self, channels: int) -> tuple[Array, Array] | None:
        """Return the scale and shift that turn the bytes from `unscaled` into the full result.

        Returns None if no scale and shift can do that.
        """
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

    def draw(self, row_keys: Keys) -> Array:
        """Draw the uniform random numbers that the operations need, a row for each key."""
        numbers = np.tile(np.arange(self.draws), len(row_keys))
        return keys.uniform(np.repeat(row_keys, self.draws), numbers).reshape(
            len(row_keys), self.draws
        )

    def run(self, images: Array, draws: Array) -> Canvas:
        """Run the operations on images of one size. The result may still need rendering."""
        canvas = Canvas(images)
        for operation in self.operations:
            canvas = operation.run(canvas, draws[:, : operation.draws])
            draws = draws[:, operation.draws :]
        return canvas

    def run_each(self, load: Load, draws: Array) -> Values:
        """Load and transform each image by itself, in parallel. The results may differ in size."""

        def run(image_index: int) -> Array:
            return np.ascontiguousarray(self._run_one(load, image_index, draws))

        return concatenate(parallel_map(run, range(len(draws))))

    def run_into(self, out: Array, load: Load, draws: Array) -> None:
        """Load and transform images of any size into `out`, in parallel.

        Images go one by one up to the first operation that fixes their size, which must exist, and
        in small groups after it.
        """
        cut = 1 + [operation.has_fixed_size for operation in self.operations].index(True)
        head, tail = Program(self.operations[:cut]), Program(self.operations[cut:])

        def run(rows: slice) -> None:
            sized = [
                head._run_one(load, image_index, draws)
                for image_index in range(rows.start, rows.stop)
            ]
            tail.run(_stack(sized), draws[rows, head.draws :]).render(out[rows])

        parallel_map(run, slices(len(draws), _GROUP_SIZE))

    def _run_one(self, load: Load, image_index: int, draws: Array) -> Array:
        reach = partial(self.operations[0].reach, draws[image_index]) if self.operations else None
        return self.run(load(image_index, reach), draws[image_index : image_index + 1]).view()


def _stack(images: list[Array]) -> Array:
    """Concatenate images, keeping a channels-last memory layout if they have one."""
    if images[0].strides[1] != images[0].itemsize:
        return np.concatenate(images)
    stacked = np.concatenate([image.transpose(0, 2, 3, 1) for image in images])
    return stacked.transpose(0, 3, 1, 2)
