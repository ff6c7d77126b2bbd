"""Finds the C functions that kernels call. Where one is missing, its caller takes a Python path."""

import ctypes
import functools
import os
import sys
from importlib import import_module

from stoker.arrays import Ints, ints


def exported(module: str | None, *names: str) -> Ints | None:
    """Return the addresses of C functions, or None if any is missing.

    They are looked up in an extension module and what it links, or with None in the process.
    """
    if sys.maxsize < 2**32 or os.name != "posix":
        return None
    try:
        library = ctypes.CDLL(module and import_module(module).__file__)
        return ints([ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names])
    except (ImportError, OSError, AttributeError):
        return None


@functools.cache
def libc() -> Ints | None:
    """Return the libc addresses and open flags that `kernels.io.files` takes, or None.

    The address of `posix_fadvise` is 0 off Linux.
    """
    reads = exported(None, "open", "close", "pread", "preadv", "lseek")
    if reads is None or not hasattr(os, "pread"):
        return None
    hints = sys.platform == "linux" and hasattr(os, "posix_fadvise")
    fadvise = exported(None, "posix_fadvise") if hints else None
    return ints([*reads, 0 if fadvise is None else fadvise[0], os.O_RDONLY | os.O_CLOEXEC])


@functools.cache
def statx() -> int | None:
    """Return the address of Linux's `statx`, or None."""
    found = exported(None, "statx") if sys.platform == "linux" and libc() is not None else None
    return None if found is None else int(found[0])
