"""Memory for batches, used again once nothing refers to it: fresh pages cost more than the copy."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from stoker.arrays import Array, DType, address
from stoker.runtime import settings

_SMALL = 1 << 16  # malloc recycles these well by itself
_MOST_IDLE = 1 << 29

# Newest last. Finalizers run on any thread at any time, so there is no lock, only atomic steps.
_idle: deque["_Allocation"] = deque()
_leased: dict[int, int] = {}  # the size of each block in use, by its address or owner


class _ThisThread(threading.local):
    allocate: Callable[[int], Array] | None = None


_this_thread = _ThisThread()


class _Allocation:
    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.empty(size + 64, np.uint8)
        self.start = -(-address(self.memory) // 64) * 64


class _Lease:
    """The `.base` of a batch and of all its views, which NumPy would skip if it were an array."""

    def __init__(self, block: _Allocation, size: int, most_idle: int) -> None:
        self._block, self._most_idle, self._pools = block, most_idle, (_idle, _leased)
        _leased[block.start] = block.size
        self.__array_interface__ = {
            "data": (block.start, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        idle, leased = self._pools  # the module's names may be gone at exit
        del leased[self._block.start]
        if self._block.size <= self._most_idle:
            idle.append(self._block)
            try:
                while len(idle) > 64 or sum(b.size for b in idle.copy()) > self._most_idle:
                    idle.popleft()
            except (IndexError, RuntimeError):
                pass


def empty(shape: tuple[int, ...], dtype: DType) -> Array:
    """Like `np.empty`."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL or dtype.hasobject:
        return np.empty(shape, dtype)
    if _this_thread.allocate is not None:
        return _this_thread.allocate(size).view(dtype).reshape(shape)
    grain = 1 << (size.bit_length() - 4)  # sizes within an eighth of each other share blocks
    block = _take(-(-size // grain) * grain)
    lease = _Lease(block, size, min(_MOST_IDLE, settings.memory() // 8))
    return np.asarray(lease).view(dtype).reshape(shape)


@contextmanager
def taken_from(allocate: Callable[[int], Array]) -> Iterator[None]:
    """In the block, this thread's large buffers are bytes from `allocate`."""
    before, _this_thread.allocate = _this_thread.allocate, allocate
    try:
        yield
    finally:
        _this_thread.allocate = before


def count_as_in_use(owner: object, size: int) -> None:
    """For a buffer from elsewhere, for as long as its owner lives."""
    _leased[id(owner)] = size
    weakref.finalize(owner, _leased.pop, id(owner), None).atexit = False


def in_use() -> int:
    """The bytes of all large buffers that something still refers to."""
    return sum(_leased.copy().values())


def copy(array: Array) -> Array:
    """A C-contiguous copy."""
    result = empty(array.shape, array.dtype)
    np.copyto(result, array)
    return result


def _take(size: int) -> _Allocation:
    for block in reversed(_idle.copy()):
        if block.size == size:
            with suppress(ValueError):  # another thread was quicker
                _idle.remove(block)
                return block
    return _Allocation(size)
