"""Sends values between processes, so that large tensors go quickly and none is lost in silence.

A multiprocessing queue pickles on a thread of its own, which prints a failure and drops the item.
The loader would then wait for that batch for ever. So values travel in a `Parcel`.
"""

import io
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import get_worker_info

from stoker.batch import transport
from stoker.batch.nested import map_tensors
from stoker.datasets.fetcher import Failure
from stoker.errors import DataError
from stoker.loader.workers.slots import SharedSlots
from stoker.loader.workers.unpicklable import REMEDY, pickling_error, unsendable_error

Reduced = tuple[Callable[..., Any], tuple[Any, ...]]  # what `__reduce__` returns


@dataclass(frozen=True)
class Parcel:
    """Unpickles as its value, or as a `Failure` if that cannot be sent."""

    value: Any

    def __reduce__(self) -> Reduced:
        return _pack(self.value, reduce_tensor, None)


@dataclass(frozen=True)
class Sender:
    """Packs a worker's batches. `on_arrival` is applied to each in the main process."""

    slots: SharedSlots
    on_arrival: Callable[[Any], Any] | None

    def pack(self, batch: Any) -> object:
        """Like a `Parcel`, but pickled now, since the user's code may fill its buffer again."""
        return _Pickled(_pack(batch, partial(self._reduce_tensor, {}), self.on_arrival))

    def _reduce_tensor(self, sent: dict[tuple[int, int], object], tensor: torch.Tensor) -> Any:
        """Send a tensor's storage once for all its views, which so keep their strides."""
        if not transport.is_plain(tensor) or not tensor.numel():
            return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
        storage = tensor.untyped_storage()
        if (address := (storage.data_ptr(), storage.nbytes())) not in sent:
            # PyTorch moves a storage to shared memory once and for all, which suits a small view.
            if storage.is_shared() or storage.nbytes() > 4 * tensor.nbytes:
                return reduce_tensor(tensor)  # type: ignore[no-untyped-call]
            sent[address] = self._copy(
                torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            )
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _view, (sent[address], tensor.dtype, layout)

    def _copy(self, data: torch.Tensor) -> object:
        """Return what unpickles as these bytes: through a slot, new shared memory, or the pipe."""
        if (in_slot := self.slots.put(worker_number(), data.numpy())) is not None:
            return _Pickled(in_slot)
        if (shared := transport.shared((len(data),), torch.uint8)) is not None:
            return shared.copy_(data)
        return _Pickled((_from_bytes, (data.numpy().tobytes(),)))


@dataclass(frozen=True)
class _Pickled:
    reduced: Reduced

    def __reduce__(self) -> Reduced:
        return self.reduced


def _pack(value: Any, reduce: Callable[..., Any], on_arrival: Any) -> Reduced:
    pickler = ForkingPickler(buffer := io.BytesIO())
    pickler.dispatch_table[torch.Tensor] = reduce
    try:
        pickler.dump(value)
    except Exception as error:
        return Failure, (unsendable_error(value, error),)
    return _unpack, (buffer.getvalue(), on_arrival)


def _unpack(data: bytes, on_arrival: Callable[[Any], Any] | None) -> Any:
    try:
        value = pickle.loads(data)
    except (ConnectionError, EOFError, FileNotFoundError):
        raise  # the worker that holds a shared tensor has died, which PyTorch reports
    except Exception as error:
        message = f"a value cannot be rebuilt in another process ({type(error).__name__}: {error})."
        return Failure(DataError(f"{message} {REMEDY}"))
    return value if on_arrival is None else on_arrival(value)


def _from_bytes(data: bytes) -> torch.Tensor:
    tensor = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    tensor.numpy().data[:] = data
    return tensor


def _view(data: torch.Tensor, dtype: torch.dtype, layout: tuple[Any, ...]) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(data.untyped_storage(), *layout)


def worker_number() -> int:
    info = get_worker_info()
    assert info is not None
    return info.id


def send_local_exceptions() -> None:
    """Have this worker send an exception of a local class as a `RuntimeError` that names it.

    PyTorch sends the class itself, which cannot be pickled.
    """
    ForkingPickler.register(ExceptionWrapper, _reduce_exception)


def _reduce_exception(wrapper: Any) -> tuple[Any, ...]:
    kind = RuntimeError if pickling_error(wrapper.exc_type) else wrapper.exc_type
    return object.__new__, (ExceptionWrapper,), vars(wrapper) | {"exc_type": kind}


def spare_descriptors(batch: Any) -> Any:
    """Copy a batch out of shared memory if over half of the process's descriptors are in use.

    Each shared tensor that the user keeps holds one.
    """
    return map_tensors(_copy_out_of_shared, batch) if _descriptors_are_scarce() else batch


def _copy_out_of_shared(tensor: torch.Tensor) -> torch.Tensor:
    is_shared = transport.is_plain(tensor) and tensor.untyped_storage().is_shared()
    return tensor.clone() if is_shared else tensor


def _descriptors_are_scarce() -> bool:
    if not hasattr(os, "sysconf"):
        return False
    try:
        # POSIX gives out the lowest free descriptor, so all those below it are in use.
        os.close(lowest := os.open(os.devnull, os.O_RDONLY))  # noqa: TID251 (not data)
    except OSError:
        return True
    return lowest > os.sysconf("SC_OPEN_MAX") // 2 > 0
