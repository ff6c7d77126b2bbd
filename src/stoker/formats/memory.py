"""A dict of arrays, tensors, lists, or anything with `shape`, `dtype` and `__getitem__`."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from stoker.batch.field import Field
from stoker.batch.rows import field_of, from_rows
from stoker.batch.tensors import from_tensor
from stoker.batch.values import as_array
from stoker.errors import DataError
from stoker.formats.options import Options
from stoker.sources.arrays import Arrays, Part
from stoker.sources.layouts import InChunks, InMemory, InSlices, Layout, SliceDecoder
from stoker.sources.source import Source


def open_source(arrays: Mapping[Any, Any], options: Options) -> Source:
    named = {str(name): array for name, array in arrays.items()}
    layouts = {name: _layout(name, named[name]) for name in options.pick(named, None)}
    return Arrays([Part("", layouts)], options.axis, options.ragged)


def is_h5py(value: Any) -> bool:
    """Whether a value is an h5py object. This does not import h5py."""
    return "h5py" in sys.modules and isinstance(value, sys.modules["h5py"].HLObject)


def _layout(name: str, value: Any) -> Layout:
    if is_h5py(value) and hasattr(value, "shape"):
        from stoker.formats.hdf5.datasets import layout_of

        return layout_of(value)
    if isinstance(value, torch.Tensor):
        return InMemory(from_tensor(value))
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise DataError("this array has masked values. Use .filled(...) first.", field=name)
    if hasattr(value, "iloc"):  # pandas indexes by label
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.kind == "T":
        value = value.astype(object)
    boxed = isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    if boxed or isinstance(value, list | tuple | range):
        values = from_rows(list(value))
        known, array = field_of(values), as_array(values)
        return InMemory(array, known if array.dtype == object and array.ndim == 1 else None)
    if isinstance(value, np.ndarray):
        return InMemory(np.asarray(value))
    return _sliceable_layout(name, value)


def _sliceable_layout(name: str, value: Any) -> Layout:
    """The layout of another library's array, such as Zarr's."""
    if not all(hasattr(value, attribute) for attribute in ("shape", "dtype", "__getitem__")):
        raise DataError(
            f"expected an array, a tensor or a list, found {type(value).__name__}. To combine "
            "files, open each and use .join.",
            field=name,
        )
    dtype, shape = np.dtype(value.dtype), tuple(map(int, value.shape))
    how = f"through {type(value).__name__}.__getitem__"
    if dtype.hasobject:
        return InSlices(np.dtype(object), shape, value, how, Field(np.dtype(object), (), "object"))
    chunk = getattr(value, "chunks", None)
    if not isinstance(chunk, tuple) or not all(isinstance(size, int) for size in chunk):
        return InSlices(dtype, shape, value, how)
    return InChunks(dtype, shape, chunk, SliceDecoder(value, dtype, chunk), how, keep=False)
