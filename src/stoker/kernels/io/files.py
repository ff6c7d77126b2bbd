"""Reads byte ranges of many files, or asks the OS to prefetch them, through the C library.

`libc` holds the addresses of the functions named below, and last the flags for `open`. File `i` has
its path at `paths[starts[i]:]`, ending in NUL. A file is opened once for each run of consecutive
ranges in it.
"""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import call, inline, kernel, start_of

OPEN, CLOSE, PREAD, PREADV, LSEEK, FADVISE, FLAGS = range(7)
_WILLNEED = 3  # POSIX_FADV_WILLNEED on Linux; hints are given nowhere else
# Linux cuts a hint down to the device's read-ahead, which is at least this.
_MAX_HINT_BYTES = 128 * 1024
_AT_FDCWD, _SIZE_AND_TIMES = -100, 0x2C0  # arguments of `statx`


@inline
def reopen(libc: Ints, descriptor: int, path: int) -> int:
    """Close `descriptor` if it is open, and open `path` unless it is 0.

    Returns the new descriptor, or -1. Calls on -1 simply fail, so callers need not check it.
    """
    if descriptor >= 0:
        call(libc[CLOSE], (descriptor,))
    return np.int64(np.int32(call(libc[OPEN], (path, libc[FLAGS])))) if path else -1  # type: ignore[return-value]


@kernel
def read(
    libc: Ints, paths: Array, starts: Ints, files: Ints, offsets: Ints, sizes: Ints, targets: Ints
) -> int:
    """Read each range to its target address. Return how many were read before the first failure."""
    descriptor, current, i = -1, -1, 0
    while i < len(files):
        if files[i] != current:
            current = files[i]
            descriptor = reopen(libc, descriptor, start_of(paths) + starts[current])
        # Ranges that are adjacent both in the file and in memory share a read, until it has 16 MiB.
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
    """Ask the OS to start reading the ranges into the page cache. Failures are ignored."""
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
        for piece in range(start, stop, _MAX_HINT_BYTES):
            call(libc[FADVISE], (descriptor, piece, min(_MAX_HINT_BYTES, stop - piece), _WILLNEED))
    reopen(libc, descriptor, 0)


@kernel
def status(statx: int, paths: Array, starts: Ints, scratch: Ints, out: Ints) -> int:
    """Write each file's size, `mtime`, `ctime` and inode to `out`. Return how many had no failure.

    It calls Linux's `statx`, whose result of 32 words, unlike that of `stat`, has one layout on
    every CPU. A time is a word of seconds and half a word of nanoseconds.
    """
    for i in range(len(out)):
        arguments = (_AT_FDCWD, start_of(paths) + starts[i], 0, _SIZE_AND_TIMES, start_of(scratch))
        if np.int32(call(statx, arguments)) or scratch[0] & _SIZE_AND_TIMES != _SIZE_AND_TIMES:
            return i
        out[i, 0] = scratch[5]
        out[i, 1] = scratch[14] * 10**9 + (scratch[15] & 0xFFFFFFFF)
        out[i, 2] = scratch[12] * 10**9 + (scratch[13] & 0xFFFFFFFF)
        out[i, 3] = scratch[4]
    return len(out)
