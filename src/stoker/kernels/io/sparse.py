"""Expands the rows of a sparse matrix."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import kernel


@kernel
def fill_rows(
    source: tuple[Array, Array, Ints, Ints],
    target: tuple[Array, Ints, int],
    lefts: Ints,
    width: int,
    all_columns: int,
) -> int:
    """Write `width` columns of each row, from column `lefts[i]` on. Return a bad row, or -1.

    `source` has values, their columns, and where each row starts and stops among them. `target` has
    a flat array, where each row starts in it, and the step from one column to the next. A row is
    bad if it has a column outside `range(all_columns)`. Repeated columns add up, as in SciPy.
    """
    values, columns, starts, stops = source
    out, targets, step = target
    for i in range(len(starts)):
        if step == 1:
            out[targets[i] : targets[i] + width] = 0
        else:
            out[targets[i] : targets[i] + (width - 1) * step + 1 : max(step, 1)] = 0
        for j in range(starts[i], stops[i]):
            column = np.int64(columns[np.uint64(j)])
            if column < 0 or column >= all_columns:
                return i
            if lefts[i] <= column < lefts[i] + width:
                out[np.uint64(targets[i] + (column - lefts[i]) * step)] += values[np.uint64(j)]
    return -1
