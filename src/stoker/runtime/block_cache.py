"""The one cache of decoded data: HDF5 chunks, row groups, parsed text and inflated arrays.

A column is kept whole or not at all, and nothing is evicted. Under a true shuffle each block is
as likely to come next as any other, so keeping a part saves little, and takes the room that
read-ahead needs to decode the rest just a few times an epoch.

A column first reserves its estimated size. Each block is then measured, and if the column turns
out larger than the budget allows, it is dropped for good.
"""

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from stoker.runtime import budget

Decoded = TypeVar("Decoded")

NEVER = 1 << 62  # bytes that no budget has


@dataclass
class _KeptColumn(Generic[Decoded]):
    reservation: budget.Reservation
    measured: int = 0
    blocks: dict[int, Decoded] = field(default_factory=dict)


class BlockCache(Generic[Decoded]):
    """Keeps the decoded blocks of one source's columns, within the memory budget.

    `sizes` has the estimated decoded bytes of each column, and `measure` gives those of a block.
    """

    def __init__(self, sizes: dict[str, int], measure: Callable[[Decoded], int]) -> None:
        self.sizes, self._measure = sizes, measure
        self._kept: dict[str, _KeptColumn[Decoded]] = {}
        self._dropped: set[str] = set()
        self._locks: dict[Hashable, threading.RLock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy, as for a worker, starts empty."""
        return BlockCache, (self.sizes, self._measure)

    def lacking(self, name: str) -> int:
        """Return the bytes that the budget must still grant for a column to be kept."""
        if name in self._kept:
            return 0
        return NEVER if name in self._dropped else self.sizes[name]

    def would_keep(self, name: str) -> bool:
        """Return whether a column is kept or would fit, without reserving anything."""
        return budget.fits(self.lacking(name))

    def keeps(self, name: str) -> bool:
        """Return whether a column is kept, first reserving its memory if it fits."""
        if name not in self._kept and name not in self._dropped:
            with self._lock("columns"):
                reservation = budget.Reservation()
                undecided = name not in self._kept and name not in self._dropped
                if undecided and reservation.grow(self.sizes[name]):
                    self._kept[name] = _KeptColumn(reservation)
        return name in self._kept

    def blocks(self, name: str) -> dict[int, Decoded]:
        """Return the cached blocks of a column, by number."""
        column = self._kept.get(name)
        return {} if column is None else column.blocks

    def get(
        self, names: Iterable[str], block: int, decode: Callable[[list[str]], dict[str, Decoded]]
    ) -> dict[str, Decoded]:
        """Return one block of some columns, calling `decode` for those that are not cached.

        Threads that need the same block take turns, so a block that is kept is decoded once.
        """
        names = list(names)
        if len(found := self._cached_blocks(names, block)) < len(names):
            with self._lock(block):
                found = self._cached_blocks(names, block)
                missing = [name for name in names if name not in found]
                for name, value in decode(missing).items() if missing else ():
                    found[name] = value
                    self.put(name, block, value)
        return found

    def put(self, name: str, block: int, value: Decoded) -> None:
        """Store a block, if its column is kept and still fits."""
        if self.keeps(name) and self.count(name, self._measure(value)):
            self.blocks(name)[block] = value

    def count(self, name: str, size: int) -> bool:
        """Charge `size` more bytes to a column. Return False if it is not kept any longer."""
        with self._lock("columns"):
            if (column := self._kept.get(name)) is None:
                return False
            column.measured += size
            self.sizes[name] = max(self.sizes[name], column.measured)
            if not column.reservation.grow(max(column.measured - column.reservation.size, 0)):
                self._dropped.add(name)
                del self._kept[name]
            return name in self._kept

    def _cached_blocks(self, names: list[str], block: int) -> dict[str, Decoded]:
        return {name: blocks[block] for name in names if block in (blocks := self.blocks(name))}

    def _lock(self, key: Hashable) -> threading.RLock:
        """Return this process's lock for `key`. A fork may copy a lock while it is held."""
        return self._locks.setdefault((os.getpid(), key), threading.RLock())
