"""`stoker.collate`: PyTorch's default collate, with one copy for each leaf and errors that help."""

import copy
from collections import UserList
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate as stock

from stoker.batch import buffers, transport
from stoker.batch.tensors import tensor_of_buffer, to_torch


def collate(batch: Sequence[Any]) -> Any:
    """Collate samples as `default_collate` does, but faster. A table's rows become one batch."""
    if hasattr(batch, "collated") and (whole := batch.collated()) is not None:
        return whole
    # Users may have added to PyTorch's table, or replaced what is in it.
    table = {
        kind: _FASTER.get(collate_fn, collate_fn)
        for kind, collate_fn in stock.default_collate_fn_map.items()
    }
    try:
        return stock.collate(batch, collate_fn_map=table)
    except RuntimeError as error:
        if (difference := _shape_mismatch(list(batch), "")) is None:
            raise
        raise RuntimeError(f"{difference} ({error})") from None


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """Apply `function` to each tensor in a nested batch, and keep the structure."""
    return map_leaves(function, batch, None)


def map_leaves(function: Callable[[Any], Any], batch: Any, method: str | None) -> Any:
    """Apply `function` to each tensor, and each object that has `method`, in a nested batch.

    Such an object knows better than we do which of its parts to treat: `PackedSequence` is a
    tuple of tensors, of which one must stay on the CPU.
    """
    if isinstance(batch, torch.Tensor):
        return function(batch)
    has_method = method is not None and callable(getattr(batch, method, None))
    if isinstance(batch, Mapping) and not (has_method and method == "pin_memory"):
        items = {key: map_leaves(function, value, method) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return items
        clone = copy.copy(batch)
        clone.update(items)
        return function(clone) if has_method else clone  # a tokenizer's `.to` skips nested lists
    if has_method:
        return function(batch)
    if isinstance(batch, list | UserList) and type(batch) is not list:
        other = copy.copy(batch)
        other[:] = [map_leaves(function, part, method) for part in batch]
        return other
    if type(batch) in (list, tuple) or (isinstance(batch, tuple) and hasattr(batch, "_fields")):
        parts = [map_leaves(function, part, method) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def _collate_arrays(batch: Sequence[Any], **options: Any) -> Any:
    first = batch[0]
    dtype, shape = first.dtype, first.shape
    # Booleans and numbers in native byte order, which torch can use as they are.
    plain = dtype.isbuiltin == 1 and dtype.char in "?bBhHiIlqLefdFD"
    alike = (type(x) is np.ndarray and x.dtype is dtype and x.shape == shape for x in batch)
    if not plain or not all(alike):
        return stock.collate_numpy_array_fn(batch, **options)
    size, tensor = (len(batch), *shape), None
    if get_worker_info() is not None:
        tensor = transport.shared(size, to_torch(np.empty(0, dtype)).dtype)
    if tensor is None:
        tensor = tensor_of_buffer(buffers.empty(size, dtype))
    if shape and first.size:
        np.concatenate(batch, out=tensor.numpy().reshape(-1, *shape[1:]))
    else:
        tensor.numpy()[...] = batch
    return tensor


def _collate_scalars(batch: Sequence[Any], **options: Any) -> Any:
    if len(set(map(type, batch))) == 1 and batch[0].dtype.char in "?bBhilefd":
        return torch.from_numpy(np.array(batch))
    return stock.collate_numpy_scalar_fn(batch, **options)


def _collate_tensors(batch: Sequence[torch.Tensor], **options: Any) -> Any:
    first = batch[0]
    if get_worker_info() is None or not transport.is_plain(first):
        return stock.collate_tensor_fn(batch, **options)
    dtypes = {tensor.dtype if isinstance(tensor, torch.Tensor) else None for tensor in batch}
    if dtypes != {first.dtype}:
        # In a worker, PyTorch casts all to the first one's type, or fails if it may not.
        if None in dtypes or all(torch.can_cast(each.dtype, first.dtype) for each in batch):
            return stock.collate_tensor_fn(batch, **options)
        return torch.stack(list(batch))
    out = transport.shared((len(batch), *first.shape), first.dtype)
    return torch.stack(list(batch), out=out)


_FASTER: dict[Any, Any] = {
    stock.collate_numpy_array_fn: _collate_arrays,
    stock.collate_numpy_scalar_fn: _collate_scalars,
    stock.collate_tensor_fn: _collate_tensors,
}


def _shape_mismatch(samples: list[Any], path: str) -> str | None:
    """Describe where the samples first differ in shape, or return None if they do not."""
    first = samples[0]
    if not isinstance(first, Mapping) and (hasattr(first, "shape") or _is_sequence(first)):
        shapes = [_shape(sample) for sample in samples]
        for number, shape in enumerate(shapes):
            if shape != shapes[0]:
                return (
                    f"cannot stack sample{path}: its shape is {shapes[0]} in sample 0 of the batch "
                    f"and {shape} in sample {number}. Pad, crop or resize them to one shape, or "
                    "pass a collate_fn."
                )
    for key, suffix in _parts(first).items():
        if difference := _shape_mismatch([sample[key] for sample in samples], path + suffix):
            return difference
    return None


def _is_sequence(sample: Any) -> bool:
    return isinstance(sample, Sequence) and not isinstance(sample, str | bytes)


def _shape(sample: Any) -> tuple[int, ...]:
    if hasattr(sample, "shape"):
        return tuple(sample.shape)
    return (len(sample),) if hasattr(sample, "__len__") else ()


def _parts(sample: Any) -> dict[Any, str]:
    """Map the key of each part of a sample to the Python syntax that accesses it."""
    if isinstance(sample, Mapping):
        return {key: f"[{key!r}]" for key in sample}
    if hasattr(sample, "shape") or not _is_sequence(sample):
        return {}
    if names := getattr(sample, "_fields", ()):
        return {number: f".{name}" for number, name in enumerate(names)}
    return {number: f"[{number}]" for number in range(len(sample))}
