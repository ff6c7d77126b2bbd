"""Finds members of an archive by their names, and decompresses and checks many in one call."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import call, inline, kernel

CRC32, DECOMPRESS, ALLOCATE, FREE = range(4)  # libdeflate's functions


@inline
def _compare(first: Array, second: Array) -> int:
    for at in range(min(len(first), len(second))):
        if first[at] != second[at]:
            return -1 if first[at] < second[at] else 1
    return len(first) - len(second)


@kernel
def find(
    names: Array, name_starts: Ints, prefix: Array, paths: Array, starts: Ints, out: Ints
) -> None:
    """Write the number among the sorted names of what follows `prefix` in each path, or -1."""
    for i in range(len(out)):
        out[i], path = -1, paths[starts[i] : starts[i + 1]]
        low, high = 0, len(name_starts) - 1 if _compare(path[: len(prefix)], prefix) == 0 else 0
        while low < high and out[i] < 0:
            middle = (low + high) // 2
            name = names[name_starts[middle] : name_starts[middle + 1]]
            order = _compare(name, path[len(prefix) :])
            out[i] = middle if order == 0 else -1
            low, high = (middle + 1, high) if order < 0 else (low, middle)


@kernel
def inflate(functions: Ints, sources: Ints, stored: Ints, targets: Ints, sizes: Ints) -> None:
    """Decompress raw deflate to `sizes` bytes each. One that fails gets the size 0."""
    state = call(functions[ALLOCATE], ())
    for i in range(len(sources)):
        arguments = (state, sources[i], stored[i], targets[i], sizes[i], 0)
        if not state or np.int32(call(functions[DECOMPRESS], arguments)):
            sizes[i] = 0
    call(functions[FREE], (state,))


@kernel
def checksum(functions: Ints, sources: Ints, sizes: Ints, out: Ints) -> None:
    for i in range(len(out)):
        out[i] = np.uint32(call(functions[CRC32], (0, sources[i], sizes[i])))
