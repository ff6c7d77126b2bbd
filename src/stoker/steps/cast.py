"""`cast`: other dtypes for some fields, as `astype` gives them, but with no value out of range."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arrays import DType
from stoker.batch.box import Wanted
from stoker.batch.casting import converted, parse_dtype
from stoker.batch.field import Field
from stoker.batch.values import Blobs, Ragged, Values, as_array, map_items, objects
from stoker.errors import BadItem, DataError
from stoker.query.plan import error_at
from stoker.query.shapes import decoded
from stoker.query.step import Needs, Reading, Request, Step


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
            except BadItem as error:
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
                except BadItem as error:
                    error.position = position * len(array) // array.size
                    raise
            return objects(rows).reshape(array.shape)
        return converted(array, dtype)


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
