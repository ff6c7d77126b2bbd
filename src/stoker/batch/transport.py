"""Sends tensors out of a worker process, in shared memory if they are large and there is room."""

import math
import os
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array

_MIN_SHARED_BYTES = 1 << 16  # below this, the pipe is quicker than passing a descriptor


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether this is an ordinary CPU tensor: only bytes, a dtype and a shape."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return not (special or tensor.is_conj() or tensor.is_neg())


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


def for_sending(tensor: torch.Tensor) -> Any:
    """Return an object that unpickles as this tensor, through shared memory or as bytes."""
    if not is_plain(tensor) or tensor.untyped_storage().is_shared():
        return tensor
    copy = shared(tuple(tensor.shape), tensor.dtype)
    return _PickledAsBytes(tensor) if copy is None else copy.copy_(tensor)


def descriptors_are_scarce() -> bool:
    """Return whether over half of the process's file descriptors are in use.

    Each shared tensor that the user keeps holds one.
    """
    if not hasattr(os, "sysconf"):
        return False
    try:
        # POSIX gives out the lowest free descriptor, so all those below it are in use.
        os.close(lowest := os.open(os.devnull, os.O_RDONLY))  # noqa: TID251 (not data)
    except OSError:
        return True
    return lowest > os.sysconf("SC_OPEN_MAX") // 2 > 0


def copy_out_of_shared(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor out of shared memory, so that its descriptor can be closed."""
    return tensor.clone() if is_plain(tensor) and tensor.untyped_storage().is_shared() else tensor


def _has_room(size: int) -> bool:
    try:
        status = os.statvfs("/dev/shm")
    except (AttributeError, OSError):
        return True
    return status.f_bavail * status.f_frsize > 2 * size


class _PickledAsBytes:
    """A tensor that is pickled as its bytes, and not as a descriptor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        tensor = self._tensor
        dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        data = dense.view(-1).view(torch.uint8)
        return _rebuild_tensor, (data.numpy(), tensor.dtype, tuple(tensor.shape))


def _rebuild_tensor(data: Array, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    np.copyto(tensor.view(-1).view(torch.uint8).numpy(), data)
    return tensor
