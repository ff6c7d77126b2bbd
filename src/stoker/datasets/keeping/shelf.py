"""Puts the records and values of chains into the cache of items, and finds them there."""

import hashlib
import pickle
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.datasets.equality import identical
from stoker.datasets.keeping.packing import Packed, unpack
from stoker.datasets.keeping.rasters import concrete
from stoker.datasets.keeping.steps import Record
from stoker.errors import NoFastPath
from stoker.media.item_cache import KeptItems

_ENTRY_BYTES = 192  # what the cache adds to each item, on average
_MOST_REMEMBERED = 1 << 16


def key_of(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=16).digest()


class Shelf:
    """One pass's access to the cache. It sizes the data by rows, which keep any number of items."""

    def __init__(self, items: KeptItems) -> None:
        self._items = items.peeking()
        self.passes = items.passes
        self.has_differed = False  # whether a real call has contradicted what was kept
        self._rows = self._bytes = self._repeats = 0
        self._offered: set[bytes] = set()

    def record(self, key: bytes) -> Record | None:
        data = self._find(_words(key))
        return None if data is None else Record(*pickle.loads(data.data))

    def value(self, key: bytes) -> Array | None:
        """Return the packed value of the call whose record has this key."""
        return self._find(~_words(key))

    def _find(self, words: Ints) -> Array | None:
        start, size = self._items.find(words, 2)[0].tolist()
        if not start:
            return None
        data = self._items.bytes_at(start, size)
        data.flags.writeable = False
        return data

    def wants(self, key: bytes, size: int) -> bool:
        """Note a value that is not kept yet, and return whether there is room for it."""
        if key in self._offered:
            self._repeats += 1
        elif len(self._offered) < _MOST_REMEMBERED:
            self._offered.add(key)
            self._bytes += size + _ENTRY_BYTES
        return self._items.has_room

    def keep(self, key: bytes, content: Any) -> Array | None:
        """Keep a copy of a value, and return that if there was room."""
        try:
            packed = Packed(content)
        except NoFastPath:
            return None
        if not (start := int(self._items.claim(ints([packed.size]))[0])):
            return None
        packed.write(data := self._items.bytes_at(start, packed.size))
        self._items.publish(~_words(key), ints([[start, packed.size]]))
        data.flags.writeable = False
        return data

    def check(self, data: Any, content: Any) -> None:
        """Compare what was kept with what the real calls give now."""
        self.has_differed |= not identical(concrete(unpack(data)), concrete(content))

    def publish(self, records: dict[bytes, Record]) -> bool:
        """Let later rows skip these calls. Return whether there was room."""
        texts = [pickle.dumps((*each[:-1], self.passes)) for each in records.values()]
        sizes = ints(list(map(len, texts)))
        if len(self._offered) < _MOST_REMEMBERED:
            self._bytes += int(sizes.sum()) + _ENTRY_BYTES * len(sizes)
        if not (starts := self._items.claim(sizes)).all():
            return False
        for start, text in zip(starts.tolist(), texts, strict=True):
            self._items.bytes_at(start, len(text)).data[:] = text
        self._items.publish(_words(b"".join(records)), np.stack([starts, sizes], 1))
        return True

    def end_row(self, is_served: bool, length: int) -> None:
        """Count a row of a dataset of this length, and estimate what is still to be kept."""
        self._rows += len(self._offered) < _MOST_REMEMBERED
        size = self._bytes / max(self._rows, 1)
        if self._repeats > 8:  # many rows read each file. Repeats tell how many files there are.
            files = self._bytes * (len(self._offered) + self._repeats) / self._repeats
            size = min(size, files / length)
        self._items.count_row(is_served, size)


def _words(keys: bytes) -> Ints:
    return np.frombuffer(bytearray(keys), np.int64).reshape(-1, 2)
