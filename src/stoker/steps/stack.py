"""`stack`: several fields become one. Plain columns are laid out as a matrix once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, casts_exactly, slices
from stoker.batch import buffers
from stoker.batch.box import LOOSE, WHOLE, Box, Wanted
from stoker.batch.casting import convert_into, parse_dtype
from stoker.batch.field import Field
from stoker.batch.values import Batch, Values, as_array, objects
from stoker.errors import BadItem, DataError
from stoker.query import plan
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Step
from stoker.runtime.kept import Kept
from stoker.sources.arrays import Arrays, SegmentArrays
from stoker.sources.layouts import InMemory
from stoker.sources.lazy_arrays import Chunks, LazyArrays

_WIDEST_COLUMN = 256  # bytes of a row, above which a field is gathered quickly enough by itself
_LEAST_CHUNK = 1 << 23  # bytes of the matrix that are filled together
_MOST_READ = 1 << 26  # bytes that are read at a time to fill it
_TILE = 1 << 19  # bytes that are transposed at a time, so that they stay in the CPU's cache


@dataclass
class _Matrix:
    """The stacked field for all rows, which is filled chunk by chunk as rows are asked for."""

    lazy: LazyArrays
    source: Arrays  # reads from `lazy`
    edges: Ints  # of the chunks
    has_failed: bool = False


class StackFields(Step):
    """Replaces the fields `names` by one field, which has them along a new first axis.

    Gathering a shuffled batch from narrow columns misses the CPU's cache for every value. So if the
    input gives the same values each time and the matrix fits the budget, it is kept.
    """

    is_rowwise = True

    def __init__(
        self, inner: Step, name: str, names: Sequence[str], dtype: Any, is_stream: bool
    ) -> None:
        self.inputs, self._name, self._names = (inner,), name, tuple(names)
        before = inner.schema
        if name in before.visible and name not in names:
            raise ValueError(f"the stack would replace the field {name!r}: give it another name")
        self._exact = dtype is None
        self._field = _stacked_field({n: before.field(n) for n in names}, len(names), dtype)
        repeatable = not (before.python or before.random or before.overlaps or before.per_batch)
        narrow = not self._field.ragged and 0 < self._field.size <= _WIDEST_COLUMN * len(names)
        may_keep = repeatable and narrow and not is_stream
        self._kept = Kept[_Matrix](self._field.size * before.length, allowed=may_keep)
        # Hidden fields, such as `_row`, stay within reach.
        gone = set(names) - before.hidden
        self.schema = before.next(
            fields={n: f for n, f in before.fields.items() if n not in gone} | {name: self._field},
            hidden=before.hidden - {name},
            spans=before.spans - gone - {name} | ({name} if may_keep else set()),
        )

    def read(self, request: Request) -> Reading:
        inner, box = self.inputs[0], request.wanted.get(self._name)
        others = {name: each for name, each in request.wanted.items() if name != self._name}
        if box is None:
            [batch] = yield Needs([(inner, request.of(others))])
            return batch
        if matrix := self._matrix_for(request):
            [batch] = yield Needs([(inner, request.of(others))], reads_directly=True)
            return batch | {self._name: self._from_matrix(matrix, request, box)}
        columns = self._columns_request(request, box)
        if box.span is None and not others.keys() & columns.wanted.keys():
            # One request, so that the user's code runs once.
            [batch] = yield Needs([(inner, request.of(others | columns.wanted))])
            found = {name: batch.pop(name) for name in columns.wanted}
        else:
            batch, found = yield Needs([(inner, request.of(others)), (inner, columns)])
        return batch | {self._name: self._from_columns(found, columns, box)}

    def describe(self, wanted: Wanted) -> str:
        if self._name not in wanted:
            return ""
        kept = self._kept.would_fit()
        return f"stack of {len(self._names)} fields" + ", laid out once and kept" * kept

    def parameters(self) -> object:
        return self._name, self._names, self._exact

    def how_to_allow_shapes(self, name: str) -> str | None:
        return "use .pad before .stack" if name == self._name else super().how_to_allow_shapes(name)

    def for_one_pass(self) -> Step:
        step = self.over(self.inputs)
        step._kept = Kept(0, allowed=False)
        return step

    def _matrix_for(self, request: Request) -> _Matrix | None:
        # A loader may give this step another input, which runs a transform in Python.
        if request.probe or not len(request.rows) or self.inputs[0].schema.python:
            return None
        matrix = self._kept.get(self._allocate)
        return None if matrix is None or matrix.has_failed else matrix

    def _columns_request(self, request: Request, box: Box) -> Request:
        """Return the request for all columns of these rows, or of the spans that start at them."""
        wanted = dict.fromkeys(self._names, WHOLE)
        if box.span is None:
            return request.of(dict.fromkeys(wanted, LOOSE) if self._field.guessed else wanted)
        rows = (request.rows[:, None] + np.arange(box.span)).ravel()
        return Request(rows, wanted, probe=request.probe)

    def _from_columns(self, columns: Batch, request: Request, box: Box) -> Values:
        arrays = [as_array(columns[name]) for name in self._names]
        if any(array.ndim < len(self._field.shape) for array in arrays):  # rows differ in shape
            rows = objects(
                self._stacked([row[None] for row in items], request.subset(np.array([position])))[0]
                for position, items in enumerate(zip(*arrays, strict=True))
            )
            return fit(rows, box, self, request, self._name)
        out = self._stacked(arrays, request)
        return box.cut(out if box.span is None else out.reshape(-1, box.span, *out.shape[1:]))

    def _stacked(self, arrays: list[Array], request: Request) -> Array:
        count, *shape = arrays[0].shape
        out = buffers.empty((count, len(arrays), *shape), self._field.dtype)
        self._stack_into(out, self._names, dict(zip(self._names, arrays, strict=True)), request)
        return out

    def _stack_into(self, out: Array, names: Sequence[str], batch: Batch, request: Request) -> None:
        """Convert the columns `names` of a batch, and write them along axis 1 of `out`."""
        columns = [as_array(batch[name]) for name in names]
        for name, column in zip(names, columns, strict=True):
            self._check(name, column, out, request)
        for section in slices(len(out), max(_TILE // max(out[:1].nbytes, 1), 1024)):
            tile = np.empty((len(names), *out[section, 0].shape), out.dtype)
            for name, column, target in zip(names, columns, tile, strict=True):
                try:
                    convert_into(target, column[section])
                except BadItem as error:
                    position = section.start + error.position
                    raise plan.error_at(
                        self.inputs[0], request, position, name, str(error)
                    ) from None
            out[section] = tile.swapaxes(0, 1)

    def _check(self, name: str, column: Array, out: Array, request: Request) -> None:
        if column.shape[1:] != out.shape[2:]:
            message = (
                f"its shape is {column.shape[1:]}, but {self._names[0]!r} has {out.shape[2:]}."
            )
            raise plan.error_at(self.inputs[0], request, 0, name, f"{message} Pad them alike.")
        # NumPy's common type of int64 and a float is float64, which rounds large ints.
        may_round = self._exact and column.dtype.kind in "iu" and out.dtype.kind in "fc"
        if may_round and column.itemsize == 8 and not casts_exactly(column, np.dtype(float)):
            position = next(n for n, row in enumerate(column) if not casts_exactly(row, out.dtype))
            message = (
                f"{out.dtype} would round {column[position]}. Pass dtype= if that is all right."
            )
            raise plan.error_at(self.inputs[0], request, position, name, message)

    def _allocate(self) -> _Matrix:
        length, field = self.schema.length, self._field
        # Its chunks are made of whole chunks of the input, so that none is decoded twice.
        inner = self.inputs[0].edges("chunks")
        firsts = np.unique(inner // max(_LEAST_CHUNK // field.size, 1), return_index=True)[1]
        edges = np.union1d(inner[firsts], [length])
        shapes = np.array([(length, *field.shape)], np.int64)
        lazy = LazyArrays(shapes, field.dtype, [len(edges) - 1], f"Stacking {self._name}")
        source = Arrays([SegmentArrays("", {self._name: InMemory(lazy.arrays[0])})], 0)
        return _Matrix(lazy, source, edges)

    def _from_matrix(self, matrix: _Matrix, request: Request, box: Box) -> Values:
        if not matrix.lazy.is_filled:
            columns = self._columns_request(request, box)
            numbers = np.unique(np.searchsorted(matrix.edges, columns.rows, "right") - 1)
            needed = [Chunks(0, one) for one in numbers[:, None]]
            try:
                matrix.lazy.fill(needed, partial(self._load, matrix))
            except DataError:  # a bad row must fail only the batches that hold it
                matrix.has_failed = True
                return self._from_columns(plan.read(self.inputs[0], columns), columns, box)
        return matrix.source.read(request.rows, {self._name: box})[self._name]

    def _load(self, matrix: _Matrix, chunks: Chunks) -> None:
        for number in chunks.numbers.tolist():
            start, stop = matrix.edges[number : number + 2].tolist()
            rows = np.arange(start, stop)
            out = matrix.lazy.arrays[0][start:stop]
            for columns in slices(len(self._names), _MOST_READ // out[:, 0].nbytes):
                names = self._names[columns]
                request = Request(rows, dict.fromkeys(names, WHOLE))
                batch = plan.read(self.inputs[0], request)
                self._stack_into(out[:, columns], names, batch, request)


def _stacked_field(fields: dict[str, Field], count: int, dtype: Any) -> Field:
    if not fields:
        raise ValueError("there are no fields to stack: name at least one")
    [(first_name, first), *_] = fields.items()
    for name, field in fields.items():
        # Booleans with gaps are Python objects, and codes such as 007 are text.
        is_text = field.kind == "text" and (dtype is None or parse_dtype(dtype) != np.bool_)
        convertible = is_text or field.kind == "object" or field.dtype.kind in "Mm"
        is_number = field.dtype.kind in "biufc" or field.dtype.isbuiltin == 2
        if not is_number and (dtype is None or not convertible):
            remedy = "Convert it first, with .lookup or .cast."
            remedy += " If it spells numbers, pass dtype=." * is_text
            raise DataError(f"expected numbers to stack, found {field}. {remedy}", field=name)
        if field.shape != first.shape or (field.ragged and not field.stacked):
            message = (
                f"expected rows of one fixed shape, found {field}, and {first} in {first_name!r}."
            )
            raise DataError(f"{message} Pad, crop or select them to one.", field=name)
    dtypes = {field.dtype for field in fields.values()}
    common = np.result_type(*dtypes) if dtype is None else parse_dtype(dtype)
    guessed = bool(first.shape) and any(field.guessed for field in fields.values())
    members = {name: field.meaning for name, field in fields.items() if field.names or field.units}
    shared = first.dimensions * all(f.dimensions == first.dimensions for f in fields.values())
    field = Field(common, first.shape, guessed=guessed, stacked=first.stacked, dimensions=shared)
    return replace(field.with_leading_axes((count,)), members=members or None)
