"""Divides the files of a stream between its readers, which are ranks or PyTorch's workers.

Readers that repeat their shards all go at one pace, so the rows of a short shard would come more
often than those of a long one. Two things prevent that. Shards are cut to one size, through files
if need be. And unless they are known to have as many rows, readers pass them on after each pass.
"""

import heapq
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from stoker.errors import DataError
from stoker.sources.stream_source import StreamSource
from stoker.storage.files import File
from stoker.storage.paths import Paths

_COUNTED_BYTES = 4 << 20  # every reader counts the rows of a stream that is no larger
_EVEN = 0.02  # the share by which shards may differ, and count as equal
_NEARLY_EVEN = 0.1  # or be kept whole, since each reader of a cut file decodes all of it
_GOLDEN = 0.6180339887498949  # its multiples spread evenly between 0 and 1


@dataclass(frozen=True)
class FixedStretch:
    """The same stretch of each block of a file, from `low` to `high`, which are from 0 to 1."""

    low: float = 0
    high: float = 1

    def rows(self, block: int, count: int) -> slice:
        # So that rounding does not always favour the same reader.
        nudge = block * _GOLDEN % 1
        return slice(int(count * self.low + nudge), int(count * self.high + nudge))


@dataclass(frozen=True)
class RotatingStretch:
    """One of `readers` equal stretches of each block of a file: `first`, and then each in turn."""

    first: int
    readers: int

    def rows(self, block: int, count: int) -> slice:
        stretch = (self.first + block) % self.readers
        return slice(count * stretch // self.readers, count * (stretch + 1) // self.readers)


Shard = dict[int, FixedStretch | RotatingStretch]  # by the number of each file that it has rows of


@dataclass
class StreamSharding:
    """The shards of some files. `filters` and `packs` say that a later stage does so."""

    paths: Paths
    source: StreamSource
    readers: int
    filters: bool
    packs: bool

    def once(self, reader: int) -> Shard:
        """Return the shard for a stream that ends when all have been read."""
        if self.readers == 1:
            return dict.fromkeys(range(len(self.paths)), FixedStretch())
        if len(self.paths) < self.readers:
            return {n: RotatingStretch(reader + n, self.readers) for n in range(len(self.paths))}
        return dict.fromkeys(self._whole_files[reader], FixedStretch())

    def in_turn(self, reader: int, turn: int) -> Shard:
        """Return the shard for pass number `turn` of a reader that repeats."""
        passed_on = (reader + turn) % self.readers
        if self.readers == 1 or len(self.paths) < self.readers:
            return self.once(passed_on if self.filters else reader)
        sizes = self._bytes if self._rows is None else self._rows
        loads = [sum(sizes[number] for number in files) for files in self._whole_files]
        spread = (max(loads) - min(loads)) / max(*loads, 1)
        if spread > _NEARLY_EVEN:
            return _cut_evenly(sizes, passed_on, self.readers)
        is_measured = not self.filters and (self.packs or self._rows is not None)
        return self.once(reader if is_measured and spread <= _EVEN else passed_on)

    @cached_property
    def _bytes(self) -> list[int]:
        # The extra 1 spreads empty files between the shards too.
        return [_size_or_zero(path) + 1 for path in self.paths]

    @cached_property
    def _rows(self) -> list[int] | None:
        """The rows of each file, if they are cheap to count and decide the length of a pass."""
        if not self.packs and not self.source.python and sum(self._bytes) <= _COUNTED_BYTES:
            with suppress(DataError):  # the reader that comes to the fault will report it
                return [sum(block.count for block in self.source.blocks(p)) for p in self.paths]
        return None

    @cached_property
    def _whole_files(self) -> list[list[int]]:
        """The files of each shard. The largest go first, each to the one with the fewest bytes."""
        loads = [(0, reader) for reader in range(self.readers)]
        shards: list[list[int]] = [[] for _ in loads]
        for number in sorted(range(len(self.paths)), key=lambda number: -self._bytes[number]):
            load, lightest = loads[0]
            heapq.heapreplace(loads, (load + self._bytes[number], lightest))
            shards[lightest].append(number)
        return list(map(sorted, shards))


def _size_or_zero(path: str) -> int:
    """Return a file's size, or 0 if it is missing, so that only the reader that gets it fails."""
    with suppress(DataError):
        return File(path).size
    return 0


def _cut_evenly(sizes: Sequence[int], reader: int, readers: int) -> Shard:
    """Lay the files end to end, and return one reader's stretch. It cuts two files at most."""
    total, shard = sum(sizes), Shard()
    for number, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
        low, high = (
            min(max(edge * total - (end - size) * readers, 0), size * readers)
            for edge in (reader, reader + 1)
        )
        if high > low:
            shard[number] = FixedStretch(low / (size * readers), high / (size * readers))
    return shard
