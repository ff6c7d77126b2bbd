"""Keeps decoded images for later epochs, as many as the budget has room for.

Each cached image saves its own decoding, so the cache helps even if it holds only part of a
dataset. Nothing is evicted, since under a true shuffle no image is likelier to come next.

An image's key is a hash of its file's path, size and times, or of its bytes, so one that has
changed is simply not found. The memory is shared with forked workers: what they decode outlives
them.
"""

import os
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints
from stoker.runtime import budget, settings
from stoker.storage import memory_maps

_SMALLEST_ENTRY = 256  # bytes, with the header
_LEAST_CAPACITY = 1 << 28
_UNDERESTIMATE = 16  # how many times larger than the first image the others may be on average


class PixelCache:
    """Room for about `count` images of about `size` bytes. Pages are taken as they are filled."""

    def __init__(self, count: int, size: int) -> None:
        self._arguments, self._pid = (count, size), os.getpid()
        capacity = min(settings.memory(), max(_UNDERESTIMATE * count * size, _LEAST_CAPACITY))
        # Four slots an image: half stay free, and a file that changes needs a second entry.
        self._slots = max(min(4 * count, 2 * capacity // _SMALLEST_ENTRY), 2)
        self._index_size = (8 * (self._slots + 2) + 63) // 64 * 64
        try:
            self.memory = memory_maps.shared_with_forks(self._index_size + capacity // 64 * 64)
        except OSError:  # the address space is limited, so nothing is kept
            self._slots, self._index_size, self.memory = 2, 64, np.zeros(64, np.uint8)
        self._words = self.memory.view(np.int64)
        self._words[0] = self._index_size
        budget.watch(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled copy starts empty."""
        return PixelCache, self._arguments

    @property
    def used(self) -> int:
        used = int(self._words[0])
        return used if used > self._index_size else 0

    def find(self, keys: Ints) -> Ints:
        """Return a view for each key, as the passes take them, with the address 0 if none."""
        views = np.zeros((len(keys), 7), np.int64)
        if self.used:
            kernels.io.item_index.find(self._words, self._slots, keys, views)
        return views

    def claim(self, sizes: Ints) -> Ints:
        """Return the address of room for each of these numbers of bytes, or 0 if there is none."""
        addresses = np.zeros(len(sizes), np.int64)
        # A cache that a worker has made is its own, and the budget does not know of it.
        if get_worker_info() is None or self._pid != os.getpid():
            limit = min(self.used + budget.room(), len(self.memory))
            kernels.io.item_index.claim(self._words, self._slots, ints(sizes), limit, addresses)
        if len(claimed := np.flatnonzero(addresses)):
            start, stop = addresses[claimed[0]], addresses[claimed[-1]] + sizes[claimed[-1]]
            memory_maps.prefault(int(start), int(stop))
        return addresses

    def publish(self, keys: Ints, views: Ints) -> None:
        """Make images findable that have been written, whole, to claimed room."""
        kernels.io.item_index.publish(self._words, self._slots, ints(keys), ints(views))

    def at(self, start: int, size: int) -> Array:
        """Return the bytes at an address in the cache."""
        offset = start - address(self.memory)
        return self.memory[offset : offset + size]
