"""Large memory for decoded data: within the budget, or else in a file in the cache folder."""

import mmap
import os
import tempfile
from contextlib import suppress

import numpy as np

from stoker.arrays import Array
from stoker.errors import DataError
from stoker.runtime import budget, settings
from stoker.runtime.notices import log

_SMALL = 1 << 20


def in_memory(size: int) -> Array | None:
    """`size` bytes, counted against the budget for as long as they live, if they fit."""
    if not budget.fits(size):
        return None
    if hasattr(mmap, "MAP_PRIVATE"):
        block = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    else:
        block = mmap.mmap(-1, max(size, 1))
    return np.frombuffer(block, np.uint8, size) if budget.admit(block, size) else None


def on_disk(size: int, what: str) -> Array:
    """`size` bytes in a file that has no name, and so goes when the memory does."""
    folder = settings.cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # a full disk must fail here, not in a page fault
                os.posix_fallocate(file.fileno(), 0, max(size, 1))
            file.truncate(max(size, 1))
            block = mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise cannot_write(what, error) from error
    announce(what, size)
    return np.frombuffer(block, np.uint8, size)


def anywhere(size: int, what: str) -> Array:
    memory = np.empty(size, np.uint8) if size < _SMALL else in_memory(size)
    return on_disk(size, what) if memory is None else memory


def announce(what: str, size: int) -> None:
    log.warning(
        "%s takes %s, more than the memory budget has room for, so it is kept in %s.",
        what,
        settings.size_text(size),
        settings.cache_dir(),
    )


def cannot_write(what: str, error: OSError) -> DataError:
    return DataError(
        f"cannot write {what} to the cache folder ({error.strerror or error}). Make room there, or "
        "choose another folder with stoker.configure(cache_dir=...) or STOKER_CACHE_DIR.",
        str(settings.cache_dir()),
    )
