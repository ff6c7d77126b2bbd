"""Which positions of the global order a rank takes, batch by batch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from stoker.arrays import Ints

Tail = Literal["equal", "exact", "drop"]


@dataclass(frozen=True)
class RankShare:
    """The positions from `start` to `stop` go out in global batches of `size` for each rank.

    Of the last, short one: "equal" gives all ranks as much, by running past `stop`; "exact" gives
    each position once; "drop" gives nothing. `strided` deals single positions in turn, as
    `DistributedSampler` does.
    """

    start: int
    stop: int
    size: int
    rank: int = 0
    world: int = 1
    tail: Tail = "exact"
    strided: bool = False

    @cached_property
    def _full(self) -> int:
        """How many global batches are full."""
        return (self.stop - self.start) // (self.size * self.world)

    @property
    def rest(self) -> int:
        """How many positions are left over for a last, short global batch."""
        return (self.stop - self.start) % (self.size * self.world)

    @cached_property
    def _last(self) -> range:
        """This rank's part of the last, short global batch, counted from its start."""
        if self.tail == "drop":
            return range(0)
        each, extra = divmod(self.rest, self.world)
        if self.tail == "equal" and extra:
            each, extra = each + 1, 0
        first = self.rank * each + min(self.rank, extra)
        return range(first, first + each + (self.rank < extra))

    @cached_property
    def rows(self) -> int:
        return self._full * self.size + len(self._last)

    def __len__(self) -> int:
        return self._full + bool(self._last)

    @property
    def steps(self) -> int:
        """How many batches the rank with the most has."""
        return self._full + (self.rest > 0 and self.tail != "drop")

    def positions(self, first: int, count: int) -> Ints:
        """The positions of `count` batches from batch `first` on, end to end."""
        low, high = first * self.size, min((first + count) * self.size, self.rows)
        if self.strided or self.world == 1:
            origin = self.start + self.rank
            return np.arange(origin + low * self.world, origin + high * self.world, self.world)
        batches = np.arange(first, -(-high // self.size))
        shifts = np.where(batches < self._full, self.rank * self.size, self._last.start)
        starts = self.start + batches * (self.size * self.world) + shifts
        return np.add.outer(starts, np.arange(min(self.size, high))).ravel()[: high - low]

    def after(self, batches: int) -> int:
        """The global position once every rank has had so many batches."""
        return min(self.start + batches * self.size * self.world, self.stop)
