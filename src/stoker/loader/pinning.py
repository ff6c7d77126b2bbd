"""Puts batches in pinned memory, from which a GPU can copy while it computes.

Large buffers are pinned before they are filled, so that pinning is no second copy. They come from
torch's allocator, which hands a block out again only once the copies from it are over, the user's
own included. It can track those only for views of its own tensors, and not for what
`torch.from_numpy` makes, so each tensor of a finished batch is turned into such a view.

A batch is pinned by the thread that finishes it: one of the pool, a worker thread, or for a worker
process PyTorch's pinning thread. Without workers, what the user's code makes is pinned on the
thread of the training loop, as in PyTorch.
"""

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch import buffers, transport
from stoker.batch.nested import map_tensors
from stoker.batch.tensors import from_tensor
from stoker.runtime import budget

_SMALL = 1 << 16  # bytes below which a tensor is simply copied

# The pinned blocks that are being filled, by their address.
_blocks: "weakref.WeakValueDictionary[int, _PinnedBlock]" = weakref.WeakValueDictionary()


def _can_pin() -> bool:
    """Whether there is an accelerator for which memory can be pinned.

    Asking makes CUDA unusable in every later fork, so ask only if the user wants pinning.
    """
    accelerator = torch.accelerator
    return accelerator.is_available() and str(accelerator.current_accelerator()) != "mps"


def rounded(size: int) -> int:
    """The bytes that torch's allocator really pins for a request: the next power of two."""
    return 1 << (size - 1).bit_length()


class _PinnedBlock:
    """The `.base` of a pinned array and of its views, through which its tensor is found again."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.__array_interface__ = tensor.numpy().__array_interface__
        _blocks[tensor.data_ptr()] = self


@dataclass(frozen=True)
class Pinner:
    """Pins batches for the device with this `index`.

    It selects that device each time, since a thread that had set none would start CUDA on GPU 0.

    Buffers are pinned before they are filled only with `finds_all`, which says that `pin` will find
    every tensor made of them. One that is hidden in an object of the user's could be overwritten in
    the middle of its copy.
    """

    index: int
    finds_all: bool

    def filling(self) -> AbstractContextManager[None]:
        """Returns a context in which the large buffers that this thread allocates are pinned."""
        return buffers.use_allocator(self._array) if self.finds_all else nullcontext()

    def call(self, make: Callable[..., Any], *arguments: Any) -> Any:
        """Returns the batch that a function makes, pinned."""
        with self.filling():
            return self.pin(make(*arguments))

    def pin(self, batch: Any) -> Any:
        """Returns the batch with its tensors pinned. Those in pinned buffers are not copied."""
        with torch.get_device_module().device(self.index):
            return map_tensors(self._pin_leaf, batch, "pin_memory")

    def _pin_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.utils.rnn.PackedSequence):
            return leaf.pin_memory() if leaf.data.is_cpu else leaf
        if not isinstance(leaf, torch.Tensor):
            return leaf.pin_memory()
        if not leaf.is_cpu or leaf.layout != torch.strided or leaf.is_nested:
            return leaf  # on a GPU already, or of a kind that not all versions of torch can pin
        if not transport.is_plain(leaf) or not leaf.numel():
            return leaf.pin_memory()
        if (view := _view_in_block(leaf)) is not None:
            return view
        if leaf.nbytes < _SMALL or not leaf.is_contiguous() or leaf.is_pinned():
            return leaf.pin_memory()
        copy = self._allocate(leaf.nbytes).view(leaf.dtype).view(leaf.shape)
        np.copyto(from_tensor(copy), from_tensor(leaf))  # torch's copy would start all its threads
        return copy

    def _array(self, size: int) -> Array:
        return np.asarray(_PinnedBlock(self._allocate(size)))

    def _allocate(self, size: int) -> torch.Tensor:
        with torch.get_device_module().device(self.index):
            tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        # Unlike a tensor's Python object, that of its storage lives as long as any view does.
        budget.hold(tensor.untyped_storage(), rounded(size))
        buffers.count_as_in_use(tensor.untyped_storage(), size)
        return tensor


def pinner_for(pin_memory: bool, device: Any, finds_all: bool) -> Pinner | None:
    """Returns a `Pinner` if `pin_memory` or a CUDA device calls for one, and torch can pin."""
    target = None if device is None else torch.device(device)
    gpu = target if target is not None and target.type == "cuda" else None
    if (pin_memory or gpu is not None) and _can_pin():
        index = None if gpu is None else gpu.index
        return Pinner(
            torch.accelerator.current_device_index() if index is None else index, finds_all
        )
    if pin_memory:
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found, then "
            "device pinned memory won't be used.",
            stacklevel=8,
        )
    return None


@dataclass(frozen=True)
class Unpinned:
    """A batch from a worker. PyTorch's pinning thread calls its `pin_memory`."""

    pinner: Pinner
    batch: Any

    def pin_memory(self) -> Any:
        return self.pinner.pin(self.batch)


def _view_in_block(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the tensor as a view of the pinned block that it lies in, or None if there is none.

    A tensor that is not aligned in its block cannot be such a view, and is copied.
    """
    for reference in _blocks.valuerefs():  # a copy, since other threads add blocks
        if (block := reference()) is not None:
            start = tensor.data_ptr() - block.tensor.data_ptr()
            if 0 <= start < len(block.tensor):
                items = block.tensor[: len(block.tensor) // tensor.itemsize * tensor.itemsize]
                layout = tensor.shape, tensor.stride(), start // tensor.itemsize
                aligned = start % tensor.itemsize == 0
                return items.view(tensor.dtype).as_strided(*layout) if aligned else tensor.clone()
    return None
