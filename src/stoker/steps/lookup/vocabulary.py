"""A mapping from words, numbers and missing values to ids, which is searched in bulk."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, DType, Ints, ints
from stoker.batch import buffers
from stoker.batch.values import Blobs

NOT_FOUND = -1


class Vocabulary:
    """Finds the position of each value among its entries. `ids` has the id at each.

    `None` and NaN are the same entry, which stands for all missing values.
    """

    def __init__(self, vocab: Any) -> None:
        self.entries = _entries(vocab)
        ids = vocab.values() if isinstance(vocab, Mapping) else range(len(self.entries))
        self.ids = ints(list(map(operator.index, ids)))
        self._positions = {entry: position for position, entry in enumerate(self.entries)}
        is_word = [isinstance(entry, str | bytes) for entry in self.entries]
        self.has_words = any(is_word)
        self.has_numbers = any(isinstance(entry, int | float) for entry in self.entries)
        self._word_positions = np.append(np.flatnonzero(is_word), NOT_FOUND)
        self._words = _encoded(
            self.entries[position] for position in self._word_positions[:-1].tolist()
        )
        # The number of slots is a power of two, and more than twice the number of words.
        self._slots = np.full((2 << len(self._words).bit_length(), 4), -1, np.int64)
        kernels.text.words.fill(self._words.values, self._words.offsets, self._slots)
        self._numbers: dict[DType, tuple[Array, Ints]] = {}

    def find_words(self, text: Blobs) -> Ints:
        found = buffers.scratch(8 * len(text)).view(np.int64)
        table = self._words.values, self._words.offsets, self._slots, self._word_positions
        kernels.text.words.find(*table, text.values, text.offsets, found)
        return found

    def find_numbers(self, values: Array) -> Ints:
        if values.dtype not in self._numbers:
            self._numbers[values.dtype] = self._sorted_numbers(values.dtype)
        numbers, positions = self._numbers[values.dtype]
        found = np.full(len(values), NOT_FOUND)
        if len(numbers):
            nearest = np.minimum(np.searchsorted(numbers, values), len(numbers) - 1)
            found = np.where(numbers[nearest] == values, positions[nearest], NOT_FOUND)
        found[values != values] = self._positions.get(None, NOT_FOUND)
        return found

    def find_objects(self, items: list[Any]) -> Ints:
        """Search for Python objects of any kind. Text is the same as its UTF-8 bytes."""
        if set(map(type, items)) <= {str, bytes}:
            return self.find_words(_encoded(items))
        found = ints([self._positions.get(_as_entry(item), NOT_FOUND) for item in items])
        words = [position for position, item in enumerate(items) if isinstance(item, str | bytes)]
        found[words] = self.find_words(_encoded(items[position] for position in words))
        return found

    def _sorted_numbers(self, dtype: DType) -> tuple[Array, Ints]:
        """Return the entries that `dtype` can hold, sorted, and their positions.

        Comparing in a common type would make large ints equal to their neighbours. A Python float
        stands for the nearest value of a narrower type, as in NumPy, unless an entry is that value.
        """
        held = []
        for position, entry in enumerate(self.entries):
            with suppress(ArithmeticError), np.errstate(over="raise"):
                if isinstance(entry, int | float):
                    value = dtype.type(entry).item()
                    if value == entry or (isinstance(entry, float) and dtype.kind == "f"):
                        held.append((value, value != entry, position))
        held.sort()
        return np.array([each[0] for each in held], dtype), ints([each[2] for each in held])


_UNUSABLE = object()


def _as_entry(item: Any) -> Any:
    """Return a plain string, number or None, or else `_UNUSABLE`."""
    item = item.item() if isinstance(item, np.generic) and item.dtype.kind in "biufSU" else item
    if item is None or type(item).__name__ == "NAType":  # pandas' missing value
        return None
    if isinstance(item, str | bytes | int | float):
        return item if item == item else None
    return _UNUSABLE


def _entries(vocab: Any) -> list[Any]:
    entries = list(map(_as_entry, vocab))
    if isinstance(vocab, str | set | frozenset) or any(entry is _UNUSABLE for entry in entries):
        raise TypeError("vocab must be a list of strings or numbers, or a dict from those to ids")
    if len(set(entries)) < len(entries):
        raise ValueError(f"vocab holds {Counter(entries).most_common(1)[0][0]!r} more than once")
    return entries


def _encoded(words: Iterable[str | bytes]) -> Blobs:
    return Blobs.of(
        [w if isinstance(w, bytes) else w.encode("utf-8", "surrogatepass") for w in words]
    )
