"""Keys: 64-bit numbers that stand for a row's randomness, and the draws that come from them.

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


def key_of(*parts: int | str) -> np.uint64:
    """One key for a seed, an epoch and the like."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def _spread(values: Any, count: int, dtype: type) -> Any:
    """An array for a kernel: the values, or one value `count` times."""
    if np.ndim(values) == 0:
        return np.full(count, values, dtype)
    return np.ascontiguousarray(values, dtype)


def derive(keys: Keys | np.uint64, values: Ints | int) -> Keys:
    """A new key from each key and value. At least one of the two is an array."""
    count = np.size(keys if np.ndim(keys) else values)
    out = np.empty(count, np.uint64)
    kernels.shuffle.derive(_spread(keys, count, np.uint64), _spread(values, count, np.int64), out)
    return out


def uniform(keys: Keys | np.uint64, draw: Ints | int) -> NDArray[np.float64]:
    """Draw number `draw` of each key, in [0, 1)."""
    return (derive(keys, draw) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def below(keys: Keys, draw: int, limits: Any) -> Ints:
    """Draw number `draw` of each key, in `range(limit)`."""
    return (uniform(keys, draw) * limits).astype(np.int64)  # type: ignore[no-any-return]


def generators(keys: Keys) -> Iterator[np.random.Generator]:
    """One for each key. `default_rng` would spend more on hashing it again than most rows take."""
    words = derive(np.repeat(keys, 4), np.tile(np.arange(4), len(keys))).reshape(-1, 4)
    return (np.random.Generator(np.random.PCG64(_Mixed(own))) for own in words)  # type: ignore[arg-type]


class _Mixed(ISpawnableSeedSequence):
    """A seed sequence whose words are well mixed already, and are given as they are."""

    def __init__(self, words: Keys) -> None:
        self._words = words

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return self._words.view(dtype)[:n_words]

    def spawn(self, n_children: int) -> Any:
        self._words = derive(self._words, 0)
        return np.random.SeedSequence(self._words).spawn(n_children)


def permute(keys: Keys | np.uint64, lengths: Ints | int, places: Ints) -> Ints:
    """What stands at each place in the shuffle of `range(length)` that its key picks."""
    count = len(places)
    out = np.empty(count, np.int64)
    kernels.shuffle.permute(
        _spread(keys, count, np.uint64),
        _spread(lengths, count, np.int64),
        _spread(places, count, np.int64),
        out,
    )
    return out
