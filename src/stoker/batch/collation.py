"""`stoker.collate`: PyTorch's default collate, with one copy for each leaf and errors that help."""

from collections.abc import Mapping, Sequence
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


def _collate_arrays(batch: Sequence[Any], **options: Any) -> Any:
    first = batch[0]
    dtype, shape = first.dtype, first.shape
    # Booleans and numbers in native byte order, which torch can use as they are.
    plain = dtype.isnative and dtype.char in "?bBhHiIlqLefdFD"
    alike = (type(x) is np.ndarray and x.dtype == dtype and x.shape == shape for x in batch)
    if not plain or not all(alike):
        return stock.collate_numpy_array_fn(batch, **options)
    dtype = np.dtype(dtype.char)  # without what h5py notes on it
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
    for key, suffix in _accessors(first).items():
        if difference := _shape_mismatch([sample[key] for sample in samples], path + suffix):
            return difference
    return None


def _is_sequence(sample: Any) -> bool:
    return isinstance(sample, Sequence) and not isinstance(sample, str | bytes)


def _shape(sample: Any) -> tuple[int, ...]:
    if hasattr(sample, "shape"):
        return tuple(sample.shape)
    return (len(sample),) if hasattr(sample, "__len__") else ()


def _accessors(sample: Any) -> dict[Any, str]:
    """Map the key of each item of a sample to the Python syntax that accesses it."""
    if isinstance(sample, Mapping):
        return {key: f"[{key!r}]" for key in sample}
    if hasattr(sample, "shape") or not _is_sequence(sample):
        return {}
    if names := getattr(sample, "_fields", ()):
        return {number: f".{name}" for number, name in enumerate(names)}
    return {number: f"[{number}]" for number in range(len(sample))}
