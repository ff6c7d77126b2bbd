"""`pad`: rows of differing length, cut or filled to one."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, address, ranges
from stoker.batch import buffers
from stoker.batch.box import LOOSE, SHAPE, Wanted
from stoker.batch.field import Field
from stoker.batch.rows import from_rows
from stoker.batch.values import Ragged, Values, as_array, as_ragged, no_dense_rows
from stoker.errors import DataError
from stoker.steps.plan import error_at
from stoker.steps.step import Needs, Reading, Request, Step


class Pad(Step):
    """Cuts or pads the first axis of a field's rows, and can add a mask of the real items."""

    def __init__(
        self, inner: Step, name: str, length: int | None, value: Any, mask: str | None
    ) -> None:
        self.inputs = (inner,)
        self._name, self._mask = name, mask
        self.length = None if length is None else operator.index(length)
        field = inner.schema.field(name)
        if self.length is not None and self.length < 1:
            raise ValueError(f"length must be positive or None, not {length}")
        if mask in inner.schema.visible:
            raise ValueError(f"the mask would replace the field {mask!r}: give it another name")
        if not field.shape or (field.dtype.hasobject and not isinstance(value, str)):
            remedy = "Turn text into ids first, with .lookup or .map."
            message = f"expected lists of numbers to pad, found {field}. {remedy}"
            raise DataError(message, field=name)
        with np.errstate(invalid="ignore"):
            self._value = np.array(value).astype(field.dtype)
        if field.dtype.kind in "biu" and self._value != value:
            raise ValueError(f"the field {name!r} is {field.dtype}, which cannot hold {value!r}")
        shape = (self.length, *field.shape[1:])
        kind = field.kind if field.dtype.hasobject else "array"
        fields = {name: replace(field, shape=shape, kind=kind, stacked=True)}
        if mask is not None:
            fields[mask] = Field(np.dtype(bool), (self.length,), stacked=True)
        per_batch = inner.schema.per_batch or length is None
        self.schema = inner.schema.changing(
            fields,
            per_batch=per_batch,
            pads_to_longest=inner.schema.pads_to_longest or length is None,
        )

    def read(self, request: Request) -> Reading:
        own = {n: box for n, box in request.wanted.items() if n in (self._name, self._mask)}
        wanted = {name: box for name, box in request.wanted.items() if name not in own}
        if own:
            wanted[self._name] = LOOSE
        [batch] = yield Needs([(self.inputs[0], request.of(wanted))])
        if not own:
            return batch
        rows = self._ragged(batch.pop(self._name), request)
        width = int(rows.lengths.max(initial=0)) if self.length is None else self.length
        lengths = np.minimum(rows.lengths, width)
        for name, box in own.items():
            if name == self._name:
                batch[name] = box.cut(self._pad_rows(rows, lengths, width))
            else:
                batch[name] = box.cut(np.arange(width) < lengths[:, None])
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "pad" if wanted.keys() & {self._name, self._mask} else ""

    def parameters(self) -> object:
        return self._name, self.length, self._value, self._mask

    def _ragged(self, values: Any, request: Request) -> Ragged:
        if not len(values):
            field = self.schema.fields[self._name]
            return Ragged(no_dense_rows(field.shape[1:], field.dtype), np.zeros(1, np.int64))
        rows = as_ragged(values)
        if not isinstance(rows, Ragged):
            rows = as_ragged(from_rows(rows.tolist()))
        if not isinstance(rows, Ragged):
            raise self._later_axis_error(values, request)
        if not self._value.dtype.hasobject and as_array(rows.values).dtype.hasobject:
            message = "only the first axis is padded, and that is not the ragged one. Pad earlier."
            raise DataError(message, field=self._name)
        return rows

    def _later_axis_error(self, values: Values, request: Request) -> DataError:
        """The error for rows that differ on a later axis."""
        shapes = as_array(SHAPE.cut(values))
        odd = int((shapes[:, 1:] != shapes[0, 1:]).any(axis=1).argmax())
        message = (
            f"only the first axis is padded, but its shape is {tuple(shapes[odd].tolist())} and "
            f"another row's is {tuple(shapes[0].tolist())}. Transpose or pad it in .map."
        )
        return error_at(self.inputs[0], request, odd, self._name, message)

    def _pad_rows(self, rows: Ragged, lengths: Array, width: int) -> Array:
        flat = np.ascontiguousarray(as_array(rows.values))
        starts = rows.offsets[:-1]
        out = buffers.empty((len(rows), width, *flat.shape[1:]), flat.dtype)
        out[...] = self._value
        if flat.dtype.hasobject:
            out[np.arange(width) < lengths[:, None]] = flat[ranges(starts, lengths)]
        else:
            item = flat[:1].nbytes
            targets = address(out) + np.arange(len(rows)) * out[:1].nbytes
            kernels.copy.copy_ranges(address(flat) + starts * item, lengths * item, targets)
        return out
