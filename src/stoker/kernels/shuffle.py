"""Randomness as a pure function: a hash, and a permutation that is computed and not stored.

Saved loader states and splits depend on every constant here, so none may change.
"""

from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, Keys
from stoker.kernels.native import inline, kernel

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment
_ROUNDS = 8
_MIN_BITS = 8  # a Feistel network on fewer bits is visibly biased


@inline
def mix(key: Any, value: Any) -> Any:
    """Return output number `value` of the SplitMix64 generator that is seeded with `key`."""
    x = np.uint64(key) + (np.uint64(value) + np.uint64(1)) * _GOLDEN_GAMMA
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def derive(keys: Keys, values: Ints, out: Keys) -> None:
    """Hash each key and value to a new key in `out`."""
    for i in range(len(out)):
        out[i] = mix(keys[i], values[i])


@kernel
def uniform(positions: Ints, out: Array) -> None:
    """Hash each position to a number in [0, 1), as `keys.uniform` does for the key 0."""
    for i in range(len(out)):
        out[i] = np.int64(mix(0, positions[i]) >> np.uint64(11)) * 2.0**-53


@kernel
def permute(keys: Keys, lengths: Ints, indices: Ints, out: Ints) -> None:
    """Write to `out` the element at each index of a permutation of `range(length)`.

    Each key selects a permutation. A Feistel network permutes the next power of two, and is applied
    again until the result is in range (cycle walking). Its rounds add where the textbook's use xor,
    which could only make even permutations.
    """
    one, rounds = np.uint64(1), np.uint64(_ROUNDS)
    length, bits = -1, 0
    for i in range(len(indices)):
        if lengths[i] != length:
            length, bits = lengths[i], _MIN_BITS
            while (length - 1) >> bits > 0:
                bits += 1
        low_bits = np.uint64(bits // 2)
        low_mask, high_mask = (one << low_bits) - one, (one << np.uint64(bits - bits // 2)) - one
        value = np.uint64(indices[i])
        while True:
            high, low = value >> low_bits, value & low_mask
            for round_number in range(0, _ROUNDS, 2):
                high = (high + mix(keys[i], low * rounds + np.uint64(round_number))) & high_mask
                low = (low + mix(keys[i], high * rounds + np.uint64(round_number + 1))) & low_mask
            value = high << low_bits | low
            if value < np.uint64(length):
                break
        out[i] = value


@kernel
def distribute(rows: Ints, classes: Ints, cursors: Ints, out: Array) -> None:
    """For a counting sort: write each row at the cursor of its class, and advance that."""
    for i in range(len(rows)):
        out[cursors[classes[i]]] = rows[i]
        cursors[classes[i]] += 1
