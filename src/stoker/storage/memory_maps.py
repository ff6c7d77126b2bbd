"""Creates memory maps: anonymous ones, and those of cache files."""

import mmap
from contextlib import suppress
from pathlib import Path

import numpy as np

from stoker.arrays import Array


def huge_pages(size: int) -> Array:
    """Allocate `size` bytes, in huge pages if possible, so that random reads miss the TLB less."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8, size)
    block = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(block, np.uint8, size)


def shared_with_forks(size: int) -> Array:
    """Allocate zeros that forked processes can write to as well. Untouched pages take no memory."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)


def map_file(path: Path) -> Array:
    """Map a file read-only. Arrow's maps keep no descriptor open, as Python's would."""
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8) if file.size() else np.empty(0, np.uint8)
