"""Interleaves sources in given proportions, as a pure function of the position.

Saved loader states depend on the results, so they must never change.
"""

from bisect import bisect_left
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import kernels
from stoker.arrays import Ints, ints

_MOST_ROWS = 1 << 50  # a float64 counts exactly well beyond this


class Proportions:
    """Says which source each position of a mixture takes its row from.

    The sources are the leaves of a binary tree. Each node deals its positions to its two children
    as a line is drawn on a grid: of the first n, the lighter child gets n times its share, rounded.
    So in any stretch a source is off its share by less than one row for each level of the tree.
    """

    def __init__(self, weights: Any, count: int) -> None:
        scaled = scaled_weights(weights, count, "source")
        self.weights = scaled / scaled.sum()
        self._depth = (count - 1).bit_length()
        level = np.append(self.weights, np.zeros((1 << self._depth) - count))
        # As in a heap, the children of node i are 2i and 2i + 1.
        self._share, self._right_is_lighter = np.zeros(len(level)), np.zeros(len(level), bool)
        while len(level) > 1:
            left, right = level[::2], level[1::2]
            level = left + right
            nodes = slice(len(level), 2 * len(level))
            self._share[nodes] = np.minimum(left, right) / np.where(level > 0, level, 1)
            self._right_is_lighter[nodes] = right <= left

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return each position's source, and how many rows that source has given before it."""
        out = np.empty((2, len(positions)), np.int64)
        kernels.mixing.locate(self._share, self._right_is_lighter, ints(positions), out)
        return out[0], out[1]

    def counts(self, length: int) -> Ints:
        """Return how many of the first `length` positions each source has."""
        counts = ints([length])
        for _ in range(self._depth):
            nodes = np.arange(len(counts), 2 * len(counts))
            dealt = (counts * self._share[nodes] + 0.5).astype(np.int64)
            right = np.where(self._right_is_lighter[nodes], dealt, counts - dealt)
            counts = np.stack([counts - right, right], 1).ravel()
        return counts[: len(self.weights)]

    def length_to_cover(self, sizes: Ints) -> int:
        """Return the shortest length at which each source with a weight has given all its rows."""
        needed = np.where(self.weights > 0, sizes, 0)

        def covers(length: int) -> bool:
            return bool((self.counts(length) >= needed).all())

        length = bisect_left(range(_MOST_ROWS), True, key=covers)
        if length == _MOST_ROWS:
            raise ValueError("a weight is so small that its rows would never all come: pass rows=")
        return length


def scaled_weights(weights: Any, count: int, each: str) -> NDArray[np.float64]:
    """Check that there is a weight for each row or source, and scale them so the largest is 1."""
    if hasattr(weights, "detach"):
        weights = weights.detach().cpu().double()
    array = np.asarray(weights, np.float64)
    if array.shape != (count,):
        raise ValueError(
            f"weights must have the shape ({count},), one for each {each}, not {array.shape}"
        )
    if len(bad := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ValueError(
            f"weights must be finite and not negative, but weight {bad[0]} is {array[bad[0]]}"
        )
    if not array.any():
        raise ValueError("weights must not all be zero")
    return array / array.max()  # type: ignore[no-any-return]
