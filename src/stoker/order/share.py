"""Splits the positions of an epoch's order between ranks, batch by batch."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from stoker.arrays import Ints, offsets_of, ranges

Tail = Literal["equal", "exact", "drop"]


@dataclass(slots=True)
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
    full_batches: int = field(init=False)  # global ones
    rest: int = field(init=False)  # the positions of a last, short global batch
    rows: int = field(init=False)  # the positions that this rank takes
    _last_batch: range = field(init=False)  # this rank's part of the `rest`

    def __post_init__(self) -> None:
        self.full_batches, self.rest = divmod(self.stop - self.start, self.size * self.world)
        per_rank, extra = divmod(0 if self.tail == "drop" else self.rest, self.world)
        if self.tail == "equal" and extra:
            per_rank, extra = per_rank + 1, 0
        first = self.rank * per_rank + min(self.rank, extra)
        self._last_batch = range(first, first + per_rank + (self.rank < extra))
        self.rows = self.full_batches * self.size + len(self._last_batch)

    def __len__(self) -> int:
        return self.full_batches + bool(self._last_batch)

    @property
    def steps(self) -> int:
        """How many batches the rank with the most has."""
        return self.full_batches + (self.rest > 0 and self.tail != "drop")

    def positions(self, first: int, count: int) -> Ints:
        """Returns the positions of `count` batches from batch `first` on, as one array."""
        low, high = first * self.size, min((first + count) * self.size, self.rows)
        if self.strided or self.world == 1:
            origin = self.start + self.rank
            return np.arange(origin + low * self.world, origin + high * self.world, self.world)
        batches = np.arange(first, -(-high // self.size))
        shifts = np.where(
            batches < self.full_batches, self.rank * self.size, self._last_batch.start
        )
        starts = self.start + batches * (self.size * self.world) + shifts
        return np.add.outer(starts, np.arange(min(self.size, high))).ravel()[: high - low]

    def cuts(self, first: int, count: int) -> list[int]:
        """Returns where each of those batches starts in that array, and where the last ends."""
        rows = self.rows_in(first + count) - self.rows_in(first)
        return [*range(0, rows, self.size), rows]

    def rows_in(self, batches: int) -> int:
        """Returns how many positions this rank's first `batches` batches have."""
        return min(batches * self.size, self.rows)

    def after(self, batches: int) -> int:
        """Returns the global position once every rank has had `batches` batches."""
        return min(self.start + batches * self.size * self.world, self.stop)


class BatchShare:
    """One rank's share of batches that differ in size. Ranks take whole batches in turn.

    It has the interface of `RankShare`. `edges` are the positions at which the epoch's batches
    start, and its end. If they cannot be split to make the last step whole, "equal" fills it with
    positions past the end.
    """

    rest = -1  # no rank gets padding that Accelerate could cut off by a count

    def __init__(self, edges: Ints, start: int, rank: int, world: int, tail: Tail) -> None:
        self.start, self.stop, self.tail, self._world = start, int(edges[-1]), tail, world
        edges = np.append(start, edges[edges > start])
        if tail == "drop":
            edges = edges[: len(edges) - (len(edges) - 1) % world]
        edges = with_whole_steps(edges, world)
        if tail == "equal":
            edges = np.append(edges, edges[-1] + 1 + np.arange(-(len(edges) - 1) % world))
        self._edges, self._starts = edges, edges[:-1][rank::world]
        self._offsets = offsets_of(np.diff(edges)[rank::world])
        self.steps, self.rows = -(-(len(edges) - 1) // world), int(self._offsets[-1])
        self.size = max(self.rows // max(len(self), 1), 1)  # the mean
        self.full_batches = len(self)

    def __len__(self) -> int:
        return len(self._starts)

    def positions(self, first: int, count: int) -> Ints:
        sizes = np.diff(self._offsets[first : first + count + 1])
        return ranges(self._starts[first : first + count], sizes)

    def cuts(self, first: int, count: int) -> list[int]:
        return list(map(int, self._offsets[first : first + count + 1] - self.rows_in(first)))

    def rows_in(self, batches: int) -> int:
        return int(self._offsets[min(batches, len(self))])

    def after(self, batches: int) -> int:
        return min(int(self._edges[min(batches * self._world, len(self._edges) - 1)]), self.stop)


class ResizedShare:
    """A share whose batches have another `size` after the first `kept`.

    It has the interface of `RankShare`. No call of `positions` or `cuts` spans both sizes.
    """

    def __init__(self, before: "Share", kept: int, size: int) -> None:
        last = before._after if isinstance(before, ResizedShare) else before
        assert isinstance(last, RankShare)
        self._before, self._kept = before, kept
        self._after: RankShare = replace(last, start=before.after(kept), size=size)
        self.size, self.stop, self.tail = size, last.stop, last.tail
        self.rest = self._after.rest
        self.full_batches = kept + self._after.full_batches
        self.steps = kept + self._after.steps
        self.rows = self.rows_in(len(self))

    def __len__(self) -> int:
        return self._kept + len(self._after)

    def positions(self, first: int, count: int) -> Ints:
        if first < self._kept:
            return self._before.positions(first, min(count, self._kept - first))
        return self._after.positions(first - self._kept, count)

    def cuts(self, first: int, count: int) -> list[int]:
        if first < self._kept:
            return self._before.cuts(first, min(count, self._kept - first))
        return self._after.cuts(first - self._kept, count)

    def rows_in(self, batches: int) -> int:
        later = max(batches - self._kept, 0)
        return self._before.rows_in(batches - later) + self._after.rows_in(later)

    def after(self, batches: int) -> int:
        if batches < self._kept:
            return self._before.after(batches)
        return self._after.after(batches - self._kept)


Share = RankShare | BatchShare | ResizedShare


def with_whole_steps(edges: Ints, world: int) -> Ints:
    """Halves the last batches until their number is a multiple of `world`, as far as they allow."""
    while missing := -(len(edges) - 1) % world:
        halved = np.flatnonzero(np.diff(edges) > 1)[-missing:]
        if not len(halved):
            break
        edges = np.insert(edges, halved + 1, (edges[halved] + edges[halved + 1] + 1) // 2)
    return edges
