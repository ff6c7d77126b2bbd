"""Creates memory maps: anonymous ones, and those of cache files."""

import ctypes
import errno
import functools
import mmap
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from stoker.arrays import Array, address
from stoker.runtime import libraries

_HUGE_PAGE = 1 << 21
_READ_WRITE, _MAP_FIXED, _MADV_COLLAPSE = 3, 0x10, 25  # Linux's
_MOST_FILE_MAPS = 55_000  # Linux allows 65,530, and without any more not even a thread can start

_file_maps: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


def huge_pages(size: int) -> Array:
    """Allocate `size` bytes, in huge pages if possible, so that random reads miss the TLB less."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8, size)
    memory = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


def shared_with_forks(size: int, descriptor: int = -1) -> Array:
    """Allocate zeros that forked processes can write to as well. Untouched pages take no memory.

    With the `descriptor` of a file in memory, that file is mapped instead.
    """
    if descriptor >= 0 and _linux() is None:
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    memory = np.frombuffer(mmap.mmap(-1, size + _HUGE_PAGE), np.uint8)
    memory = memory[-address(memory) % _HUGE_PAGE :][:size]
    # A huge page needs an address that is aligned like its offset in the map, so a new map replaces
    # the aligned part of this one. Python unmaps both together.
    if (libc := _linux()) is not None:
        flags = mmap.MAP_SHARED | _MAP_FIXED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
        if libc.mmap(address(memory), size, _READ_WRITE, flags, descriptor, 0) != address(memory):
            raise OSError("cannot map shared memory")
    return memory


def prefault(start: int, stop: int) -> None:
    """Back shared memory that is about to be filled with the huge pages that begin in this range.

    Faulting in small shared pages costs several times as much as filling them, and again in every
    forked process. Linux gives huge ones only on request, from 6.1 on, and a refusal is harmless.
    """
    if (libc := _linux()) is not None:
        for page in range(start + -start % _HUGE_PAGE, stop, _HUGE_PAGE):
            ctypes.string_at(page, 1)  # it refuses a range without any page
            libc.madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)


@functools.cache
def _linux() -> ctypes.CDLL | None:
    """Return the C library, whose calls release the GIL as those of `mmap.mmap` do not."""
    if sys.platform != "linux" or libraries.exported(None, "mmap", "madvise") is None:
        return None
    libc, pointer, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes, libc.mmap.restype = [pointer, size, *[ctypes.c_int] * 3, size], pointer
    libc.madvise.argtypes = [pointer, size, ctypes.c_int]
    return libc


def map_file(path: Path) -> Array:
    """Map a file read-only. Arrow's maps keep no descriptor open, as Python's would."""
    import pyarrow as pa

    if len(_file_maps) >= _MOST_FILE_MAPS:
        raise OSError(errno.ENOMEM, "this process has too many files mapped")
    with pa.memory_map(str(path)) as file:
        data = np.frombuffer(file.read_buffer(), np.uint8) if file.size() else np.empty(0, np.uint8)
    return _file_maps.setdefault(id(data), data)


def most_with_descriptors() -> int:
    """Return the limit on Python's own maps. Each holds a descriptor, which the user needs too."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(limit // 8, 512) if limit > 0 else 512
