"""A hash table of decoded images, in memory that threads and forked processes share.

`words` is that memory as int64s: the bytes in use, the number of entries, the slots, and then the
images. A slot is 0, or the index of an entry's header. The header holds the key, and then a view
whose address counts from the start of `words`.

Nothing is locked or removed. An entry is written whole before one atomic exchange puts it in a
slot, so a worker that is killed leaves only unused space behind.
"""

from typing import Any

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import exchange_if, fence, inline, kernel, load_word, start_of
from stoker.kernels.shuffle import mix

USED, ENTRIES, SLOTS = range(3)
HEADER_WORDS = 16


@kernel
def digest(data: Array, offsets: Ints, extra: Ints, keys: Ints) -> None:
    """Hash each blob, and its row of `extra`, to a key of two words."""
    for i in range(len(keys)):
        start, stop = offsets[i], offsets[i + 1]
        first, second, rest = mix(1, stop - start), mix(2, stop - start), 0
        for at in range(start, stop - 7, 8):
            word = np.uint64(load_word(start_of(data) + at))
            first, second = mix(first ^ word, 0), mix(second, word)
        for at in range(stop - (stop - start) % 8, stop):
            rest = rest << 8 | int(data[at])
        for column in range(-1, extra.shape[1]):
            word = np.uint64(rest if column < 0 else extra[i, column])
            first, second = mix(first ^ word, 0), mix(second, word)
        keys[i, 0], keys[i, 1] = first, second


@inline
def _add(words: Ints, counter: int, amount: int, limit: int) -> Any:
    """Add to a counter unless that takes it over `limit`. Return its old value, or else -1."""
    seen = words[counter]
    while seen + amount <= limit:
        found = exchange_if(start_of(words) + 8 * counter, seen, seen + amount)
        if found == seen:
            return seen
        seen = found
    return -1


@kernel
def claim(words: Ints, slots: int, sizes: Ints, limit: int, out: Ints) -> None:
    """Write to `out` the address of room for each image, or 0 if it would exceed `limit` bytes."""
    for i in range(len(sizes)):
        size = 8 * HEADER_WORDS + (sizes[i] + 63) // 64 * 64
        start = _add(words, USED, size, limit) if words[ENTRIES] < slots // 2 else -1
        # With half of the slots free, every search ends soon.
        fits = start >= 0 and _add(words, ENTRIES, 1, slots // 2) >= 0
        out[i] = start_of(words) + start + 8 * HEADER_WORDS if fits else 0


@kernel
def publish(words: Ints, slots: int, keys: Ints, views: Ints) -> None:
    """Make images findable that have been written to the room from `claim`."""
    for i in range(len(keys)):
        offset = views[i, 0] - start_of(words)
        entry, slot = offset // 8 - HEADER_WORDS, keys[i, 0] % slots
        words[entry], words[entry + 1], words[entry + 2] = keys[i, 0], keys[i, 1], offset
        for column in range(1, views.shape[1]):
            words[entry + 2 + column] = views[i, column]
        while exchange_if(start_of(words) + 8 * (SLOTS + slot), 0, entry):
            slot = (slot + 1) % slots


@kernel
def find(words: Ints, slots: int, keys: Ints, views: Ints) -> None:
    """Fill in the view of each key that has an entry, and leave the others."""
    for i in range(len(keys)):
        slot = keys[i, 0] % slots
        while words[SLOTS + slot]:
            entry = words[SLOTS + slot]
            fence()  # or some CPUs could read the entry as it was before it was published
            if words[entry] == keys[i, 0] and words[entry + 1] == keys[i, 1]:
                views[i, 0] = start_of(words) + words[entry + 2]
                for column in range(1, views.shape[1]):
                    views[i, column] = words[entry + 2 + column]
                break
            slot = (slot + 1) % slots
