"""Finds the source of each position of a mixture. `query/proportions.py` explains the tree."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import kernel


@kernel
def locate(share: Array, right_is_lighter: Array, positions: Ints, out: Ints) -> None:
    """Write each position's leaf to `out[0]`, and its number among that leaf's to `out[1]`."""
    for i in range(len(positions)):
        node, before = 1, positions[i]
        while node < len(share):
            dealt = np.int64(before * share[node] + 0.5)
            is_lighter = np.int64((before + 1) * share[node] + 0.5) > dealt
            before = dealt if is_lighter else before - dealt
            node = 2 * node + (is_lighter == right_is_lighter[node])
        out[0, i], out[1, i] = node - len(share), before
