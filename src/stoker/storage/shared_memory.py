"""Memory that a process shares with the workers that it starts, whether they fork or spawn."""

import mmap
import os
import secrets
import sys
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.storage import memory_maps


class SharedMemory:
    """`array` has `size` bytes, which start as zeros and take memory only once they are touched.

    It has no name in any file system, so it goes with its last user, even one that is killed. It
    may be pickled only for a process that is starting. On macOS that process gets new zeros.
    """

    array: Array

    def __init__(self, size: int, handle: Any = None) -> None:
        if sys.platform == "win32":
            self._handle = handle or f"stoker-{secrets.token_hex(16)}"
            self.array = np.frombuffer(mmap.mmap(-1, size, self._handle), np.uint8)
        elif hasattr(os, "memfd_create"):  # unlike /dev/shm, it is not small in a container
            self._handle = handle.detach() if handle else os.memfd_create("stoker")
            weakref.finalize(self, os.close, self._handle).atexit = False
            os.ftruncate(self._handle, size)
            self.array = memory_maps.shared_with_forks(size, self._handle)
        else:
            self._handle = None
            self.array = memory_maps.shared_with_forks(size)

    def __reduce__(self) -> tuple[Any, ...]:
        is_descriptor = isinstance(self._handle, int)
        handle = reduction.DupFd(self._handle) if is_descriptor else self._handle
        return SharedMemory, (len(self.array), handle)
