"""Reads many small files that are laid out alike. A `File` for each would cost as much again."""

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, slices
from stoker.runtime import libraries
from stoker.storage import ranges
from stoker.storage.paths import Paths

_CPU_CACHE = 1 << 20  # bytes that stay in it


def are_read_whole() -> bool:
    """Windows has none of the C functions with which the kernel reads just the pieces."""
    return libraries.libc() is None


def hint(paths: Paths, files: Ints, most_bytes: int) -> None:
    """Has the disk fetch the files all at once."""
    ranges.hint(paths, files, np.zeros_like(files), np.full(len(files), most_bytes))


def read_pieces(
    paths: Paths, files: Ints, most_bytes: int, members: tuple[int, Array, Ints], pieces: Ints
) -> Array:
    """Returns which files had those members, and so were read. See `kernels.members.read`."""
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
    """The file's size, or 0 if it is unreadable or fills the row, and so may be larger."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readinto(row.data) % len(row)
    except OSError:  # the caller reads it again by itself, and can then name the fault
        return 0
