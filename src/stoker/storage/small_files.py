"""Reads many small files, without the cost of a `File` for each."""

import os
from contextlib import suppress

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, slices
from stoker.runtime import libraries
from stoker.storage import ranges
from stoker.storage.paths import Paths

_CPU_CACHE = 1 << 20  # bytes that stay in it


def are_read_whole() -> bool:
    """Whether whole files are read instead of pieces, as on Windows, which lacks the C calls."""
    return libraries.libc() is None


def hint(paths: Paths, files: Ints, most_bytes: int) -> None:
    """Ask the OS to prefetch the first `most_bytes` of each file."""
    ranges.hint(paths, files, np.zeros_like(files), np.full(len(files), most_bytes))


def versions(paths: Paths) -> Ints:
    """Return each file's size, `mtime` and `ctime`. The size is -1 if the file cannot be found."""
    found, done = np.full((len(paths), 3), -1), 0
    if (statx := libraries.statx()) is not None:
        done = kernels.files.status(statx, paths.text, paths.starts, np.empty(32, np.int64), found)
    for number in range(done, len(paths)):
        with suppress(OSError):
            status = os.stat(paths[number])
            found[number] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return found


def read_pieces(
    paths: Paths, files: Ints, most_bytes: int, members: tuple[int, Array, Ints], pieces: Ints
) -> Array:
    """Read the same pieces from each file that has the expected `members`.

    Returns which files had them, and so were read. See `kernels.members.read` for the arguments.
    """
    if (libc := libraries.libc()) is not None:
        return kernels.members.read(libc, paths.text, paths.starts[files], *members, pieces)
    # Python reads a few files at a time, and the kernel takes them apart while the CPU has them.
    parts = slices(len(files), _CPU_CACHE // most_bytes)
    memory, alike = np.empty((parts[0].stop, most_bytes), np.uint8), []
    for part in parts:
        pairs = zip(files[part].tolist(), memory, strict=False)
        sizes = [_read_whole(paths[file], row) for file, row in pairs]
        loaded = np.stack([address(memory) + most_bytes * np.arange(len(sizes)), sizes], 1)
        alike.append(kernels.members.extract(loaded, *members, pieces))
        pieces[:, 3] += len(sizes) * pieces[:, 2]  # the addresses of the next rows
    return np.concatenate(alike)


def _read_whole(path: str, row: Array) -> int:
    """Read a file into `row`. Returns its size, or 0 if it is unreadable or may not have fit."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readinto(row.data) % len(row)
    except OSError:  # the caller reads it again by itself, and can then name the fault
        return 0
