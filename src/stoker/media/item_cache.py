"""The one cache of decoded items, and its rules for what is worth keeping.

Only loaders hold a cache, so its memory goes with them. A key names an item's content, such as a
file at one version and the way that it was decoded. So what has changed is simply not found, and an
item that another loader has kept is as good as one's own.

Nothing is evicted, since under a true shuffle no item is likelier to come next.
"""

import math
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
import psutil
from torch.utils.data import get_worker_info

from stoker.arrays import Array, Ints, ints
from stoker.media.item_store import Counter, ItemStore
from stoker.runtime import settings
from stoker.runtime.once import Once

FIRST_PASS_BYTES = 256 * 10**6  # more would burden inference and a single epoch, for nothing
# A decoded photo pushes five encoded ones out of the page cache, so keeping a few does harm.
_LEAST_SHARE = 1 / 4
_MOST_BYTES_PER_ROW = 1 << 28  # this only bounds the address space

_by_dataset: "weakref.WeakValueDictionary[int, ItemCache]" = weakref.WeakValueDictionary()


class PassSize(NamedTuple):
    length: int  # of the dataset
    rows: int  # that the loader reads, such as one rank's share


class ItemCache:
    """The items that the loaders of one dataset keep. It takes no memory until it is used."""

    def __init__(self) -> None:
        self._size = PassSize(0, 0)  # as last measured
        self._measure: Callable[[], PassSize] | None = None  # until this pass has been
        self._passes = 0
        self._store: Once[ItemStore | None] = Once()
        self._borrowed: set[ItemStore] = set()  # other caches' stores, in which it has found items
        self._estimates: dict[tuple[str, int], _Estimate] = {}

    @staticmethod
    def of(dataset: object) -> "ItemCache":
        """Return the cache of the dataset's other loaders, or else a new one."""
        return _by_dataset.get(id(dataset)) or _by_dataset.setdefault(id(dataset), ItemCache())

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is being spawned shares the items. Any other copy starts empty."""
        if get_spawning_popen() is None:
            return ItemCache, ()
        return _in_worker, (self._size.length, self._store.peek(), ItemStore.all())

    @property
    def length(self) -> int:
        """That of the dataset, or 0 before any pass."""
        if (measure := self._measure) is not None:
            self._size, self._measure = measure(), None
        return self._size.length

    @property
    def used(self) -> int:
        """The bytes that it has filled."""
        store = self._store.peek()
        return store.used if store else 0

    def begin_pass(self, measure: Callable[[], PassSize], has_workers: bool = False) -> None:
        """Note that a loader is about to read the dataset.

        `measure` is called only if items are to be kept, since a `__len__` may be costly. A look at
        a few batches, as by `next(iter(loader))`, does not count as an earlier pass.
        """
        store = self._store.peek()
        if store and store.counters[Counter.ASKED] >= self._size.rows / 2:
            self._end_pass(store)
        self._measure = measure
        self._estimates = {}
        if has_workers:  # they can share only what exists when they start
            self._store.get(self._new_store)

    def items(self, name: str, rows: int | None = None, per_row: int = 1) -> "KeptItems | None":
        """Return the access to one kind of item for one batch, or None if nothing can be kept.

        They come from `rows` rows, by default the dataset's, of which the dataset may be a subset.
        `name` tells the kinds apart only to estimate their total size, and is no part of any key.
        """
        if not self.length or (store := self._store.get(self._new_store)) is None:
            return None
        rows = self.length if rows is None else rows
        fresh = _Estimate(min(rows, self.length) * per_row, rows * per_row)
        estimate = self._estimates.setdefault((name, rows), fresh)
        return KeptItems(store, self._borrowed, estimate, self._estimates)

    def _end_pass(self, store: ItemStore) -> None:
        asked, served = store.counters[[Counter.ASKED, Counter.SERVED]]
        if self._passes and store.used and served < asked * _LEAST_SHARE / 2:
            # It is full of what is no longer asked for, as after a change to the transform.
            self._store = Once()
            self._borrowed = set()
        self._passes += 1
        store.counters[[Counter.ASKED, Counter.SERVED, Counter.PASSES]] = 0, 0, self._passes

    def _new_store(self) -> ItemStore | None:
        # What a worker kept for itself would be unknown to the budget, and be lost with the epoch.
        if get_worker_info() is not None:
            return None
        memory = min(settings.memory(), psutil.virtual_memory().total)
        capacity = min(memory, self.length * _MOST_BYTES_PER_ROW)
        try:
            store = ItemStore.new(capacity, min(self.length, capacity // 1024))
        except OSError:  # the address space or the descriptors are used up
            return None
        store.counters[Counter.PASSES] = self._passes
        return store


def _in_worker(length: int, store: ItemStore | None, others: list[ItemStore]) -> ItemCache:
    cache = ItemCache()
    cache._size = PassSize(length, length)
    cache._store.get(lambda: store)
    cache._borrowed.update(others)
    return cache


@dataclass
class _Estimate:
    """What `count` items will take, to judge by those that this process has offered."""

    count: int
    most: int  # the items that one pass could ask for
    offered: int = 0
    offered_bytes: int = 0

    @property
    def usual_size(self) -> float:
        return self.offered_bytes / max(self.offered, 1)


@dataclass(frozen=True)
class KeptItems:
    """Finds and keeps one kind of item. The addresses that it gives are valid while it lives.

    `get` and `put` take any array. `find`, `claim` and `publish` are for kernels and decoders that
    work on a whole batch in place. See `ItemStore` for keys and records.
    """

    _store: ItemStore
    _borrowed: set[ItemStore]
    _estimate: _Estimate
    _all_estimates: dict[tuple[str, int], _Estimate]
    _is_counted: bool = True

    def peeking(self) -> "KeptItems":
        """Return the same without counting, as for a look at shapes before the items are read."""
        return replace(self, _is_counted=False)

    def would_keep(self, size: int) -> bool:
        """Whether an item of this size would be kept, for a caller that has yet to decode it."""
        self._estimate.offered_bytes += size
        self._estimate.offered += 1
        return self._store.used + size < self.limit()

    @property
    def room(self) -> int:
        """The bytes up to which the budget would let the store be filled."""
        return self._store.room

    @property
    def passes(self) -> int:
        """How many passes over the data have been made, as all processes see it."""
        return int(self._store.counters[Counter.PASSES])

    @property
    def is_first_pass(self) -> bool:
        # An endless sampler makes many passes in one epoch. Checks ask for a few items twice.
        one_pass = 1.1 * sum(each.most for each in list(self._all_estimates.values())) + 16
        return not self.passes and self._store.counters.item(Counter.ASKED) <= one_pass

    def count_rows(self, asked: int, served: int, usual_size: float) -> None:
        """Count rows of any number of items, for a caller that is `peeking` at those."""
        self._estimate.offered, self._estimate.offered_bytes = 1, int(usual_size)
        self._store.counters[Counter.ASKED] += asked
        self._store.counters[Counter.SERVED] += served

    def get(self, keys: Ints) -> list[Array | None]:
        """Return a read-only view of the array that was `put` under each key, or None."""
        arrays: list[Array | None] = []
        for start, size, label_size in self.find(keys, 3).tolist():
            if not start:
                arrays.append(None)
                continue
            data = self.bytes_at(start, size + label_size)
            data.flags.writeable = False
            dtype, shape = pickle.loads(data[size:].data)
            arrays.append(np.ndarray(shape, dtype, data))
        return arrays

    def put(self, key: Ints, array: Array) -> None:
        """Keep a copy of an array, in C order, if the rules allow. One of objects is not kept."""
        if array.dtype.hasobject:
            return
        label = np.frombuffer(pickle.dumps((array.dtype, array.shape)), np.uint8)
        size = array.nbytes
        if start := int(self.claim(ints([size + len(label)]))[0]):
            data = self.bytes_at(start, size + len(label))
            np.ndarray(array.shape, array.dtype, data)[...] = array
            data[size:] = label
            self.publish(key[None], ints([[start, size, len(label)]]))

    def find(self, keys: Ints, width: int) -> Ints:
        """Return a record of `width` words for each key."""
        records = np.zeros((len(keys), width), np.int64)
        found = self._store.find(keys, records)
        for other in ItemStore.all() if found < len(keys) else ():
            if other is not self._store and (more := other.find(keys, records)):
                self._borrowed.add(other)
                found += more
        if self._is_counted:
            self._store.counters[Counter.ASKED] += len(keys)
            self._store.counters[Counter.SERVED] += found
        return records

    def claim(self, sizes: Ints, limit: int | None = None) -> Ints:
        """Return the address of room for items of these sizes, with 0 for those not to be kept.

        A caller that counts rows passes a recent `limit`, which is slow to work out for each item.
        """
        if limit is not None:
            return self._store.claim(sizes, limit)
        self._estimate.offered_bytes += int(sizes.sum())
        self._estimate.offered += len(sizes)
        addresses = self._store.claim(sizes, self.limit())
        self._store.counters[Counter.SERVED] += np.count_nonzero(addresses)
        return addresses

    def publish(self, keys: Ints, records: Ints) -> None:
        """Make items findable that have been written, whole, to claimed room."""
        self._store.publish(keys, records)

    def bytes_at(self, start: int, size: int) -> Array:
        """Return the bytes at an address that `find` or `claim` has given."""
        if (data := self._store.bytes_at(start, size)) is not None:
            return data
        found = (store.bytes_at(start, size) for store in tuple(self._borrowed))
        return next(data for data in found if data is not None)

    def limit(self) -> int:
        """Return the bytes up to which the store may be filled."""
        needed = sum(each.count * each.usual_size for each in list(self._all_estimates.values()))
        allowed = FIRST_PASS_BYTES if self.is_first_pass else math.inf
        if needed >= allowed:
            return 0
        room = self._store.room
        return int(min(room, allowed)) if room >= needed * _LEAST_SHARE else 0
