"""`map`: the user's own function, from a dict to a dict."""

import copy
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, DType, casts_exactly, ints, spread
from stoker.batch import buffers, generators, keys
from stoker.batch.box import LOOSE, WHOLE, Wanted
from stoker.batch.field import Field, unify
from stoker.batch.meaning import Meaning
from stoker.batch.rows import field_of, for_batched_function, from_rows, to_rows, type_of
from stoker.batch.tensors import from_tensor
from stoker.batch.values import Batch, Blobs, Ragged, Values, as_array, objects, private
from stoker.errors import DataError, listing, no_such_field
from stoker.query import plan, probing
from stoker.query.probing import Probe
from stoker.query.randomness import generators_of
from stoker.query.repeat_check import RepeatCheck
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Step
from stoker.sources.segments import HIDDEN
from stoker.steps.map.passed_on import PassedOn, with_last_codes


class Map(Step):
    """Calls the user's function on each row or batch.

    The function is tried on a few rows at once, to learn its fields. In a stream, those rows come
    from the block `given`.
    """

    is_rowwise = True
    _check: RepeatCheck | None = None

    def __init__(
        self,
        inner: Step,
        function: Callable[..., Any],
        batched: bool,
        rng: bool,
        ragged: str | Collection[str] | None = None,
        given: Batch | None = None,
    ) -> None:
        self.inputs = (inner,)
        self.user_code, self._batched, self._rng = function, batched, rng
        self._ragged = [ragged] if isinstance(ragged, str) else ragged
        before = inner.schema
        self._given_fields = dict.fromkeys(before.visible, WHOLE if batched else LOOSE)
        self.schema = before.next()
        self._made: dict[str, Field] = {}
        with generators.preserve_rng_state(others=generators_of(self)):
            self._made = self._learn(given)
        if before.length:
            self._check_ragged()
        placing = (before.hidden | HIDDEN.keys()) & (before.fields.keys() - self._made.keys())
        self.schema = before.next(
            fields=self._made | {name: before.fields[name] for name in sorted(placing)},
            hidden=frozenset(placing),
            spans=frozenset(),
            python=True,
            per_batch=True,
            random=before.random or ("map(rng=True)" if rng else None),
        )

    def read(self, request: Request) -> Reading:
        others = {name: box for name, box in request.wanted.items() if name not in self._made}
        runs = len(others) < len(request.wanted)
        requests = [request.of(others), request.of(self._given_fields if runs else {})]
        batch, given = yield Needs([(self.inputs[0], each) for each in requests], python=runs)
        if runs:
            call = self._call if self._check is None else partial(self._check.run, self._call)
            made = call(given, request) if len(request.rows) else None
            if made is not None and made.keys() != self._made.keys():
                raise self._different_fields_error(request, 0, made, self._made)
            for name in request.wanted.keys() - others.keys():
                values = objects([]) if made is None else self._typed(made[name], name, request)
                batch[name] = fit(values, request.wanted[name], self, request, name)
        return batch

    def describe(self, wanted: Wanted) -> str:
        name = getattr(self.user_code, "__name__", type(self.user_code).__name__)
        return f"map({name}), in Python" if wanted.keys() & self._made.keys() else ""

    def parameters(self) -> object:
        return self.user_code, self._batched

    def for_cache(self) -> Step:
        step = copy.copy(self)
        step._check = RepeatCheck(self.user_code, ".map")
        return step

    def how_to_allow_shapes(self, name: str) -> str | None:
        if name not in self._made or self._made[name].ragged:
            return None
        return f"pass ragged=[{name!r}] to the .map that makes it"

    def _call(self, batch: Batch, request: Request) -> Batch:
        """Run the function on a batch, and return its results as columns."""
        count = len(request.rows)
        row_keys = request.keys_for(self) if self._rng else None
        if row_keys is not None and self._batched:
            row_keys = np.bitwise_xor.reduce(row_keys, keepdims=True)
        rngs = repeat(None) if row_keys is None else keys.generators(row_keys)
        batch = {name: batch[name] for name in self._given_fields}
        if (
            before := self.inputs[0].schema
        ).python:  # which may have returned objects that it keeps
            batch = {name: private(values, before.fields[name]) for name, values in batch.items()}
        if self._batched:
            lists = {name: for_batched_function(values) for name, values in batch.items()}
            result = self._apply(lists, next(rngs), request, 0)
            return {name: self._column(name, values, request) for name, values in result.items()}
        rows = [
            self._apply(row, next(rngs), request, position)
            for position, row in enumerate(to_rows(batch, count))
        ]
        for position, row in enumerate(rows):
            if row.keys() != rows[0].keys():
                raise self._different_fields_error(request, position, row, rows[0])
        return {name: self._from_rows(name, [row[name] for row in rows]) for name in rows[0]}

    def _from_rows(self, name: str, items: list[Any]) -> Values:
        """Objects stay as they are, also in a batch that has only arrays or numbers of them."""
        known = self._made.get(name)
        if known and known.kind == "object" and not known.shape:
            return objects(items)
        values = from_rows(items)
        if known and not known.dtype.hasobject and type_of(values).kind == "object":
            return from_rows([as_array(from_rows([item]))[0] for item in items])  # nested lists
        return values

    def _apply(
        self, argument: dict[str, Any], rng: Any, request: Request, position: int
    ) -> Mapping[str, Any]:
        """Call the function once, adding the row's file and number to any error."""
        try:
            result = self.user_code(argument) if rng is None else self.user_code(argument, rng)
        except Exception as error:
            error.add_note(plan.note_at(self.inputs[0], request, position, ".map", self._batched))
            # An iterator further up would take it for the end of the data.
            if isinstance(error, StopIteration):
                raise RuntimeError("the function in .map raised StopIteration") from error
            raise
        if not isinstance(result, Mapping):
            raise TypeError(f"the function in .map must return a dict, not {type(result).__name__}")
        return result

    def _column(self, name: str, values: Any, request: Request) -> Values:
        """Check what a batched function returned for one field, and copy it."""
        values = from_tensor(values) if isinstance(values, torch.Tensor) else values
        has_rows = isinstance(values, np.ndarray) and values.ndim > 0
        listed = has_rows or isinstance(values, list | tuple)
        if not listed or len(values) != len(request.rows):
            found = len(values) if listed else f"one {type(values).__name__}"
            message = f"expected {len(request.rows)} rows from the function in .map, found {found}."
            raise DataError(f"{message} It must keep the number of rows.", field=name)
        if isinstance(values, np.ndarray) and values.dtype != object:
            return buffers.copy(values)  # the function may use its array again
        return self._from_rows(name, list(values))

    def _different_fields_error(
        self, request: Request, position: int, found: Mapping[str, Any], expected: Mapping[str, Any]
    ) -> DataError:
        message = (
            f"the function in .map returned {listing(found)} here, and {listing(expected)} before. "
            "Return the same fields."
        )
        return plan.error_at(self.inputs[0], request, position, None, message)

    def _typed(self, values: Values, name: str, request: Request) -> Values:
        """Cast values to the field's learnt dtype, or raise if that would change them."""
        known = self._made[name]
        flat = values.values if isinstance(values, Ragged) else values
        found = type_of(values)
        if known.kind == "object":
            return values if found.kind == "object" else objects(as_array(values).tolist())
        if known.optional and known.kind == "text" and not known.shape and _is_text_or_none(values):
            return values
        if known.ragged and known.kind == "text" and not np.size(flat) and len(found.shape) == 1:
            return Ragged(objects([]), np.zeros(len(values) + 1, np.int64))  # not empty floats
        if len(known.shape) > 1 and found.shape == (0,):  # empty lists show no later axes
            return np.empty((len(values), 0, *(size or 0 for size in known.shape[1:])), known.dtype)
        if len(found.shape) == len(known.shape):
            if unify(Field(found.dtype), Field(known.dtype)):
                if found.kind == known.kind or not np.size(flat):
                    return values
            if isinstance(flat, np.ndarray) and _can_cast(flat, known.dtype):
                flat = flat.astype(known.dtype)
                return Ragged(flat, values.offsets) if isinstance(values, Ragged) else flat
        position = next(
            (n for n, row in enumerate(as_array(values)) if not _is_like(row, known)), 0
        )
        message = (
            f"the function in .map returned {found} here, but {known} for the first row. Have it "
            "return one type, for example with float(...) or np.asarray(..., dtype)."
        )
        raise plan.error_at(self.inputs[0], request, position, name, message)

    def _learn(self, given: Batch | None) -> dict[str, Field]:
        """The fields that the function makes: from rows of all lengths, or else from any one."""
        inner, probes = self.inputs[0], []
        if not inner.schema.length:
            return self._learn_without_rows()
        # A row may be bad, or be one that a later subset leaves out. It fails when it is read.
        with suppress(Exception):
            probes = probing.probes(inner, given)
        for probe in probes:
            with suppress(Exception):
                return self._with_varying_axes(self._probe_fields(probe, given), given)
        errors = []
        for row in range(min(inner.schema.length, probing.TRIES)):
            try:
                fields = self._probe_fields(probing.one_row(inner, row), given)
                return self._with_varying_axes(fields, given)
            except DataError as error:
                errors.append(error)
        raise errors[0]

    def _with_varying_axes(self, fields: dict[str, Field], given: Batch | None) -> dict[str, Field]:
        """Try more rows, to see on which later axes the fields named in `ragged=` vary."""
        names = [name for name in fields if name in (self._ragged or ()) and fields[name].shape[1:]]
        for row in spread(self.inputs[0].schema.length) if names else ():
            with suppress(Exception):
                seen = self._probe_fields(probing.one_row(self.inputs[0], row), given)
                for name in names:
                    sizes = zip(fields[name].shape, seen[name].shape, strict=True)
                    shape = tuple(a if a == b else None for a, b in sizes)
                    fields[name] = replace(fields[name], shape=shape)
        return fields

    def _probe_fields(self, probe: Probe, given: Batch | None) -> dict[str, Field]:
        """Run the function on a probe's rows, and return the fields of its result."""
        request = Request(probe.rows, self._given_fields, probe=True, given=given)
        before = self.inputs[0].schema.fields
        made, meanings = self._try(plan.read(self.inputs[0], request), request)
        if any(meaning.names for meaning in meanings.values()):
            with suppress(Exception):
                batch = with_last_codes(plan.read(self.inputs[0], request), before)
                again = self._try(batch, request)[1]
                meanings = {n: m for n, m in meanings.items() if n in again or not m.names}
        fields = {name: self._field(name, values, probe) for name, values in made.items()}
        fields |= {name: fields[name].meaning_as(meaning) for name, meaning in meanings.items()}
        # Empty lists show no type, and would be taken for floats.
        untyped = [name for name in made if fields[name].dtype == float and _is_empty(made[name])]
        if untyped and len(probe.rows) < len(more := probing.first_rows(self.inputs[0])):
            with suppress(Exception):
                wider = self._probe_fields(replace(probe, rows=np.union1d(more, probe.rows)), given)
                fields |= {name: wider[name] for name in untyped}
        return fields

    def _try(self, batch: Batch, request: Request) -> tuple[Batch, dict[str, Meaning]]:
        """Return the function's results, and the meanings of those that it only passes on."""
        step = copy.copy(self)
        step.user_code = watcher = PassedOn(self.user_code, self.inputs[0].schema.fields, batch)
        made = step._call(batch, request)
        return made, watcher.meanings(made)

    def _learn_without_rows(self) -> dict[str, Field]:
        """Learn the fields from a made-up row. If that fails, assume the input's fields."""
        inner = self.inputs[0]
        fields = {name: inner.schema.fields[name] for name in self._given_fields}
        with suppress(Exception), np.errstate(all="ignore"):
            blank = {name: _blank(field) for name, field in fields.items()}
            made, probe = self._call(blank, Request(ints([0]), {})), probing.one_row(inner, 0)
            fields = {name: self._field(name, values, probe) for name, values in made.items()}
        return fields

    def _field(self, name: str, values: Values, probe: Probe) -> Field:
        field = field_of(values)
        before = self.inputs[0].schema.fields.get(name)
        if before and len(before.shape) == len(field.shape) and not isinstance(values, Blobs):
            if name in probe.ragged:
                field = replace(field, shape=(None, *field.shape[1:]))
            if _is_empty(values) and before.kind != "item":  # empty lists show no type
                field = replace(before, shape=(None, *before.shape[1:]))
        if self._ragged is not None and field.shape and not field.dtype.hasobject:
            if name in self._ragged:
                field = replace(field, shape=(None, *field.shape[1:]))
            else:
                field = replace(field, shape=np.shape(as_array(values)[0]))
        if field.kind == "text":  # missing text in the input may well be passed on
            inputs = self.inputs[0].schema.fields.values()
            field = replace(field, optional=any(each.optional for each in inputs))
        return replace(field, guessed=True)

    def _check_ragged(self) -> None:
        for name in self._ragged or ():
            if name not in self._made:
                raise no_such_field(name, self._made)
            if not (field := self._made[name]).shape and field.kind != "object":
                message = f"the function in .map returns {field}, which has no length to vary."
                raise DataError(f"{message} Leave it out of ragged=.", field=name)


def _is_empty(values: Values) -> bool:
    return not np.size(values.values if isinstance(values, Ragged) else values)


def _is_text_or_none(values: Values) -> bool:
    return all(item is None or isinstance(item, str) for item in as_array(values))


def _can_cast(array: Array, dtype: DType) -> bool:
    """Return whether an array can be cast to `dtype` without loss.

    Floats never become ints, even if these ones could, since the next are likely not to.
    """
    if array.dtype == object or not array.size:
        return array.dtype != object
    kinds = array.dtype.kind + dtype.kind
    numbers = kinds == "ff" or (kinds[0] in "biu" and kinds[1] in "iuf")
    return numbers and casts_exactly(array, dtype)


def _blank(field: Field) -> Values:
    shape = (1, *(1 if size is None else size for size in field.shape))
    return np.full(shape, "", object) if field.kind == "text" else np.zeros(shape, field.dtype)


def _is_like(row: Any, known: Field) -> bool:
    found = field_of(from_rows([row]))
    if found.dtype.kind == "f" and known.dtype.kind in "biu":
        return bool(np.all(np.round(row) == row))
    same_axes = len(found.shape) == len(known.shape)
    return same_axes and found.dtype == known.dtype and found.kind == known.kind
