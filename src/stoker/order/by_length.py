"""Lays out an epoch in batches of rows of like length.

Rows are shuffled, sorted by length, shuffled within buckets, and cut into batches, which are
shuffled too. Only the sort takes an array over all rows. The batches follow from how many rows have
each length, and the other shuffles are computed for the rows that are asked for.

Saved loader states depend on the results, so they must never change.
"""

import zlib
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from stoker import kernels
from stoker.arrays import (
    SECTION,
    Array,
    Ints,
    distinct,
    histogram,
    ints,
    narrow_type,
    offsets_of,
    sections_of,
    slices,
)
from stoker.batch import keys
from stoker.order.orders import Order
from stoker.order.share import with_whole_steps
from stoker.runtime import budget
from stoker.runtime.threads import current_pool
from stoker.storage import shared_arrays

# Rows are shuffled within a bucket of two batches, or of all whose lengths are this close.
_BUCKET_RATIO = 0.98
_MOST_TABULATED = 1 << 20  # longer lengths are searched for, and not looked up


class EpochLayout(NamedTuple):
    """The batches of an epoch. Places in `buckets` and `sources` count the sorted rows."""

    key: np.uint64 | None
    counts: Ints  # of its rows that have each length, longest first
    buckets: Ints  # where each starts, and the last one ends
    sources: Ints  # where each batch starts
    cuts: Ints  # where each batch starts in the epoch, and the last one ends


class _Lengths:
    """The distinct lengths, longest first, and how many rows have each."""

    def __init__(self, lengths: Array) -> None:
        self._ranks: Ints | None = None
        if (longest := int(lengths.max(initial=0))) < _MOST_TABULATED:
            counts = histogram(lengths, longest + 1)
            self.values, self._ranks = np.flatnonzero(counts)[::-1], np.zeros_like(counts)
            self._ranks[self.values] = np.arange(len(self.values))
            self.counts = counts[self.values]
        else:
            self.values = distinct(np.concatenate(list(map(distinct, sections_of(lengths)))))[::-1]
            self.counts = np.zeros_like(self.values)
            for section in sections_of(lengths):
                np.add.at(self.counts, self.ranks_of(section), 1)

    def ranks_of(self, lengths: Array) -> Ints:
        if self._ranks is not None:
            return ints(self._ranks[lengths])
        return ints(len(self.values) - 1 - np.searchsorted(self.values[::-1], lengths))


