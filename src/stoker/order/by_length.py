"""Lays out an epoch in batches of rows of like length.

Saved loader states depend on the results, so they must never change.
"""

import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stoker.arrays import Ints, ints, offsets_of, ranges
from stoker.batch import keys
from stoker.order.share import with_whole_steps

# Rows are shuffled within a bucket of two batches, or of all whose lengths are this close.
_BUCKET_RATIO = 0.98


class EpochLayout(NamedTuple):
    """The rows of an epoch in order, and where each batch starts and the last one ends."""

    rows: Ints
    cuts: Ints


@dataclass(eq=False)
class LengthGrouping:
    """The rows' lengths, and the limits on a batch.

    A batch's width is its longest row, rounded up to a `multiple`. How many rows each batch has
    depends on the sorted lengths alone, so every epoch has as many batches.
    """

    lengths: Ints
    multiple: int
    batch_size: int | None
    max_tokens: int | None
    _recent: dict[object, EpochLayout] = field(default_factory=dict, init=False)

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(np.append(self.lengths, self.multiple).data)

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

    def _lay_out(self, key: np.uint64 | None, world: int, drop_last: bool) -> EpochLayout:
        rows = np.arange(len(self.lengths))
        if key is not None:  # which breaks ties, and chooses the rows that are dropped
            rows = keys.permute(key, len(rows), rows)
        if drop_last and self.batch_size and not self.max_tokens:
            rows = rows[: len(rows) - len(rows) % (self.batch_size * world)]
        shortfall = self.lengths.max(initial=0) - self.lengths[rows]
        # NumPy sorts narrow ints by radix, several times faster.
        narrow = shortfall.astype(np.min_scalar_type(shortfall.max(initial=0)))
        rows = rows[np.argsort(narrow, kind="stable")]
        buckets, cuts = self._buckets(self.lengths[rows])
        cuts = with_whole_steps(cuts, world)
        if key is None:
            return EpochLayout(rows, cuts)
        sizes = np.diff(buckets)
        starts = np.repeat(buckets[:-1], sizes)
        inside = np.arange(len(rows)) - starts
        rows = rows[starts + keys.permute(keys.derive(key, starts), sizes.repeat(sizes), inside)]
        # A step is neighbouring batches, so its ranks have like work. An incomplete one stays last.
        count = len(cuts) - 1
        steps = keys.permute(
            keys.key_of("steps", int(key)), count // world, np.arange(count // world)
        )
        batches = np.append(
            np.add.outer(steps * world, np.arange(world)), np.arange(count - count % world, count)
        )
        sizes = np.diff(cuts)[batches]
        return EpochLayout(rows[ranges(cuts[batches], sizes)], offsets_of(sizes))

    def _buckets(self, lengths: Ints) -> tuple[Ints, Ints]:
        """Return the edges of the buckets and of the batches, for lengths in descending order."""
        ascending, count = -lengths, len(lengths)
        buckets, cuts = [0], []
        while (start := buckets[-1]) < count:
            longest = int(lengths[start])
            size = self.batch_size or count
            if self.max_tokens:
                size = min(size, self.max_tokens // self.width(longest))
            close = int(np.searchsorted(ascending, -int(longest * _BUCKET_RATIO), "right")) - start
            buckets.append(min(start + max(close // size, 2) * size, count))
            cuts.append(np.arange(start, buckets[-1], size))
        return ints(buckets), np.concatenate([*cuts, [count]])
