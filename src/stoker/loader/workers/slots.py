"""Reusable shared memory, in which forked workers hand over large tensors.

torch makes a new shared file for each tensor, and faulting its pages in and freeing them again
takes several times longer than filling them. A slot keeps its pages until the workers have ended
and no batch uses it.
"""

import itertools
import os
import weakref
from typing import Any

import torch

from stoker.arrays import Array, address
from stoker.storage import memory_maps

_LEAST_BYTES = 1 << 20
_SLOT_BYTES = 1 << 28  # of address space; only the pages that a tensor fills take memory
_PAGE = 4096

_numbers = itertools.count()
_by_number: "weakref.WeakValueDictionary[int, SharedSlots]" = weakref.WeakValueDictionary()


class SharedSlots:
    """`count` slots for each of `workers` workers, which must be forked after this is made.

    A slot starts with a byte that its worker sets, and that the receiver clears once nothing refers
    to the tensor. Each side writes it only when the other will not, so there is no lock.
    """

    def __init__(self, workers: int, count: int) -> None:
        self._count, self._number = count, next(_numbers)
        self._prefaulted: dict[int, int] = {}  # bytes, by slot
        _by_number[self._number] = self
        try:
            self._slots = [
                memory_maps.shared_with_forks(_SLOT_BYTES) for _ in range(workers * count)
            ]
        except OSError:  # the address space is limited
            self._slots = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker shares no memory, and gets no slots."""
        return SharedSlots, (0, 0)

    @property
    def sizes(self) -> range:
        """The numbers of bytes that a slot takes."""
        return range(_LEAST_BYTES, _SLOT_BYTES - _PAGE + 1) if self._slots else range(0)

    def put(self, worker: int, data: Array) -> tuple[Any, ...] | None:
        """Copy bytes to a free slot of this worker, if any suits them.

        Returns a function and its arguments, which give them as a tensor in the main process.
        """
        if len(data) in self.sizes:
            for index in range(worker * self._count, (worker + 1) * self._count):
                if not (slot := self._slots[index])[0]:
                    slot[0] = 1
                    self._prefault(index, _PAGE + len(data))
                    slot[_PAGE:][: len(data)] = data
                    return _receive, (self._number, index, len(data))
        return None

    def _prefault(self, index: int, size: int) -> None:
        if size > (done := self._prefaulted.get(index, 0)):
            start, self._prefaulted[index] = address(self._slots[index]), size
            memory_maps.prefault(start + done, start + size)


def _receive(number: int, index: int, size: int) -> torch.Tensor:
    slot = _by_number[number]._slots[index]
    data = slot[_PAGE:][:size]  # the tensor's storage keeps this very object alive
    weakref.finalize(data, _release, slot, os.getpid()).atexit = False
    return torch.from_numpy(data)


def _release(slot: Array, pid: int) -> None:
    if os.getpid() == pid:  # a later fork drops its copy of a batch that its parent may still hold
        slot[0] = 0
