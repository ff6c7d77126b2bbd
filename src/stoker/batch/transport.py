"""Tells ordinary tensors from special ones, and allocates them in shared memory."""

import math
import os

import numpy as np
import torch

from stoker.batch import buffers

_MIN_SHARED_BYTES = 1 << 16  # below this, the pipe is quicker than passing a descriptor

_slot_sizes = range(0)


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether this is an ordinary CPU tensor: only bytes, a dtype and a shape."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return not (special or tensor.is_conj() or tensor.is_neg())


def for_sending(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
    """Allocate a tensor that this worker will send, or return None if any will do."""
    size = math.prod(shape) * dtype.itemsize
    if size not in _slot_sizes:
        return shared(shape, dtype)
    # A copy from recycled memory into a slot is quicker than faulting in new shared memory.
    return torch.from_numpy(buffers.empty((size,), np.dtype(np.uint8))).view(dtype).view(shape)


def note_slots(sizes: range) -> None:
    """Say that this worker sends tensors of these sizes through slots that are used again."""
    global _slot_sizes
    _slot_sizes = sizes


def shared(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
    """Allocate a tensor in shared memory. Return None if it is small or there is no room."""
    size = math.prod(shape) * dtype.itemsize
    # Older versions of torch do not notice a full /dev/shm until a write kills the process.
    if size < _MIN_SHARED_BYTES or not _has_room(size):
        return None
    try:
        storage = torch.UntypedStorage._new_shared(size)  # type: ignore[no-untyped-call]
    except RuntimeError:
        return None
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)


def _has_room(size: int) -> bool:
    try:
        status = os.statvfs("/dev/shm")
    except (AttributeError, OSError):
        return True
    return status.f_bavail * status.f_frsize > 2 * size
