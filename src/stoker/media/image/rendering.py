"""Collects the passes for a batch of images, and runs them on the thread pool."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints
from stoker.batch import buffers
from stoker.media.image.pixels import ImageSource
from stoker.runtime.threads import parallel_map

if TYPE_CHECKING:
    from stoker.kernels.image.passes import Pass

# A task takes about as long as copying this many bytes, so Python's overhead is small beside it.
_TASK_BYTES = 32 << 20
_LEAST_SCRATCH = 1 << 13


@dataclass
class PassList:
    """The passes that a batch is still to go through, as a table for the kernel.

    `room` is the size of the largest image that a pass makes, and `scratch` is the most working
    memory that a pass needs. Both are in bytes.
    """

    rows: list[list[int]] = field(default_factory=list)
    arrays: list[Array | None] = field(default_factory=list)  # an address keeps nothing alive
    room: int = 0
    scratch: int = _LEAST_SCRATCH

    def add(
        self, kernel: "Pass", records: Array, constants: Array | None, channels: int, item: int
    ) -> None:
        """Add a pass that makes images of `channels` channels, with `item` bytes a value."""
        start, record_size = address(records), records.shape[1] * records.itemsize
        constants_at = 0 if constants is None else address(constants)
        records_at = start, start + records.nbytes, record_size
        self.rows.append([kernel.address, kernel.reads, *records_at, constants_at, channels, item])
        self.arrays += records, constants
        self.room = max(self.room, int((records[:, 1] * records[:, 2]).max()) * channels * item)

    def run(self, source: ImageSource, rows_needed: Ints, targets: Ints, costs: Ints) -> None:
        """Write each image to its address in `targets`. `costs` are their sizes in bytes."""
        table, item = ints(self.rows).reshape(-1, 8), source.form.dtype.itemsize
        largest = int(np.multiply(*source.sizes.T).max()) * source.form.channels * item
        room = (max(self.room, largest) + 63) // 64 * 64
        gather = kernels.image.pixels.gather.address

        def render(run: slice) -> None:
            views, _owner = source.load(run, rows_needed[run])
            memory = buffers.scratch(2 * room + self.scratch + 64)
            scratch = memory[-address(memory) % 64 :]
            job = np.empty(kernels.image.passes.JOB_SIZE, np.int64)
            kernels.image.passes.run(
                table.copy(), gather, run.start, views, item, targets[run], scratch, room, job
            )

        tasks = np.cumsum(costs + source.cost()) // _TASK_BYTES
        cuts = [0, *(np.flatnonzero(tasks[1:] != tasks[:-1]) + 1).tolist(), len(targets)]
        parallel_map(render, [slice(*pair) for pair in pairwise(cuts)])
