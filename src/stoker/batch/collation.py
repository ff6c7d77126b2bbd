"""`stoker.collate`: PyTorch's default collate, with one copy for each leaf and errors that help."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate as stock

from stoker.batch import buffers, transport
from stoker.batch.tensors import to_torch


def collate(batch: Sequence[Any]) -> Any:
    """What `default_collate` gives, more quickly. The rows of a table come out as one batch."""
    return _collate(batch, _PLAIN)


def collate_to_send(batch: Sequence[Any]) -> Any:
    """For a worker process, whose results are only pickled."""
    return _collate(batch, _SENT)


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """The same structure, with `function` of each tensor in it."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        items = {key: map_tensors(function, value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return items
        (clone := copy.copy(batch)).update(items)
        return clone
    if type(batch) in (list, tuple) or hasattr(batch, "_fields"):
        parts = [map_tensors(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def _collate(batch: Any, quicker: dict[Any, Any]) -> Any:
    if hasattr(batch, "collated") and (whole := batch.collated()) is not None:
        return whole
    # Users may have added to PyTorch's table, or replaced what is in it.
    table = {kind: quicker.get(how, how) for kind, how in stock.default_collate_fn_map.items()}
    try:
        return stock.collate(batch, collate_fn_map=table)
    except RuntimeError as error:
        if (difference := _difference(list(batch), "")) is None:
            raise
        raise RuntimeError(f"{difference} ({error})") from None


def _arrays(batch: Sequence[Any], **options: Any) -> Any:
    first = batch[0]
    dtype, shape = first.dtype, first.shape
    plain = dtype.isbuiltin == 1 and dtype.char in "?bBhHiIlqLefdFD"
    if not plain or not all(
        type(x) is np.ndarray and x.dtype is dtype and x.shape == shape for x in batch
    ):
        return stock.collate_numpy_array_fn(batch, **options)
    size, in_worker = (len(batch), *shape), get_worker_info() is not None
    tensor = transport.shared(size, to_torch(np.empty(0, dtype)).dtype) if in_worker else None
    tensor = to_torch(buffers.empty(size, dtype)) if tensor is None else tensor
    if shape and first.size:
        np.concatenate(batch, out=tensor.numpy().reshape(-1, *shape[1:]))
    else:
        tensor.numpy()[...] = batch
    return tensor


def _scalars(batch: Sequence[Any], **options: Any) -> Any:
    if len(set(map(type, batch))) == 1 and batch[0].dtype.char in "?bBhilefd":
        return torch.from_numpy(np.array(batch))
    return stock.collate_numpy_scalar_fn(batch, **options)


def _tensors(batch: Sequence[torch.Tensor], **options: Any) -> Any:
    first = batch[0]
    if get_worker_info() is None or not transport.is_plain(first):
        return stock.collate_tensor_fn(batch, **options)
    alike = all(getattr(tensor, "dtype", None) is first.dtype for tensor in batch)
    out = transport.shared((len(batch), *first.shape), first.dtype) if alike else None
    return torch.stack(list(batch), out=out)


def _sent(how: Callable[..., Any], batch: Sequence[Any], **options: Any) -> Any:
    result = how(batch, **options)
    return transport.for_sending(result) if isinstance(result, torch.Tensor) else result


_PLAIN: dict[Any, Any] = {
    stock.collate_numpy_array_fn: _arrays,
    stock.collate_numpy_scalar_fn: _scalars,
    stock.collate_tensor_fn: _tensors,
}
_SENT = {
    how: partial(_sent, _PLAIN.get(how, how))
    for how in (*_PLAIN, stock.collate_int_fn, stock.collate_float_fn)
}


def _difference(samples: list[Any], key: str) -> str | None:
    """Where the samples first differ in shape."""
    first = samples[0]
    if isinstance(first, Mapping):
        children = {f"{key}[{name!r}]": [s[name] for s in samples] for name in first}
    elif hasattr(first, "shape") or (
        isinstance(first, Sequence) and not isinstance(first, str | bytes)
    ):
        shapes = [
            tuple(s.shape) if hasattr(s, "shape") else (len(s),) if hasattr(s, "__len__") else ()
            for s in samples
        ]
        for number, shape in enumerate(shapes):
            if shape != shapes[0]:
                return (
                    f"cannot stack sample{key}: its shape is {shapes[0]} in sample 0 of the batch "
                    f"and {shape} in sample {number}. Pad, crop or resize them to one shape, or "
                    "pass a collate_fn."
                )
        names = (
            []
            if hasattr(first, "shape")
            else [f".{n}" for n in getattr(first, "_fields", ())]
            or [f"[{n}]" for n in range(len(first))]
        )
        children = {key + name: [s[n] for s in samples] for n, name in enumerate(names)}
    else:
        return None
    return next(filter(None, (_difference(part, name) for name, part in children.items())), None)
