"""`stoker.collate`: PyTorch's default collate, with one copy for each leaf and errors that help.

PyTorch's results follow from a table that users may change, from torch's defaults and from its
rules for mixed types. So a shortcut takes only the cases that it knows, and leaves it the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import countOf
from typing import Any

import numpy as np
import torch
from torch.overrides import has_torch_function_unary
from torch.utils.data import get_worker_info
from torch.utils.data._utils import collate as stock

from stoker.arrays import Array
from stoker.batch import buffers, transport
from stoker.batch.tensors import tensor_of_buffer, to_torch

_ARRAY_TYPES = frozenset(np.dtype(code).type for code in "?bBhHiIlqLefdFD")
_SCALAR_TYPES = frozenset(np.dtype(code).type for code in "?bBhilefd")
_PYTHON_NUMBERS = frozenset((bool, int, float))
_MIN_LARGE_ARRAY_BYTES = 1 << 16  # a smaller batch is neither pooled nor shared
_MIN_LARGE_TENSOR_BYTES = 1 << 25  # from here on, glibc maps fresh pages for every batch


def collate(batch: Sequence[Any]) -> Any:
    """Collate samples as `default_collate` does, but faster. A table's rows become one batch."""
    if hasattr(batch, "collated") and (whole := batch.collated()) is not None:
        return whole
    try:
        return _collate(batch)
    except RuntimeError as error:
        difference = None
        with suppress(Exception):  # samples too unlike to compare must not hide PyTorch's error
            difference = _shape_mismatch(list(batch), "")
        if difference is None:
            raise
        raise RuntimeError(f"{difference} ({error})") from None


def _collate(batch: Sequence[Any], collate_fn_map: object = None) -> Any:
    """Find the function for the samples as PyTorch does. It passes `collate_fn_map` to all."""
    first, table = batch[0], stock.default_collate_fn_map
    kind = type(first)
    if kind in table:
        collate_fn = table[kind]
    else:
        for base in table:
            if isinstance(first, base):
                collate_fn = table[base]
                break
        else:
            return _collate_containers(batch)
    if faster := _FASTER.get(id(collate_fn)):
        return faster(batch)
    return collate_fn(batch, collate_fn_map=table)


def _collate_containers(batch: Sequence[Any]) -> Any:
    first = batch[0]
    kind = type(first)
    if kind is dict:
        return {key: _collate([sample[key] for sample in batch]) for key in first}
    # `zip` goes without `strict=`, since a keyword slows a small call down.
    if kind is tuple or kind is list:
        length = len(first)
        for sample in batch:
            if len(sample) != length:
                break
        else:
            return [_collate(column) for column in zip(*batch)]  # noqa: B905
    elif isinstance(first, tuple) and hasattr(first, "_fields") and not isinstance(first, Mapping):
        return kind(*map(_collate, zip(*batch)))  # noqa: B905
    return stock.collate(batch, collate_fn_map=_table_leading_back())


def _table_leading_back() -> dict[Any, Any]:
    """Return a table with which PyTorch's functions hand every leaf to `_collate`."""
    return dict.fromkeys(stock.default_collate_fn_map, _collate)


def _is_cpu_the_default() -> bool:
    """Whether `torch.tensor` surely makes what `torch.from_numpy` does.

    A default device is a torch function mode, or comes with a default tensor type.
    `torch.get_default_device` would take longer than a small batch.
    """
    return not has_torch_function_unary(None) and torch._C._get_default_device() == "cpu"


def _collate_ints(batch: Sequence[Any]) -> Any:
    kinds = set(map(type, batch))
    if kinds <= _PYTHON_NUMBERS and _is_cpu_the_default():
        dtype = np.float64 if float in kinds else np.int64 if int in kinds else np.bool_
        try:
            tensor = torch.from_numpy(np.fromiter(batch, dtype, len(batch)))
        except OverflowError:
            pass  # PyTorch has an error of its own
        else:
            return tensor.to(dtype=torch.get_default_dtype()) if float in kinds else tensor
    return stock.collate_int_fn(batch)


def _collate_floats(batch: Sequence[Any]) -> Any:
    if _PYTHON_NUMBERS.issuperset(map(type, batch)) and _is_cpu_the_default():
        return torch.from_numpy(np.fromiter(batch, np.float64, len(batch)))
    return stock.collate_float_fn(batch)


def _collate_scalars(batch: Sequence[Any]) -> Any:
    kind, count = type(batch[0]), len(batch)
    if kind in _SCALAR_TYPES and countOf(map(type, batch), kind) == count and _is_cpu_the_default():
        return torch.from_numpy(np.fromiter(batch, kind, count))
    return stock.collate_numpy_scalar_fn(batch)


