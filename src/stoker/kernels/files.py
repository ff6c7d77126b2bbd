"""Reads byte ranges of many files, and hints at those to come, through the C library.

`libc` holds the addresses of the functions named below. File `i` has its path at
`paths[starts[i]:]`, ending in NUL. A file is opened once for each streak of ranges in it.
"""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import call, inline, kernel, start_of

OPEN, CLOSE, PREAD, PREADV, LSEEK, FADVISE, FLAGS = range(7)
_WILLNEED = 3  # Linux's value; hints are given nowhere else
_HINT = 128 * 1024  # Linux cuts a hint down to the device's read-ahead, which is at least this


@inline
def reopen(libc: Ints, descriptor: int, path: int) -> int:
    """Close a file if one is open, and open another unless `path` is 0."""
    if descriptor >= 0:
        call(libc[CLOSE], (descriptor,))
    return np.int64(np.int32(call(libc[OPEN], (path, libc[FLAGS])))) if path else -1  # type: ignore[return-value]


@kernel
def read(
    libc: Ints, paths: Array, starts: Ints, files: Ints, offsets: Ints, sizes: Ints, targets: Ints
) -> int:
    """Fill the targets. Returns how many ranges were read before the first failure."""
    descriptor, current, i = -1, -1, 0
    while i < len(files):
        if files[i] != current:
            current = files[i]
            descriptor = reopen(libc, descriptor, start_of(paths) + starts[current])
        stop, size = i + 1, sizes[i]
        while (
            stop < len(files)
            and files[stop] == current
            and offsets[stop] == offsets[i] + size
            and targets[stop] == targets[i] + size
            and size < 1 << 24
        ):
            size += sizes[stop]
            stop += 1
        if call(libc[PREAD], (descriptor, targets[i], size, offsets[i])) != size:
            break
        i = stop
    reopen(libc, descriptor, 0)
    return i


@kernel
def hint(libc: Ints, paths: Array, starts: Ints, files: Ints, offsets: Ints, sizes: Ints) -> None:
    """Ask the disk for all the ranges at once."""
    descriptor, current, i = -1, -1, 0
    while i < len(files):
        if files[i] != current:
            current = files[i]
            descriptor = reopen(libc, descriptor, start_of(paths) + starts[current])
        start, stop = offsets[i], offsets[i] + sizes[i]
        i += 1
        while i < len(files) and files[i] == current and start <= offsets[i] <= stop:
            stop = max(stop, offsets[i] + sizes[i])
            i += 1
        for piece in range(start, stop, _HINT):
            call(libc[FADVISE], (descriptor, piece, min(_HINT, stop - piece), _WILLNEED))
    reopen(libc, descriptor, 0)
