"""A hash table from byte strings to numbers. String `i` is `text[offsets[i]:offsets[i + 1]]`.

A slot holds a string's number, its size and its first 16 bytes, so most are found without a loop.
"""

from typing import Any

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import inline, kernel, load_word, prefetch, start_of

_PREFETCH_AHEAD = 16  # strings between the prefetch of a slot and its use


@inline
def _load_up_to_8(text: Array, at: int, size: int) -> Any:
    """Load the first `size` bytes at `at`, and at most 8, as a little-endian integer."""
    size = min(max(size, 0), 8)
    if at + 8 <= len(text):
        # Two shifts, because a single one by 64 bits is undefined in LLVM.
        return load_word(start_of(text) + at) & ~(-1 << 4 * size << 4 * size)
    value = np.int64(0)
    for i in range(size):
        value |= np.int64(text[at + i]) << 8 * i
    return value


@inline
def _hash(text: Array, at: int, size: int, count: int) -> tuple[Any, Any, Any]:
    """Return a string's first slot among `count`, and its first 16 bytes as two integers."""
    first, second = _load_up_to_8(text, at, size), _load_up_to_8(text, at + 8, size - 8)
    value = first * 0x2545F4914F6CDD1D + second * 0x61C8864680B583EB + size
    for i in range(16, size, 8):
        value = (value ^ value >> 29) * 0x2545F4914F6CDD1D + _load_up_to_8(text, at + i, size - i)
    return ((value ^ value >> 32) * 0x61C8864680B583EB >> 32) & count - 1, first, second


@kernel
def fill(text: Array, offsets: Ints, slots: Ints) -> None:
    """Insert all strings into the hash table `slots`, with linear probing.

    `slots` is [n, 4] and all -1. `n` is a power of two above the number of strings, so that every
    search reaches an empty slot.
    """
    for number in range(len(offsets) - 1):
        size = offsets[number + 1] - offsets[number]
        slot, first, second = _hash(text, offsets[number], size, len(slots))
        while slots[slot, 0] >= 0:
            slot = (slot + 1) & len(slots) - 1
        slots[slot, 0], slots[slot, 1], slots[slot, 2], slots[slot, 3] = number, size, first, second


@kernel
def find(
    known: Array, starts: Ints, slots: Ints, results: Ints, text: Array, offsets: Ints, out: Ints
) -> None:
    """Look up each string of `text`, and write the result at its number, or the last, to `out`.

    `known`, `starts` and `slots` are the text, the offsets and the table that `fill` was given.
    """
    for i in range(len(out)):
        later = min(i + _PREFETCH_AHEAD, len(out) - 1)
        at, size = offsets[later], offsets[later + 1] - offsets[later]
        prefetch(start_of(slots) + slots.strides[0] * _hash(text, at, size, len(slots))[0])
        at, size = offsets[i], offsets[i + 1] - offsets[i]
        slot, first, second = _hash(text, at, size, len(slots))
        while slots[slot, 0] >= 0:
            differs = slots[slot, 1] ^ size | slots[slot, 2] ^ first | slots[slot, 3] ^ second
            for j in range(16, 0 if differs else size):
                differs |= np.int64(known[starts[slots[slot, 0]] + j] ^ text[at + j])
            if not differs:
                break
            slot = (slot + 1) & len(slots) - 1
        out[i] = results[slots[slot, 0]]
