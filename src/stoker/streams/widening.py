"""Keeps the numbers of a stream in one type, although each block is parsed by itself."""

import numpy as np

from stoker.arrays import DType, casts_exactly
from stoker.batch.field import Field, unify
from stoker.batch.rows import field_of
from stoker.batch.values import Batch, Ragged, as_array
from stoker.errors import DataError
from stoker.runtime.notices import log

_NUMBERS = "biuf"


class Widening:
    """Widens a stream's numeric fields as wider values appear, and warns when it does."""

    def __init__(self, fields: dict[str, Field]) -> None:
        self._fields = fields
        self._dtypes = {name: f.dtype for name, f in fields.items() if f.dtype.kind in _NUMBERS}
        self._large: set[str] = set()  # fields that have shown an int which a float would round

    def convert(self, batch: Batch) -> None:
        """Give each numeric field of `batch` the widest type that it has had so far."""
        for name, dtype in self._dtypes.items():
            values = batch[name]
            flat = values.values if isinstance(values, Ragged) else values
            if not isinstance(flat, np.ndarray):
                continue
            if flat.dtype.kind in "iu" and not casts_exactly(flat, np.dtype(float)):
                self._large.add(name)
            if flat.dtype == dtype or (found := field_of(values[0:1])).dtype == dtype:
                continue
            if flat.size:
                self._widen(batch, name, flat.dtype, len(found.shape))
            flat = flat.astype(self._dtypes[name])
            batch[name] = Ragged(flat, values.offsets) if isinstance(values, Ragged) else flat

    def _widen(self, batch: Batch, name: str, dtype: DType, axes: int) -> None:
        known = self._fields[name]
        path = as_array(batch["_file"][0:1])[0]
        row = int(as_array(batch["_row"][0:1])[0])
        common = unify(Field(self._dtypes[name]), Field(dtype), widen=True)
        if common is None or axes != len(known.shape):
            message = (
                f"expected {known} as in the first rows, found {field_of(batch[name])} from "
                "about here. Give it one type."
            )
            raise DataError(message, path, name, row)
        wider = common.dtype
        if wider.kind == "f" and name in self._large:
            message = (
                "it has floats or missing values, and by about here ints that floats would round. "
                "Give it one type, or use stoker.open, which keeps both exactly."
            )
            raise DataError(message, path, name, row)
        if wider != self._dtypes[name]:
            self._dtypes[name] = wider
            message = "%s: the field %r was %s, and is %s from here on."
            log.warning(message, path, name, known.dtype, wider)
