"""Stateless random numbers. A key is a 64-bit seed, and each draw is a pure function of one.

Saved loader states depend on these functions, so none may change.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import NDArray

from stoker import kernels
from stoker.arrays import Ints, Keys


def key_of(*words: int | str) -> np.uint64:
    """Hash a seed, an epoch and the like to one key, which is the same in every process."""
    digest = hashlib.blake2b(repr(words).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def _broadcast(values: Any, count: int, dtype: type) -> Any:
    """Return a contiguous array for a kernel, repeating a scalar `count` times."""
    if np.ndim(values) == 0:
        return np.full(count, values, dtype)
    return np.ascontiguousarray(values, dtype)


def derive(keys: Keys | np.uint64, values: Ints | int) -> Keys:
    """Hash each key and value to a new key. At least one of the two must be an array."""
    count = np.size(keys if np.ndim(keys) else values)
    out = np.empty(count, np.uint64)
    kernels.shuffle.derive(
        _broadcast(keys, count, np.uint64), _broadcast(values, count, np.int64), out
    )
    return out


def uniform(keys: Keys | np.uint64, draw: Ints | int) -> NDArray[np.float64]:
    """Return each key's random float number `draw`, in [0, 1)."""
    # A float64 holds 53 bits, so the lowest 11 are dropped.
    return (derive(keys, draw) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def below(keys: Keys, draw: int, limits: Any) -> Ints:
    """Return each key's random integer number `draw`, in `range(limit)`."""
    return (uniform(keys, draw) * limits).astype(np.int64)  # type: ignore[no-any-return]


def generators(keys: Keys) -> Iterator[np.random.Generator]:
    """Return an iterator of NumPy generators, one for each key.

    `default_rng` would hash each key again, which takes longer than most rows do.
    """
    # PCG64 is seeded with four words of 64 bits.
    words = derive(np.repeat(keys, 4), np.tile(np.arange(4), len(keys))).reshape(-1, 4)
    return (np.random.Generator(np.random.PCG64(_PremixedSeed(state))) for state in words)  # type: ignore[arg-type]


class _PremixedSeed(ISpawnableSeedSequence):
    """A seed sequence that hands out its words unchanged, since they are well mixed already."""

    def __init__(self, words: Keys) -> None:
        self._words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return self._words.view(dtype)[:n_words]

    def spawn(self, n_children: int) -> Any:
        self._words = derive(self._words, 0)
        return np.random.SeedSequence(self._words).spawn(n_children)


def permute(keys: Keys | np.uint64, lengths: Ints | int, positions: Ints) -> Ints:
    """Return what stands at `positions` in the permutation of `range(length)` for each key."""
    count = len(positions)
    out = np.empty(count, np.int64)
    kernels.shuffle.permute(
        _broadcast(keys, count, np.uint64),
        _broadcast(lengths, count, np.int64),
        _broadcast(positions, count, np.int64),
        out,
    )
    return out
