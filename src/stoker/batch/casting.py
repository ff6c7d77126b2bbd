"""Converts arrays as `astype` does, but raises for a value that would wrap or overflow."""

from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, DType
from stoker.batch import buffers
from stoker.batch.tensors import numpy_type
from stoker.errors import BadItem

# What stands for a missing number in a CSV file, whose column may be text for a code such as 007.
_MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NULL", "null"})


def parse_dtype(given: Any) -> DType:
    """Return the dtype of numbers or dates that NumPy or torch knows by this name or object."""
    if isinstance(given, str) and given.startswith(("bfloat", "float8")):
        given = getattr(torch, given, given)
    dtype = numpy_type(given) if isinstance(given, torch.dtype) else np.dtype(given)
    if given is None or dtype.hasobject or (dtype.kind in "SUV" and dtype.isbuiltin != 2):
        raise TypeError(f"expected a dtype of numbers or dates, not {given!r}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def converted(array: Array, dtype: DType) -> Array:
    """Return `array.astype(dtype)`, or raise `BadItem` where that would wrap or overflow."""
    if array.dtype == dtype:
        return array
    out = buffers.empty(array.shape, dtype)
    convert_into(out, array)
    return out


def convert_into(out: Array, array: Array) -> None:
    """Do as `converted`, into `out`."""
    if array.dtype.kind in "OSU":
        _parse_into(out, array)
        return
    with np.errstate(invalid="ignore", over="ignore"):
        np.copyto(out, array, casting="unsafe")
        if np.can_cast(array.dtype, out.dtype) or out.dtype == bool or not array.size:
            return
        bad = _out_of_range(array, out)
    if bad is not None and bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        raise _does_not_fit(int(index[0]), array[index].item(), out.dtype)


def _out_of_range(array: Array, out: Array) -> Array | None:
    """Return a mask of the values that `out` has lost, or None if there are none."""
    if array.dtype.kind in "Mm":
        if out.dtype.kind in "Mm":
            return None
        too_large = _out_of_range(array.view(np.int64), out)
        return np.isnat(array) if too_large is None else np.isnat(array) | too_large
    if out.dtype.kind in "iu":
        limits = np.iinfo(out.dtype)
        if array.dtype.kind in "iu":
            fits = limits.min <= int(array.min()) and int(array.max()) <= limits.max
            return None if fits else (array < limits.min) | (array > limits.max)
        # Both limits are powers of two, which a float holds exactly. NaN is within neither.
        whole = np.trunc(array.real.astype(np.float64))
        return ~((whole >= limits.min) & (whole < limits.max + 1))
    if out.dtype.kind in "Mm" or np.isfinite(out).all():
        return None
    return np.isfinite(array) & ~np.isfinite(out)


def _parse_into(out: Array, array: Array) -> None:
    """Convert text and Python objects, one row at a time if one of them fails."""
    failures = (ValueError, TypeError, OverflowError, FloatingPointError)
    with np.errstate(over="raise"):
        try:
            out[...] = array.astype(out.dtype)
        except failures:
            gaps = np.vectorize(_is_missing, [bool])(array)
            if out.dtype.kind not in "biuMm" and gaps.any():
                _parse_into(out, np.where(gaps, "nan", array))
                return
            for position in range(len(array)):
                try:
                    out[position] = array[position : position + 1].astype(out.dtype)[0]
                except failures:
                    raise _does_not_fit(position, array[position], out.dtype) from None


def _does_not_fit(position: int, value: object, dtype: DType) -> BadItem:
    remedy = "Choose a wider dtype, or mend it in .map first."
    return BadItem(f"{value!r:.60} does not fit {dtype}. {remedy}", position)


def _is_missing(item: object) -> bool:
    return isinstance(item, str) and item.strip() in _MISSING
