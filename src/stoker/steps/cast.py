"""`cast`: other dtypes for some fields, as `astype` gives them, but with no value out of range."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, DType
from stoker.batch import buffers
from stoker.batch.box import Wanted
from stoker.batch.field import Field
from stoker.batch.tensors import numpy_type
from stoker.batch.values import Blobs, Ragged, RowError, Values, as_array, map_items, objects
from stoker.errors import DataError
from stoker.query.plan import error_at
from stoker.query.shapes import decoded
from stoker.query.step import Needs, Reading, Request, Step

# What stands for a missing number in a CSV file, whose column may be text for a code such as 007.
_MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NULL", "null"})


class Cast(Step):
    """Converts fields to other dtypes, after their input has cut out what is wanted."""

    is_rowwise = passes_boxes_on = True

    def __init__(self, inner: Step, dtypes: Mapping[str, Any]) -> None:
        self.inputs = (inner,)
        self._dtypes = {name: parse_dtype(dtype) for name, dtype in dtypes.items()}
        fields = {
            name: _cast_field(name, inner.schema.field(name), dtype)
            for name, dtype in self._dtypes.items()
        }
        self.schema = inner.schema.next(fields=inner.schema.fields | fields)

    def read(self, request: Request) -> Reading:
        inner_boxes = {n: decoded(box) for n, box in request.wanted.items() if n in self._dtypes}
        [batch] = yield Needs([(self.inputs[0], request.of(request.wanted | inner_boxes))])
        for name, box in inner_boxes.items():
            try:
                if box.form != "shape":
                    batch[name] = self._cast(batch[name], name)
            except RowError as error:
                raise error_at(self, request, error.position, name, str(error)) from None
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "cast" if wanted.keys() & self._dtypes.keys() else ""

    def parameters(self) -> object:
        return self._dtypes

    def _cast(self, values: Values, name: str) -> Values:
        if isinstance(values, Ragged) and not isinstance(values, Blobs):
            return map_items(lambda items: self._cast(items, name), values)
        array, dtype = as_array(values), self._dtypes[name]
        if array.dtype == object and array.ndim <= len(self.schema.fields[name].shape):
            # Rows that differ in shape, with an array in each item.
            rows = []
            for position, row in enumerate(array.flat):
                try:
                    rows.append(converted(np.asarray(row), dtype))
                except RowError as error:
                    error.position = position * len(array) // array.size
                    raise
            return objects(rows).reshape(array.shape)
        return converted(array, dtype)


def parse_dtype(given: Any) -> DType:
    """Return the dtype of numbers or dates that NumPy or torch knows by this name or object."""
    if isinstance(given, str) and given.startswith(("bfloat", "float8")):
        given = getattr(torch, given, given)
    dtype = numpy_type(given) if isinstance(given, torch.dtype) else np.dtype(given)
    if given is None or dtype.hasobject or (dtype.kind in "SUV" and dtype.isbuiltin != 2):
        raise TypeError(f"expected a dtype of numbers or dates, not {given!r}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def converted(array: Array, dtype: DType) -> Array:
    """Return `array.astype(dtype)`, or raise `RowError` where that would wrap or overflow."""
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


def _does_not_fit(position: int, value: object, dtype: DType) -> RowError:
    remedy = "Choose a wider dtype, or mend it in .map first."
    return RowError(position, f"{value!r:.60} does not fit {dtype}. {remedy}")


def _is_missing(item: object) -> bool:
    return isinstance(item, str) and item.strip() in _MISSING


def _cast_field(name: str, field: Field, dtype: DType) -> Field:
    if field.dtype.names or field.kind == "bytes":
        message = f"expected numbers to cast, found {field}. Select a member, or use .map."
        raise DataError(message, field=name)
    if dtype == bool and field.kind == "text":  # to NumPy, "False" is true
        raise DataError("any text would be true. Use .lookup instead.", field=name)
    keeps_codes = dtype.kind in "iuf" or (dtype == bool and len(field.names or ()) <= 2)
    names = field.names if keeps_codes else None
    size = field.measured * dtype.itemsize // field.dtype.itemsize
    return replace(field, dtype=dtype, kind="array", optional=False, names=names, measured=size)
