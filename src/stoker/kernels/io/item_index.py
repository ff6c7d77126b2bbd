"""A hash table of decoded items, in memory that threads and processes share.

`words` is that memory as int64s: some counters, the buckets, and then the entries. An entry has a
header and then the item's bytes. The header holds the next entry of its bucket, the key, and the
item's description. Zeroed memory is an empty table.

Nothing is locked or removed. An entry is written whole before one atomic exchange puts it in a
bucket, so a worker that is killed leaves only unused space behind.
"""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import exchange_if, fence, kernel, load_word, start_of
from stoker.kernels.shuffle import mix

_NEXT, _KEY, _DESCRIPTION, _HEADER_WORDS = 0, 1, 3, 16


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


@kernel
def claim(used: Ints, entries: int, sizes: Ints, limit: int, out: Ints) -> None:
    """Write to `out` the address of room for each item, if `used[0]` stays within `limit`.

    `used[0]` counts the bytes that are taken after the address `entries`.
    """
    for i in range(len(sizes)):
        size = 8 * _HEADER_WORDS + (sizes[i] + 63) // 64 * 64
        seen = used[0]
        while seen + size <= limit:
            found = exchange_if(start_of(used), seen, seen + size)
            if found == seen:
                out[i] = entries + seen + 8 * _HEADER_WORDS
                break
            seen = found


@kernel
def publish(words: Ints, buckets: Ints, keys: Ints, records: Ints) -> None:
    """Make items findable. A record is an address from `claim`, and up to 13 words about it."""
    for i in range(len(keys)):
        entry = (records[i, 0] - start_of(words)) // 8 - _HEADER_WORDS
        words[entry + _KEY], words[entry + _KEY + 1] = keys[i, 0], keys[i, 1]
        for column in range(1, records.shape[1]):
            words[entry + _DESCRIPTION + column - 1] = records[i, column]
        bucket = keys[i, 0] % len(buckets)
        while True:
            first = buckets[bucket]
            words[entry + _NEXT] = first
            if exchange_if(start_of(buckets) + 8 * bucket, first, entry) == first:
                break


@kernel
def find(words: Ints, buckets: Ints, keys: Ints, records: Ints) -> int:
    """Fill in each record that has no address yet and whose key has an entry. Return how many."""
    found = 0
    for i in range(len(keys)):
        entry = 0 if records[i, 0] else buckets[keys[i, 0] % len(buckets)]
        while entry:
            fence()  # or some CPUs could read the entry as it was before it was published
            if words[entry + _KEY] == keys[i, 0] and words[entry + _KEY + 1] == keys[i, 1]:
                records[i, 0] = start_of(words) + 8 * (entry + _HEADER_WORDS)
                for column in range(1, records.shape[1]):
                    records[i, column] = words[entry + _DESCRIPTION + column - 1]
                found += 1
                break
            entry = words[entry + _NEXT]
    return found