@dataclass(eq=False)
class LengthGrouping:
    """The rows' lengths, and the limits on a batch.

    A batch's width is its longest row, rounded up to a `multiple`. How many rows each batch has
    depends on the sorted lengths alone, so every epoch has as many batches.
    """

    lengths: Array
    multiple: int
    batch_size: int | None
    max_tokens: int | None
    _recent: dict[object, EpochLayout] = field(default_factory=dict, init=False)
    _sorted: dict[str, Array] = field(default_factory=dict, init=False)  # the latest, by name
    _on_disk: list[str] = field(default_factory=list, init=False)  # the keys of those so far

    @cached_property
    def checksum(self) -> int:
        value = 0
        for section in sections_of(self.lengths):
            value = zlib.crc32(section.data, value)
        return zlib.crc32(ints([self.multiple]).data, value)

    @cached_property
    def _distinct(self) -> _Lengths:
        return _Lengths(self.lengths)

    @cached_property
    def _digest(self) -> str | None:
        return shared_arrays.key_for(self.lengths, "by length")

    def width(self, length: int) -> int:
        return max(-(-length // self.multiple), 1) * self.multiple

    def layout(self, key: np.uint64 | None, world: int, drop_last: bool) -> EpochLayout:
        """Return the layout for `world` ranks. Without a key, the longest rows come first."""
        arguments, recent = (key, world, drop_last), self._recent
        if arguments not in recent:
            # `len` asks for the next epoch's while the running one's is in use.
            recent = dict(list(recent.items())[-1:]) | {arguments: self._lay_out(*arguments)}
            self._recent = recent
        return recent[arguments]

    def order(self, layout: EpochLayout) -> Order:
        """Return the function that maps an epoch's positions to rows. They wrap round."""
        rows, (key, _, buckets, sources, cuts) = self._sorted_rows(layout), layout

        def order(positions: Ints) -> Ints:
            places = positions % len(rows)
            if key is not None:
                batches = np.searchsorted(cuts, places, "right") - 1
                places += sources[batches] - cuts[batches]
                ends = np.searchsorted(buckets, places, "right")
                starts, sizes = buckets[ends - 1], buckets[ends] - buckets[ends - 1]
                places = starts + keys.permute(keys.derive(key, starts), sizes, places - starts)
            return ints(rows[places])

        return order

    def _lay_out(self, key: np.uint64 | None, world: int, drop_last: bool) -> EpochLayout:
        counts, total = self._distinct.counts.copy(), len(self.lengths)
        if drop_last and self.batch_size and not self.max_tokens:
            dropped = slice(total - total % (self.batch_size * world), total)
            np.subtract.at(counts, self._shuffled(key, dropped)[1], 1)
        buckets, cuts = self._buckets(offsets_of(counts))
        cuts = with_whole_steps(cuts, world)
        sources = cuts[:-1]
        if key is not None:
            # A step is neighbouring batches, so its ranks have like work. A short one stays last.
            batches, whole = np.arange(len(sources)), len(sources) // world
            steps = keys.permute(keys.key_of("steps", int(key)), whole, batches[:whole])
            batches[: whole * world] = np.add.outer(steps * world, np.arange(world)).ravel()
            sources, cuts = sources[batches], offsets_of(np.diff(cuts)[batches])
        budget.hold(cuts, 2 * cuts.nbytes)
        return EpochLayout(key, counts, buckets, sources, cuts)

    def _buckets(self, starts: Ints) -> tuple[Ints, Ints]:
        """Return the edges of the buckets and of the batches, given where each length starts."""
        ascending, count = -self._distinct.values, int(starts[-1])
        buckets, cuts = [0], []
        while (start := buckets[-1]) < count:
            longest = -int(ascending[np.searchsorted(starts, start, "right") - 1])
            size = self.batch_size or count
            if self.max_tokens:
                size = min(size, self.max_tokens // self.width(longest))
            shorter = np.searchsorted(ascending, -int(longest * _BUCKET_RATIO), "right")
            close = int(starts[shorter]) - start
            buckets.append(min(start + max(close // size, 2) * size, count))
            cuts.append(np.arange(start, buckets[-1], size))
        return ints(buckets), np.concatenate([*cuts, [count]])

    def _shuffled(self, key: np.uint64 | None, section: slice) -> tuple[Ints, Ints]:
        """Return a section of the shuffled rows, and the ranks of their lengths.

        This shuffle breaks ties, and chooses the rows that are dropped.
        """
        rows = np.arange(section.start, section.stop)
        if key is not None:
            rows = keys.permute(key, len(self.lengths), rows)
        return rows, self._distinct.ranks_of(self.lengths[rows])

    def _sorted_rows(self, layout: EpochLayout) -> Array:
        """Return the rows of an epoch, longest first. One rank of a machine sorts them for all."""
        name = f"{layout.cuts[-1]} rows, shuffled by {layout.key}"
        if (rows := self._sorted.get(name)) is None:
            self._sorted = {}
            # Earlier epochs' would fill the cache folder. The last rank to move on deletes them.
            key = self._digest and shared_arrays.key_of(self._digest, name)
            self._on_disk = [x for x in self._on_disk if x != key and not shared_arrays.discard(x)]
            [rows] = shared_arrays.get(key, "Rows sorted by length", partial(self._sort, layout))
            self._sorted, self._on_disk = {name: rows}, self._on_disk + ([key] if key else [])
        return rows

    def _sort(self, layout: EpochLayout) -> list[Array]:
        cursors = offsets_of(layout.counts)
        out = np.empty(cursors[-1], narrow_type(len(self.lengths)))
        jobs = (partial(self._shuffled, layout.key, each) for each in slices(len(out), SECTION))
        with current_pool() as pool:
            for rows, ranks in pool.prefetch(jobs, pool.size):
                kernels.shuffle.distribute(rows, ranks, cursors, out)
        return [out]
