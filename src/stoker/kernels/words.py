"""A hash table from byte strings to numbers. String `i` is `text[offsets[i]:offsets[i + 1]]`."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import inline, kernel


@inline
def _hash(text: Array, start: int, stop: int) -> int:
    value = np.uint64(0xCBF29CE484222325)  # FNV-1a
    for i in range(start, stop):
        value = (value ^ np.uint64(text[np.uint64(i)])) * np.uint64(0x100000001B3)
    return np.int64((value ^ value >> np.uint64(32)) >> np.uint64(1))  # type: ignore[return-value]


@inline
def _same(first: Array, at: int, second: Array, start: int, size: int) -> bool:
    i = 0
    while i < size and first[np.uint64(at + i)] == second[np.uint64(start + i)]:
        i += 1
    return i == size


@kernel
def fill(text: Array, offsets: Ints, slots: Array) -> None:
    """`slots` are all -1, and their number is a power of two above that of the strings."""
    for word in range(len(offsets) - 1):
        slot = _hash(text, offsets[word], offsets[word + 1]) & len(slots) - 1
        while slots[slot] >= 0:
            slot = (slot + 1) & len(slots) - 1
        slots[slot] = word


@kernel
def find(known: Array, starts: Ints, slots: Array, text: Array, offsets: Ints, out: Ints) -> None:
    """The number of each string among the known ones, or -1."""
    for i in range(len(out)):
        start, size = offsets[i], offsets[i + 1] - offsets[i]
        slot = _hash(text, start, start + size) & len(slots) - 1
        out[i] = -1
        while slots[slot] >= 0:
            word = slots[slot]
            if starts[word + 1] - starts[word] == size and _same(
                known, starts[word], text, start, size
            ):
                out[i] = word
                break
            slot = (slot + 1) & len(slots) - 1
