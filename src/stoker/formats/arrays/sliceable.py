"""Another library's array, such as a variable of netCDF4, an array of Zarr or nibabel's `dataobj`.

Its `dtype` may be that of the stored numbers, while indexing gives scaled or masked ones. So the
type is learnt from a first slice, and each later slice must fit it.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, DType, casts_exactly
from stoker.batch.field import OBJECTS
from stoker.batch.rows import unmasked
from stoker.errors import DataError
from stoker.runtime.once import PerProcess
from stoker.sources.layouts import InChunks, InSlices, Layout, SliceDecoder

_MASKING_ATTRIBUTES = ("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max")
_netcdf_lock = PerProcess(threading.Lock)


@dataclass(frozen=True, eq=False)
class _Checked:
    """Gives slices of an array as plain arrays of `dtype`, or raises if that would change them."""

    name: str
    array: Any
    dtype: DType

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        with lock_for(self.array):
            found = _loaded(self.array[index])
        # What lies under a mask does not count, and is often a number that floats would round.
        if found.dtype != self.dtype and not _fits(np.ma.compressed(found), self.dtype):
            message = f"it is read as {self.dtype}, which cannot hold some of its {found.dtype}."
            raise DataError(f"{message} Load it, and pass the NumPy array.", field=self.name)
        return unmasked(found.astype(self.dtype, copy=False), self.name)


def layout_of(name: str, array: Any) -> Layout:
    try:
        with lock_for(array):
            shape = tuple(map(int, array.shape))
            dtype = _given_type(array, shape) if shape and all(shape) else np.dtype(array.dtype)
            chunk = getattr(array, "chunks", None)
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        message = f"this {type(array).__name__} cannot be read in slices ({error})."
        raise DataError(f"{message} Load it, and pass the NumPy array.", field=name) from error
    dtype = OBJECTS.dtype if dtype.hasobject else dtype
    checked, how = _Checked(name, array, dtype), f"through {type(array).__name__}.__getitem__"
    if dtype.hasobject:
        return InSlices(dtype, shape, checked, how, OBJECTS)
    if not isinstance(chunk, tuple) or not all(isinstance(size, int) for size in chunk):
        return InSlices(dtype, shape, checked, how)
    return InChunks(dtype, shape, chunk, SliceDecoder(checked, dtype, chunk), how, keep=False)


def _given_type(array: Any, shape: tuple[int, ...]) -> DType:
    """Return the type that indexing gives. Ints that declare missing values need room for NaN."""
    first = _loaded(array[(slice(0, 1),) * len(shape)])
    if first.ndim != len(shape):
        raise ValueError(f"it has {len(shape)} axes, and a slice of it has {first.ndim}")
    is_masking = hasattr(first, "mask") and any(hasattr(array, x) for x in _MASKING_ATTRIBUTES)
    if is_masking and first.dtype.kind in "iu":
        return np.result_type(first.dtype, np.float32)
    if first.dtype.kind in "SU":  # the first string may be shorter than others
        return np.dtype(array.dtype if np.dtype(array.dtype).itemsize else object)
    return first.dtype


def _loaded(sliced: Any) -> Array:
    """NumPy would take a sparse matrix for one object, and drop the mask of Dask's array."""
    sliced = sliced.compute() if hasattr(sliced, "compute") else sliced
    dense: Array = np.asanyarray(sliced.todense() if hasattr(sliced, "todense") else sliced)
    return dense


def _fits(values: Array, dtype: DType) -> bool:
    if {values.dtype.kind, dtype.kind} <= set("biuf"):
        return casts_exactly(values, dtype)
    return bool(np.can_cast(values.dtype, dtype))


def lock_for(array: Any) -> AbstractContextManager[Any]:
    """netCDF4 releases the GIL, but its C library crashes if two threads use it, on any files."""
    return _netcdf_lock.get() if type(array).__module__.startswith("netCDF4") else nullcontext()