def _collate_arrays(batch: Sequence[Any]) -> Any:
    # PyTorch makes tensors of arrays, and then looks those up in its table.
    is_stacked = stock.default_collate_fn_map.get(torch.Tensor) is stock.collate_tensor_fn
    if not (is_stacked and _is_cpu_the_default() and _are_plain_arrays(batch)):
        return stock.collate_numpy_array_fn(batch, collate_fn_map=_table_leading_back())
    first = batch[0]
    is_ambiguous = first.ndim > 3 and (1 in first.shape or not first.flags.c_contiguous)
    if is_ambiguous and all(min(array.strides) >= 0 for array in batch):
        # torch may take them for channels-last, and then keeps that layout.
        return stock.collate_numpy_array_fn(batch, collate_fn_map=_table_leading_back())
    dtype, shape = np.dtype(first.dtype.char), first.shape  # without what h5py notes on the dtype
    if not shape or len(batch) * first.nbytes < _MIN_LARGE_ARRAY_BYTES:
        return torch.from_numpy(np.array(batch, dtype))
    size, tensor = (len(batch), *shape), None
    if get_worker_info() is not None:
        tensor = transport.for_sending(size, to_torch(np.empty(0, dtype)).dtype)
    if tensor is None:
        tensor = tensor_of_buffer(buffers.empty(size, dtype))
    np.concatenate(batch, out=tensor.numpy().reshape(-1, *shape[1:]))
    return tensor


def _are_plain_arrays(batch: Sequence[Array]) -> bool:
    """Whether NumPy stacks them to the values and the dtype that PyTorch would."""
    first = batch[0]
    # The two give an empty array different strides.
    if type(first) is not np.ndarray or not first.size:
        return False
    dtype, shape = first.dtype, first.shape
    for array in batch:
        if type(array) is not np.ndarray or array.dtype != dtype or array.shape != shape:
            return False
    return dtype.type in _ARRAY_TYPES and dtype.isnative


def _collate_tensors(batch: Any) -> Any:
    first = batch[0]
    if type(first) is not torch.Tensor or first.is_nested or first.layout is not torch.strided:
        return stock.collate_tensor_fn(batch)
    if get_worker_info() is not None:
        return _stack_in_worker(batch)
    size = len(batch) * first.nbytes
    if size < _MIN_LARGE_TENSOR_BYTES or not _are_plain_tensors(batch):
        return torch.stack(batch)
    memory = tensor_of_buffer(buffers.empty((size,), np.dtype(np.uint8)))
    return torch.stack(batch, out=memory.view(first.dtype).view(len(batch), *first.shape))


def _are_plain_tensors(batch: Sequence[torch.Tensor]) -> bool:
    """Whether stacking them into a contiguous tensor like the first makes no difference."""
    first = batch[0]
    alike = (transport.is_plain(tensor) and tensor.dtype == first.dtype for tensor in batch)
    return all(alike) and not _may_be_channels_last(first)


def _may_be_channels_last(tensor: torch.Tensor) -> bool:
    """Whether `torch.stack` may keep the layout of such samples, if it is given no `out`."""
    return tensor.ndim in (4, 5) and tensor.stride(1) <= tensor.stride(-1)


def _stack_in_worker(batch: Sequence[torch.Tensor]) -> Any:
    first = batch[0]
    if not transport.is_plain(first):
        return stock.collate_tensor_fn(batch)
    dtypes = {tensor.dtype if isinstance(tensor, torch.Tensor) else None for tensor in batch}
    if dtypes != {first.dtype}:
        # In a worker, PyTorch casts all to the first one's type, or fails if it may not.
        if None in dtypes or all(torch.can_cast(each.dtype, first.dtype) for each in batch):
            return stock.collate_tensor_fn(batch)
        return torch.stack(list(batch))
    shape = (len(batch), *first.shape)
    out = transport.for_sending(shape, first.dtype)
    if out is None and _may_be_channels_last(first):
        out = first.new_empty(shape)  # PyTorch's workers give contiguous batches
    return torch.stack(list(batch), out=out)


# By identity, since a function that a user registers need not be hashable.
_FASTER: dict[int, Callable[[Any], Any]] = {
    id(stock.collate_int_fn): _collate_ints,
    id(stock.collate_float_fn): _collate_floats,
    id(stock.collate_numpy_scalar_fn): _collate_scalars,
    id(stock.collate_numpy_array_fn): _collate_arrays,
    id(stock.collate_tensor_fn): _collate_tensors,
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
