"""Converts between the columns of a batch and rows of Python objects, for the user's own code."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, casts_exactly, offsets_of
from stoker.batch import buffers
from stoker.batch.field import Field, unify
from stoker.batch.tensors import from_tensor
from stoker.batch.values import Batch, Blobs, Ragged, Text, Values, as_ragged, objects, size_of
from stoker.errors import DataError

_OBJECT = np.dtype(object)


def to_rows(batch: Batch, count: int) -> list[dict[str, Any]]:
    """Split a batch into a dict for each row. `count` matters only if there are no fields."""
    columns = [v.tolist() if isinstance(v, Ragged) else list(v) for v in batch.values()]
    if not columns:
        return [{} for _ in range(count)]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def for_batched_function(values: Values) -> Any:
    """Return a column as a batched function gets it: an array if the rows form one, else a list."""
    return values.tolist() if isinstance(values, Ragged) or values.dtype == object else values


def from_rows(items: Sequence[Any]) -> Values:
    """Combine one item for each row into the most compact form that changes none of them."""
    kinds = set(map(type, items))
    if not kinds or any(issubclass(kind, str | bytes) for kind in kinds):
        return objects(items)
    if kinds <= {bool, int, float}:
        return _from_numbers(items, kinds)
    if kinds <= {list, tuple}:
        return _from_lists(items)
    numeric = (np.ndarray, np.generic, torch.Tensor, bool, int, float, list, tuple)
    if not all(issubclass(kind, numeric) for kind in kinds):
        return objects(items)
    return _from_arrays([_to_array(item) for item in items])


def _from_lists(items: Sequence[Any]) -> Values:
    flat = [each for item in items for each in item]
    inner = from_rows(flat) if flat else np.zeros(0)
    lengths = [len(item) for item in items]
    if isinstance(inner, Ragged) or inner.dtype.hasobject:
        text = all(isinstance(each, str) for each in flat)
        return Ragged(inner, offsets_of(lengths)) if text else objects(items)
    if min(lengths) == max(lengths):
        return inner.reshape(len(items), lengths[0], *inner.shape[1:])
    return Ragged(inner, offsets_of(lengths))


def _from_numbers(items: Sequence[Any], kinds: set[type]) -> Array:
    if kinds == {bool}:
        return np.array(items, bool)
    try:
        array = np.array(items, float if float in kinds else np.int64)
    except OverflowError:
        return objects(items)
    # A float64 holds ints exactly only up to 2**53.
    rounded = {int, float} <= kinds and any(type(n) is int and abs(n) > 2**53 for n in items)
    return objects(items) if rounded else array


def _to_array(item: Any) -> Array:
    if isinstance(item, torch.Tensor):
        return from_tensor(item)
    if isinstance(item, list | tuple):
        values = from_rows(item) if item else np.zeros(0)
        return objects(item) if isinstance(values, Ragged) else values
    return unmasked(item) if hasattr(item, "mask") else np.asarray(item)


def unmasked(array: Array, name: str | None = None) -> Array:
    """Return a plain array with NaN for what was masked. `np.asarray` would just drop the mask."""
    if not hasattr(array, "mask") or not np.count_nonzero(np.ma.getmask(array)):
        return np.asarray(array)
    if array.dtype.kind not in "fc":
        message = f"an array of {array.dtype} has masked values, and only floats can be NaN."
        raise DataError(f"{message} Pass array[:].filled(value) instead.", field=name)
    return np.asarray(np.ma.filled(array, np.nan))


def _from_arrays(arrays: list[Array]) -> Values:
    """Stack arrays in a common dtype. They stay objects if there is none that is exact."""
    # Empty arrays have no say, since an empty list becomes float64 whatever its field holds.
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    dtype = next(iter(dtypes))
    for other in dtypes - {dtype}:
        if (common := unify(Field(dtype), Field(other), widen=True)) is None:
            return objects(arrays)
        dtype = common.dtype
    dtype = np.result_type(dtype)  # in native byte order
    cast_ints = (array for array in arrays if array.dtype != dtype and array.dtype.kind in "iu")
    if len(dtypes) > 1 and not all(casts_exactly(array, dtype) for array in cast_ints):
        return objects(arrays)
    if len({array.shape for array in arrays}) > 1:
        return as_ragged(objects(array.astype(dtype, copy=False) for array in arrays))
    out = buffers.empty((len(arrays), *arrays[0].shape), dtype)
    return np.stack(arrays, out=out, casting="unsafe")


def field_of(values: Values) -> Field:
    """Infer a field from some of its rows, with their mean size if rows can differ."""
    field = type_of(values)
    varies = field.ragged or field.dtype.hasobject
    return field.with_measured_size(size_of(values), len(values)) if varies else field


def type_of(values: Values) -> Field:
    """Infer a field's dtype, shape and kind from some of its rows, without measuring them."""
    if isinstance(values, Blobs):
        return Field(_OBJECT, (), "text" if isinstance(values, Text) else "bytes")
    if isinstance(values, Ragged):
        inner = type_of(values.values)
        return Field(inner.dtype, (None, *inner.shape), inner.kind)
    if values.dtype != object:
        return Field(values.dtype, values.shape[1:])
    items = values.ravel().tolist()
    if items and all(isinstance(item, str) for item in items):
        return Field(_OBJECT, values.shape[1:], "text")
    if items and all(isinstance(item, bytes) for item in items):
        return Field(_OBJECT, values.shape[1:], "bytes")
    if all(isinstance(item, np.ndarray) for item in items):
        if len({(item.dtype, item.ndim) for item in items}) == 1:
            sizes = map(set, zip(*(item.shape for item in items), strict=True))
            shape = (seen.pop() if len(seen) == 1 else None for seen in sizes)
            return Field(items[0].dtype, (*values.shape[1:], *shape))
    return Field(_OBJECT, values.shape[1:], "object")
