"""Splits the positions of an epoch's order between ranks, batch by batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from stoker.arrays import Ints

Tail = Literal["equal", "exact", "drop"]


@dataclass(frozen=True)
class RankShare:
    """One rank's share of the positions from `start` to `stop`.

    They are cut into global batches, of which each rank takes `size` consecutive positions. With
    `strided`, ranks take single positions in turn instead, as in `DistributedSampler`.

    `tail` says what becomes of a last, short global batch. "equal" pads it with positions past
    `stop`, so that all ranks get as many. "exact" gives each position once. "drop" leaves it out.
    """

    start: int
    stop: int
    size: int
    rank: int = 0
    world: int = 1
    tail: Tail = "exact"
    strided: bool = False

    @cached_property
    def _full_batches(self) -> int:
        """How many global batches are full."""
        return (self.stop - self.start) // (self.size * self.world)

    @property
    def rest(self) -> int:
        """How many positions are left over for a last, short global batch."""
        return (self.stop - self.start) % (self.size * self.world)

    @cached_property
    def _last_batch(self) -> range:
        """This rank's part of the last, short global batch, counted from its start."""
        if self.tail == "drop":
            return range(0)
        per_rank, extra = divmod(self.rest, self.world)
        if self.tail == "equal" and extra:
            per_rank, extra = per_rank + 1, 0
        first = self.rank * per_rank + min(self.rank, extra)
        return range(first, first + per_rank + (self.rank < extra))

    @cached_property
    def rows(self) -> int:
        """How many positions this rank takes."""
        return self._full_batches * self.size + len(self._last_batch)

    def __len__(self) -> int:
        return self._full_batches + bool(self._last_batch)

    @property
    def steps(self) -> int:
        """How many batches the rank with the most has."""
        return self._full_batches + (self.rest > 0 and self.tail != "drop")

    def positions(self, first: int, count: int) -> Ints:
        """Returns the positions of `count` batches from batch `first` on, as one array."""
        low, high = first * self.size, min((first + count) * self.size, self.rows)
        if self.strided or self.world == 1:
            origin = self.start + self.rank
            return np.arange(origin + low * self.world, origin + high * self.world, self.world)
        batches = np.arange(first, -(-high // self.size))
        shifts = np.where(
            batches < self._full_batches, self.rank * self.size, self._last_batch.start
        )
        starts = self.start + batches * (self.size * self.world) + shifts
        return np.add.outer(starts, np.arange(min(self.size, high))).ravel()[: high - low]

    def after(self, batches: int) -> int:
        """Returns the global position once every rank has had `batches` batches."""
        return min(self.start + batches * self.size * self.world, self.stop)
