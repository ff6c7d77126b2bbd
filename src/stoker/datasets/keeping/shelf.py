"""Puts the records and values of chains into the cache of items, and finds them there."""

import hashlib
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, Ints, ints
from stoker.datasets.equality import identical
from stoker.datasets.keeping.packing import Packed, unpack
from stoker.datasets.keeping.rasters import concrete
from stoker.errors import NoFastPath
from stoker.media.item_cache import ItemCache, KeptItems

Records = dict[bytes, Any]  # by key, each as a plain tuple

_ENTRY_BYTES = 192  # what the cache adds to each item, on average
_MOST_REMEMBERED = 1 << 16


def key_of(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


class Shelf:
    """One pass's access to the cache. It sizes the data by rows, which keep any number of items.

    What a batch keeps is published when it ends. Between two decodings the CPU's caches are cold,
    and the same work takes several times as long there as in one loop.
    """

    def __init__(self, items: KeptItems, length: int) -> None:
        self._items, self._length = items.peeking(), length
        self.passes, self.is_first_pass = items.passes, items.is_first_pass
        self.has_differed = False  # whether a real call has contradicted what was kept
        self._limit: int | None = None  # until a batch has something to keep
        self._is_closed = False
        self.expected_bytes = 0.0  # of what is still to be kept
        self._rows_sized = self._bytes = self._repeats = 0
        self._served = 0  # of the rows that the cache has not been told of
        self._offered: set[bytes] = set()
        # Not published yet. Threads that read ahead add to both.
        self._values: dict[bytes, tuple[int, Array]] = {}  # with their addresses
        self._runs: dict[bytes, Records] = {}

    @staticmethod
    def of(cache: ItemCache | None) -> "Shelf | None":
        items = cache.items("rows") if cache else None
        return Shelf(items, cache.length) if cache and items else None

    @property
    def is_open(self) -> bool:
        """Whether this pass keeps anything more."""
        return self._room() > 0

    def _room(self) -> int:
        if (limit := self._limit) is None:
            limit = self._limit = 0 if self._is_closed else self._items.limit()
        return limit

    @property
    def is_outdated(self) -> bool:
        return (self.passes, self.is_first_pass) != (self._items.passes, self._items.is_first_pass)

    def records(self, key: bytes) -> tuple[int, Records] | None:
        """Return the pass that made a call, and the records of it and of some that followed."""
        if (run := self._runs.get(key)) is not None:
            return self.passes, run
        data = self._find(key)
        return None if data is None else pickle.loads(data.data)

    def value(self, key: bytes) -> Array | None:
        """Return the packed value of the call with this key."""
        found = self._values.get(key := key[::-1])
        return self._find(key) if found is None else found[1]

    def _find(self, key: bytes) -> Array | None:
        start, size = self._items.find(_words([key]), 2)[0].tolist()
        if not start:
            return None
        data = self._items.bytes_at(start, size)
        data.flags.writeable = False
        return data

    def offer(self, key: bytes, size: int) -> None:
        """Note a value that is not kept yet."""
        if key in self._offered:
            self._repeats += 1
        elif len(self._offered) < _MOST_REMEMBERED:
            self._offered.add(key)
            self._bytes += size + _ENTRY_BYTES
            if not self._rows_sized:
                self._estimate(0)

    def keep(self, key: bytes, content: Any) -> Array | None:
        """Keep a copy of a value, and return that if there was room."""
        try:
            packed = Packed(content)
        except NoFastPath:
            return None
        if not (start := self._items.claim(ints([packed.size]), self._room()).item()):
            self._limit = 0
            return None
        packed.write(data := self._items.bytes_at(start, packed.size))
        data.flags.writeable = False
        self._values[key[::-1]] = start, data
        return data

    def record(self, key: bytes, run: Records) -> None:
        """Let later rows skip a call, and those that followed it."""
        self._runs[key] = run

    def leave_note(self, name: str, note: object) -> None:
        """Tell the process that has started this worker something small. The newest note counts."""
        self._put({key_of(name.encode()): pickle.dumps(note)}, self._items.room)

    def note(self, name: str) -> Any:
        data = self._find(key_of(name.encode()))
        return None if data is None else pickle.loads(data.data)

    def _put(self, texts: dict[bytes, bytes], limit: int) -> bool:
        """Publish some bytes under each key, and return whether there was room for all."""
        sizes = ints([len(text) for text in texts.values()])
        starts = self._items.claim(sizes, limit)
        for start, text in zip(starts.tolist(), texts.values(), strict=True):
            if start:
                self._items.bytes_at(start, len(text)).data[:] = text
        has_room = starts != 0
        self._items.publish(_words(texts)[has_room], np.stack([starts, sizes], 1)[has_room])
        return bool(has_room.all())

    def _publish(self) -> None:
        runs, values = (
            self._runs.copy(),
            self._values.copy(),
        )  # in this order, so none lacks a value
        if values:
            places = [(start, len(data)) for start, data in values.values()]
            self._items.publish(_words(values), ints(places))
        if runs:
            texts = {key: pickle.dumps((self.passes, run)) for key, run in runs.items()}
            if len(self._offered) < _MOST_REMEMBERED:
                self._bytes += sum(len(text) + _ENTRY_BYTES for text in texts.values())
            if limit := self._limit or self._items.limit():
                self._is_closed |= not self._put(texts, limit)
        for key in values:
            del self._values[key]
        for key in runs:
            del self._runs[key]

    def check(self, kept: Any, content: Any) -> None:
        """Compare a packed value with what the real calls give now."""
        content = content.clone() if type(content) is torch.Tensor else concrete(content)
        self.has_differed |= not identical(concrete(unpack(kept)), content)

    def close(self) -> None:
        """Keep nothing more in this pass."""
        self._is_closed, self._limit = True, 0

    def end_row(self, is_served: bool) -> None:
        """Count a row that has read, and now and then estimate what is still to be kept."""
        self._served += is_served
        if len(self._offered) < _MOST_REMEMBERED:
            self._rows_sized += 1
            if self._rows_sized.bit_count() == 1:
                self._estimate(0)

    def end_batch(self, rows: int) -> None:
        self._publish()
        self._estimate(rows)

    def _estimate(self, rows: int) -> None:
        size = self._bytes / max(self._rows_sized, 1)
        if self._repeats > 8:  # many rows read each file. Repeats tell how many files there are.
            files = self._bytes * (len(self._offered) + self._repeats) / self._repeats
            size = min(size, files / self._length)
        self.expected_bytes = size * self._length
        self._items.count_rows(rows, self._served, size)
        self._served, self._limit = 0, None


def _words(keys: Iterable[bytes]) -> Ints:
    data = bytearray().join(keys)
    return np.ndarray((len(data) // 16, 2), np.int64, data)
