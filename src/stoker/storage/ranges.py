"""Reads batches of byte ranges from files into memory that is given by address."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, groups
from stoker.errors import DataError
from stoker.runtime import libraries
from stoker.storage.paths import Paths


def memory_at(address: int, size: int) -> Array:
    """View the bytes at an address as an array. The caller must keep their owner alive."""
    memory = (ctypes.c_char * int(size)).from_address(int(address))
    return np.frombuffer(memoryview(memory), np.uint8)


@contextmanager
def opened(path: str) -> Iterator[BufferedReader]:
    """Open a file for reading. An `OSError` inside `with` becomes a `DataError`."""
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: str, error: OSError) -> DataError:
    """Make the error for a file that cannot be opened or read."""
    reason = error.strerror or error
    return DataError(f"cannot read the file ({reason}). Check the path and its permissions.", path)


def hint(paths: Paths, files: Ints, offsets: Ints, sizes: Ints) -> None:
    """Have the disk fetch ranges all at once, and not a page at a time."""
    libc = libraries.libc()
    if libc is not None and libc[kernels.io.files.FADVISE]:
        kernels.io.files.hint(libc, paths.text, paths.starts, files, offsets, sizes)


def read(paths: Paths, files: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
    """Fill each target from its range. Quickest if the ranges of a file stand together."""
    libc, done = libraries.libc(), 0
    if libc is not None:
        done = kernels.io.files.read(libc, paths.text, paths.starts, files, offsets, sizes, targets)
    # Python takes over at the kernel's first failure, and either gets past it or can name it.
    for number, picks in groups(files[done:]):
        with opened(paths[number]) as file:
            for i in picks + done:
                file.seek(offsets[i])
                if file.readinto(memory_at(targets[i], sizes[i]).data) != sizes[i]:
                    raise truncated(paths[number], int(offsets[i] + sizes[i]), file.seek(0, 2))


def truncated(path: str, expected: int, found: int, field: str | None = None) -> DataError:
    """Make the error for a file that has `found` bytes where `expected` are needed."""
    return DataError(
        f"the file is truncated: expected at least {expected:,} bytes, found {found:,}. "
        "Copy or write it again.",
        path,
        field,
    )
