"""Converts between NumPy arrays and torch tensors, sharing memory where possible."""

import importlib
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from stoker.arrays import Array
from stoker.batch.values import Ragged, Values

_NUMERIC = "?bBhHiIlLqQefdFD"  # NumPy's codes for the booleans and numbers that torch has too
# Types that NumPy lacks and ml_dtypes adds, under torch's names.
_ML_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    """Return the NumPy dtype for a torch dtype, from ml_dtypes if NumPy lacks it."""
    name = str(dtype).removeprefix("torch.")
    if name in _ML_DTYPES:
        importlib.import_module("ml_dtypes")  # it makes their names known to NumPy
    return np.dtype(name)


def from_tensor(tensor: torch.Tensor) -> Array:
    """Return a tensor's values as an array, which shares the memory of a plain CPU tensor."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if str(tensor.dtype).removeprefix("torch.") not in _ML_DTYPES:
        return tensor.numpy()
    # `Tensor.numpy` rejects these types, so the bits go across as ints of the same width.
    plain = torch.int16 if tensor.element_size() == 2 else torch.int8
    return tensor.view(plain).numpy().view(numpy_type(tensor.dtype))


def is_numeric(values: Values) -> TypeGuard[Array]:
    """Return whether `torch.from_numpy` accepts the values as they are."""
    return (
        isinstance(values, np.ndarray)
        and values.dtype.char in _NUMERIC
        and values.dtype.isbuiltin == 1
    )


def to_torch(values: Values, text: bool = False) -> Any:
    """Convert values to what the user gets: a tensor, if torch has the dtype.

    Text and ragged rows become a list, and a compound dtype becomes a dict. With `text`, byte
    strings are decoded. Anything else, such as dates, stays an array.
    """
    if isinstance(values, Ragged):
        return [_convert_item(row, text) for row in values.tolist()]
    dtype = values.dtype
    # `isbuiltin` is 2 for a dtype from another library, which may reuse one of NumPy's codes.
    if dtype.char in _NUMERIC and dtype.isbuiltin != 2:
        native = values if dtype.isnative else values.astype(dtype.newbyteorder("="))
        return torch.from_numpy(native)
    if dtype.name in _ML_DTYPES:
        return torch.from_numpy(values.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
    if dtype.names:
        return {name: to_torch(values[name].copy(), text=True) for name in dtype.names}
    if dtype.kind in "OSU":
        return _convert_item(values.tolist(), text or dtype.kind == "S")
    return values


class NarrowFloats(np.ndarray):
    """An array of bfloat16 or float8. PyTorch's collate refuses a plain array of those."""


def collatable(array: Array) -> Array:
    """Return the array in a form whose rows PyTorch's `default_collate` can stack."""
    if array.dtype.isbuiltin != 2 or array.dtype.name not in _ML_DTYPES:
        return array
    # This table is PyTorch's documented way to teach its collate another type.
    for kind in (NarrowFloats, array.dtype.type):
        default_collate_fn_map.setdefault(kind, _stack_narrow_floats)
    return array.view(NarrowFloats)


def _stack_narrow_floats(batch: Any, **_: Any) -> Any:
    return to_torch(np.stack(list(map(np.asarray, batch))))


def tensor_of_buffer(buffer: Array) -> torch.Tensor:
    """Convert a whole array from `buffers.empty` to a tensor.

    If its memory is pinned, the result is a view of the pinned tensor that owns it, so that torch
    tracks asynchronous copies from it.
    """
    tensor: torch.Tensor = to_torch(buffer)
    owner: Any = buffer
    while isinstance(owner, np.ndarray):
        owner = owner.base
    pinned = getattr(owner, "tensor", None)
    return tensor if pinned is None else pinned.view(tensor.dtype).view(tensor.shape)


def _convert_item(item: Any, text: bool) -> Any:
    if isinstance(item, np.ndarray):
        return to_torch(item, text)
    if text and isinstance(item, bytes):
        return item.decode("utf-8", "surrogateescape")  # as h5py does for attributes
    return [_convert_item(each, text) for each in item] if isinstance(item, list) else item
