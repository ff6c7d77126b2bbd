"""The edge between NumPy and torch. Nothing is copied either way."""

import importlib
from typing import Any, TypeGuard

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch.values import Ragged, Values

_NUMERIC = "?bBhHiIlLqQefdFD"
# Types that NumPy lacks and ml_dtypes adds, under torch's names.
_EXTRA = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name in _EXTRA:
        importlib.import_module("ml_dtypes")  # it makes their names known to NumPy
    return np.dtype(name)


def from_tensor(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if str(tensor.dtype).removeprefix("torch.") not in _EXTRA:
        return tensor.numpy()
    plain = torch.int16 if tensor.element_size() == 2 else torch.int8
    return tensor.view(plain).numpy().view(numpy_type(tensor.dtype))


def is_numeric(values: Values) -> TypeGuard[Array]:
    """Whether `torch.from_numpy` takes it as it is."""
    return (
        isinstance(values, np.ndarray)
        and values.dtype.char in _NUMERIC
        and values.dtype.isbuiltin == 1
    )


def to_torch(values: Values, text: bool = False) -> Any:
    """A tensor if torch has the type; a list of text or of ragged rows; a dict for a compound type.

    With `text`, byte strings are decoded. Anything else, such as dates, stays an array.
    """
    if isinstance(values, Ragged):
        return [_item(row, text) for row in values.tolist()]
    dtype = values.dtype
    if dtype.char in _NUMERIC and dtype.isbuiltin != 2:
        native = values if dtype.isnative else values.astype(dtype.newbyteorder("="))
        return torch.from_numpy(native)
    if dtype.name in _EXTRA:
        return torch.from_numpy(values.view(f"i{dtype.itemsize}")).view(getattr(torch, dtype.name))
    if dtype.names:
        return {name: to_torch(values[name].copy(), text=True) for name in dtype.names}
    if dtype.kind in "OSU":
        return _item(values.tolist(), text or dtype.kind == "S")
    return values


def tensor_of_buffer(buffer: Array) -> torch.Tensor:
    """A whole buffer. If it is pinned, a view of torch's own block, whose copies torch tracks."""
    tensor: torch.Tensor = to_torch(buffer)
    owner: Any = buffer
    while isinstance(owner, np.ndarray):
        owner = owner.base
    block = getattr(owner, "tensor", None)
    return tensor if block is None else block.view(tensor.dtype).view(tensor.shape)


def _item(item: Any, text: bool) -> Any:
    if isinstance(item, np.ndarray):
        return to_torch(item, text)
    if text and isinstance(item, bytes):
        return item.decode("utf-8", "surrogateescape")  # as h5py does for attributes
    return [_item(part, text) for part in item] if isinstance(item, list) else item
