"""`pad`: rows of differing length, cut or filled to one."""

import math
import operator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, offsets_of, ranges
from stoker.batch import buffers
from stoker.batch.box import LOOSE, SHAPE, Box, Wanted
from stoker.batch.field import Field
from stoker.batch.rows import from_rows
from stoker.batch.values import ByBatch, Ragged, Values, as_array, as_ragged, no_dense_rows
from stoker.errors import DataError
from stoker.query.plan import error_at
from stoker.query.step import Needs, Reading, Request, Step

_LONGEST_TO_MEAN = 4  # a usual ratio in a batch of text, by which its size is estimated


class _Runs(NamedTuple):
    """The rows of a field as runs along the padded axis: one for each index into `leading` axes."""

    runs: Ragged
    leading: tuple[int, ...]
    lengths: Ints  # one for each row


class Pad(Step):
    """Cuts or pads one axis of some fields' rows, and can add a mask of the real items."""

    is_rowwise = True

    def __init__(
        self,
        inner: Step,
        values: dict[str, Array],
        length: int | None,
        mask: str | None,
        side: str = "right",
        multiple: int | None = None,
        axis: int = 0,
    ) -> None:
        self.inputs, self.values, self._mask, self.side = (inner,), values, mask, side
        self.length = None if length is None else operator.index(length)
        self.multiple = 1 if multiple is None else operator.index(multiple)
        self._check_arguments()
        fields = {}
        self.axes: dict[str, int] = {}
        for name in values:
            field = inner.schema.field(name)
            if not -len(field.shape) <= operator.index(axis) < len(field.shape):
                raise ValueError(f"rows of {name!r} are {field}, which has no axis {axis}")
            at = self.axes[name] = axis % len(field.shape)
            if field.rate and field.shape[-1] is None and field.shape[at] is not None:
                raise ValueError(
                    f"that would pad the channels of {name!r}. For time, pass axis=-1."
                )
            kind = field.kind if field.dtype.hasobject else "array"
            shape = (*field.shape[:at], self.length, *field.shape[at + 1 :])
            fields[name] = replace(field, shape=shape, kind=kind, stacked=True)
            fields[name] = fields[name].with_measured_size(field.size * _LONGEST_TO_MEAN)
        if mask is not None:
            fields[mask] = Field(np.dtype(bool), (self.length,), stacked=True)
        self.schema = inner.schema.changing(
            fields,
            per_batch=inner.schema.per_batch or length is None,
            pads_to_longest=inner.schema.pads_to_longest or length is None,
        )

    def read(self, request: Request) -> Reading:
        wanted = {name: box for name, box in request.wanted.items() if name != self._mask}
        has_mask = len(wanted) < len(request.wanted)
        names = [name for name in self.values if has_mask or name in wanted]
        [batch] = yield Needs([(self.inputs[0], request.of(wanted | dict.fromkeys(names, LOOSE)))])
        # Only the longest row makes one batch differ from another.
        cuts = request.cuts if self.length is None and request.cuts else [0, len(request.rows)]
        columns = {name: self._runs(batch.pop(name), name, request) for name in names}
        if self._mask is not None and has_mask:
            self._check_aligned(columns, request)
            lengths = columns[names[0]].lengths
            ones = np.ones(lengths.max(initial=0), bool)
            arrays = self._pad_rows(ones, np.zeros_like(lengths), lengths, cuts, np.array(False))
            batch[self._mask] = _joined(arrays, cuts, request.wanted[self._mask])
        for name in columns.keys() & wanted.keys():
            runs, leading, _ = columns[name]
            flat, count = np.ascontiguousarray(as_array(runs.values)), math.prod(leading)
            run_cuts = [cut * count for cut in cuts]
            arrays = self._pad_rows(
                flat, runs.offsets[:-1], runs.lengths, run_cuts, self.values[name]
            )
            if leading:
                pairs = zip(arrays, np.diff(cuts).tolist(), strict=True)
                arrays = [array.reshape(rows, *leading, *array.shape[1:]) for array, rows in pairs]
            batch[name] = _joined(arrays, cuts, wanted[name])
        return batch

    def padded_field(self, name: str) -> str | None:
        """Return the input field whose lengths a padded field or the mask shows."""
        if name == self._mask:
            return next(iter(self.values))
        return name if name in self.values else None

    def takes_many_batches(self) -> bool:
        fields = self.inputs[0].schema.fields
        return not any(fields[name].stacked and fields[name].ragged for name in self.values)

    def describe(self, wanted: Wanted) -> str:
        return "pad" if wanted.keys() & {*self.values, self._mask} else ""

    def parameters(self) -> object:
        return self.values, self.length, self._mask, self.side, self.multiple, self.axes

    def _check_arguments(self) -> None:
        for name, number in (("length", self.length), ("multiple", self.multiple)):
            if number is not None and number < 1:
                raise ValueError(f"{name} must be positive or None, not {number}")
        if self.length and self.length % self.multiple:
            raise ValueError(f"length={self.length} is not a multiple of {self.multiple}")
        if self.side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {self.side!r}")
        if self._mask in self.inputs[0].schema.visible:
            raise ValueError(
                f"the mask would replace the field {self._mask!r}: give it another name"
            )

    def _runs(self, values: Values, name: str, request: Request) -> _Runs:
        field, axis = self.schema.fields[name], self.axes[name]
        if not axis:
            runs = self._ragged(values, name, request)
            return _Runs(runs, (), runs.lengths)
        rows = [np.asarray(row) for row in as_array(values)]
        first = rows[0].shape if rows else tuple(size or 0 for size in field.shape)
        leading, trailing = first[:axis], first[axis + 1 :]
        if any((row.shape[:axis], row.shape[axis + 1 :]) != (leading, trailing) for row in rows):
            raise self._other_axis_error(values, name, request)
        lengths = ints([row.shape[axis] for row in rows])
        offsets = offsets_of(np.repeat(lengths, math.prod(leading)))
        flat = buffers.empty((int(offsets[-1]), *trailing), rows[0].dtype if rows else field.dtype)
        if rows:
            np.concatenate([row.ravel() for row in rows], out=flat.reshape(-1))
        return _Runs(Ragged(flat, offsets), leading, lengths)

    def _ragged(self, values: Any, name: str, request: Request) -> Ragged:
        field = self.schema.fields[name]
        if not len(values):
            return Ragged(no_dense_rows(field.shape[1:], field.dtype), np.zeros(1, np.int64))
        rows = as_ragged(values)
        if not isinstance(rows, Ragged):
            rows = as_ragged(from_rows(rows.tolist()))
        if not isinstance(rows, Ragged):
            raise self._other_axis_error(values, name, request)
        if not field.dtype.hasobject and as_array(rows.values).dtype.hasobject:
            message = "only the first axis is padded, and that is not the ragged one. Pad earlier."
            raise DataError(message, field=name)
        return rows

    def _other_axis_error(self, values: Values, name: str, request: Request) -> DataError:
        """The error for rows that differ on an axis that is not padded."""
        shapes, axis = as_array(SHAPE.cut(values)), self.axes[name]
        others = np.delete(shapes, axis, axis=1)
        odd = int((others != others[0]).any(axis=1).argmax())
        message = (
            f"only axis {axis} is padded, but its shape is {tuple(shapes[odd].tolist())} and "
            f"another row's is {tuple(shapes[0].tolist())}. Pass the axis= on which they differ, "
            "or pad it in .map."
        )
        return error_at(self.inputs[0], request, odd, name, message)

    def _check_aligned(self, columns: dict[str, _Runs], request: Request) -> None:
        first, *others = columns
        for name in others:
            ours, theirs = (
                np.minimum(columns[n].lengths, self.length or 2**62) for n in (first, name)
            )
            if len(odd := np.flatnonzero(ours != theirs)):
                message = (
                    f"its length is not that of {first!r}, so one mask cannot serve both. Pad each "
                    "with a mask of its own."
                )
                raise error_at(self.inputs[0], request, int(odd[0]), name, message)

    def _pad_rows(
        self, flat: Array, starts: Ints, lengths: Ints, cuts: list[int], value: Array
    ) -> list[Array]:
        """Return an array for each batch, with the items of `flat` that its rows have.

        The batches share one buffer and one call of a kernel. A call for each batch would spend
        more time handing the GIL from thread to thread than copying.
        """
        counts = np.diff(cuts)
        if self.length is not None or not len(lengths):
            widths = np.full(len(counts), self.length or 0)
        else:
            longest = np.maximum.reduceat(lengths, cuts[:-1])
            widths = -(-longest // self.multiple) * self.multiple
        row_widths = np.repeat(widths, counts)
        lengths, offsets = np.minimum(lengths, row_widths), offsets_of(row_widths)
        gaps, is_left = row_widths - lengths, self.side == "left"
        positions = offsets[:-1] + gaps if is_left else offsets[:-1]
        is_full = len(flat) == offsets[-1] and not gaps.any() and np.array_equal(starts, positions)
        out = flat if is_full else buffers.empty((int(offsets[-1]), *flat.shape[1:]), flat.dtype)
        if flat.dtype.hasobject and not is_full:
            out[...] = value
            out[ranges(positions, lengths)] = flat[ranges(starts, lengths)]
        elif not is_full:
            filler, item = (
                np.full((widths.max(), *flat.shape[1:]), value, flat.dtype),
                out[:1].nbytes,
            )
            gap_positions = offsets[:-1] if is_left else offsets[:-1] + lengths
            sources = np.stack(
                [address(flat) + starts * item, np.full_like(gaps, address(filler))], 1
            )
            sizes, targets = np.stack([lengths, gaps], 1), np.stack([positions, gap_positions], 1)
            kernels.io.copy.copy_ranges(
                sources.ravel(), sizes.ravel() * item, address(out) + targets.ravel() * item
            )
        batches = zip(
            pairwise(offsets[cuts].tolist()), counts.tolist(), widths.tolist(), strict=True
        )
        return [out[a:b].reshape(count, width, *flat.shape[1:]) for (a, b), count, width in batches]


def _joined(arrays: list[Array], cuts: list[int], box: Box) -> Any:
    if len(arrays) == 1:
        return box.cut(arrays[0])
    batches = (
        box.for_rows(slice(*rows)).cut(array)
        for array, rows in zip(arrays, pairwise(cuts), strict=True)
    )
    return ByBatch(dict(zip(cuts, map(as_array, batches), strict=False)))
