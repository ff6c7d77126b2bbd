"""Holds items under keys, in shared memory that counts towards the budget."""

import weakref
from enum import IntEnum
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints
from stoker.runtime import budget
from stoker.storage import memory_maps
from stoker.storage.shared_memory import SharedMemory

_COUNTER_WORDS = 8

_stores: "weakref.WeakValueDictionary[int, ItemStore]" = weakref.WeakValueDictionary()


class Counter(IntEnum):
    """What the processes that share a store tell each other. Only `USED` is exact."""

    USED = 0  # bytes
    ASKED = 1  # items that were looked for
    SERVED = 2  # those of them that were found or given room
    PASSES = 3  # over the data, that have been made already


class ItemStore:
    """A hash table with `buckets` buckets in `memory`. Entries are never changed or removed.

    A key is two random words. A record is an item's address, or 0, and then words that describe it.
    """

    def __init__(self, memory: SharedMemory, buckets: int) -> None:
        self._memory = memory
        self._words = memory.array.view(np.int64)
        self.counters = self._words[:_COUNTER_WORDS]
        self._buckets = self._words[_COUNTER_WORDS : _COUNTER_WORDS + buckets]
        self._entries = memory.array[self.counters.nbytes + self._buckets.nbytes :]
        self._start = address(self._entries)
        _stores[id(self)] = self
        budget.watch(self)

    @staticmethod
    def new(capacity: int, count: int) -> "ItemStore":
        """Make a store with room for `capacity` bytes, which is quick for about `count` items."""
        buckets = count // 8 * 8 + 8  # so that entries start on a cache line
        size = 8 * (_COUNTER_WORDS + buckets) + capacity // 8 * 8
        return ItemStore(SharedMemory(size), buckets)

    @staticmethod
    def all() -> list["ItemStore"]:
        """Return the stores that are alive in this process."""
        references = _stores.valuerefs()  # a copy, since other threads may add to them
        return [store for reference in references if (store := reference()) is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        return ItemStore, (self._memory, len(self._buckets))

    @property
    def used(self) -> int:
        entries = int(self.counters[Counter.USED])
        return entries and entries + self._buckets.nbytes

    @property
    def room(self) -> int:
        """The bytes that it could hold in all, as the budget stands now."""
        return min(self.used + budget.room() - self._buckets.nbytes, len(self._entries))

    def find(self, keys: Ints, records: Ints) -> int:
        """Fill in the records that have no address yet, and return how many were found."""
        if not self.counters.item(0):  # nothing is used
            return 0
        return kernels.io.item_index.find(self._words, self._buckets, ints(keys), records)

    def claim(self, sizes: Ints, limit: int) -> Ints:
        """Return the address of room for each size, or 0 if it would then hold over `limit`."""
        addresses = np.zeros(len(sizes), np.int64)
        if limit > 0:
            kernels.io.item_index.claim(self.counters, self._start, ints(sizes), limit, addresses)
        if claimed := [x for x in zip(addresses.tolist(), sizes.tolist(), strict=True) if x[0]]:
            memory_maps.prefault(claimed[0][0], sum(claimed[-1]))
        return addresses

    def publish(self, keys: Ints, records: Ints) -> None:
        """Make items findable that have been written, whole, to claimed room."""
        if len(keys):
            kernels.io.item_index.publish(self._words, self._buckets, ints(keys), ints(records))

    def bytes_at(self, start: int, size: int) -> Array | None:
        """Return the bytes at an address, or None if that is not in this store."""
        offset = start - self._start
        return self._entries[offset : offset + size] if 0 <= offset <= len(self._entries) else None
