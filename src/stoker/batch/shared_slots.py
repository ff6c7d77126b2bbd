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
from stoker.batch import transport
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

    def for_sending(self, worker: int, tensor: torch.Tensor) -> Any:
        """Like `transport.for_sending`, but through one of this worker's slots if one is free."""
        fits = transport.is_plain(tensor) and _LEAST_BYTES <= tensor.nbytes <= _SLOT_BYTES - _PAGE
        if fits and self._slots and not tensor.untyped_storage().is_shared():
            for index in range(worker * self._count, (worker + 1) * self._count):
                if not (slot := self._slots[index])[0]:
                    slot[0] = 1
                    self._prefault(index, _PAGE + tensor.nbytes)
                    _tensor_in(slot[_PAGE:][: tensor.nbytes], tensor.dtype, tensor.shape).copy_(
                        tensor
                    )
                    return _InSlot(self._number, index, tensor)
        return transport.for_sending(tensor)

    def _prefault(self, index: int, size: int) -> None:
        if size > (done := self._prefaulted.get(index, 0)):
            start, self._prefaulted[index] = address(self._slots[index]), size
            memory_maps.prefault(start + done, start + size)


class _InSlot:
    """Unpickles as the tensor that a slot holds."""

    def __init__(self, number: int, index: int, tensor: torch.Tensor) -> None:
        self._arguments = number, index, tensor.nbytes, tensor.dtype, tuple(tensor.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments


def _receive(
    number: int, index: int, size: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> torch.Tensor:
    slot = _by_number[number]._slots[index]
    data = slot[_PAGE:][:size]  # the tensor's storage keeps this very object alive
    weakref.finalize(data, _release, slot, os.getpid()).atexit = False
    return _tensor_in(data, dtype, shape)


def _release(slot: Array, pid: int) -> None:
    if os.getpid() == pid:  # a later fork drops its copy of a batch that its parent may still hold
        slot[0] = 0


def _tensor_in(data: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
