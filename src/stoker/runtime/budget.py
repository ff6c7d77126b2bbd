"""The one memory budget that caches and read-ahead share, counted in bytes that are really held."""

import os
import threading
import weakref
from collections import deque
from typing import Protocol

from stoker.runtime import settings

_CACHE_SHARE = 0.875  # the rest is always there for read-ahead


class SharedUse(Protocol):
    """Memory that forked workers fill too, so that only the memory itself knows its size."""

    @property
    def used(self) -> int: ...


_shared: "weakref.WeakSet[SharedUse]" = weakref.WeakSet()
_lock = threading.Lock()
_held = 0
# Bytes that have been given back. A finalizer can run while its own thread holds the lock, so it
# must not take it. It appends here, which is atomic.
_released: deque[int] = deque()


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()  # a fork may have copied it while another thread held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


class Reservation:
    """Bytes of the budget that a cache holds. They go back when this object dies."""

    def __init__(self) -> None:
        self.size, self._release = 0, _released.append  # the module may be gone at exit

    def __del__(self) -> None:
        self._release(self.size)

    def grow(self, size: int) -> bool:
        """Takes `size` more bytes if they fit. This is the one rule by which anything is kept."""
        global _held
        with _lock:
            fitting = size <= 0 or _settle() + size <= settings.memory() * _CACHE_SHARE
            if fitting:
                _held += size
                self.size += size
        return fitting


def free() -> int:
    """Return the bytes of the budget that nothing holds."""
    with _lock:
        return max(settings.memory() - _settle(), 0)


def fits(size: int) -> bool:
    """Return whether `Reservation.grow(size)` would succeed now, without reserving anything."""
    return size <= room()


def room() -> int:
    """Return the bytes that caches may still take."""
    return max(int(free() - settings.memory() * (1 - _CACHE_SHARE)), 0)


def watch(memory: SharedUse) -> None:
    """Counts what is in use of some shared memory, for as long as it lives."""
    with _lock:
        _shared.add(memory)


def hold(owner: object, size: int) -> None:
    """Counts read-ahead, whether it fits or not, for as long as `owner` lives."""
    global _held
    with _lock:
        _held += size
    weakref.finalize(owner, _released.append, size).atexit = False


def _settle() -> int:
    """Subtract the released bytes, and return those still held. The caller has the lock."""
    global _held
    while _released:
        _held -= _released.popleft()
    return _held + sum(memory.used for memory in _shared)
