"""Learns which fields the function in a `map` makes, by trying it on a few rows."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import ints, spread
from stoker.batch.box import Wanted
from stoker.batch.field import Field
from stoker.batch.meaning import Meaning
from stoker.batch.rows import field_of
from stoker.batch.values import Batch, Blobs, Ragged, Values, as_array
from stoker.errors import DataError
from stoker.query import plan, probing
from stoker.query.probing import Probe
from stoker.query.step import Request, Step
from stoker.steps.map.passed_on import PassedOn, with_last_codes

UserFunction = Callable[..., Any]


@dataclass(frozen=True)
class FieldLearner:
    """Tries `function` on the `wanted` fields of `inner`. In a stream, its rows are in `block`."""

    inner: Step
    wanted: Wanted
    block: Batch | None
    function: UserFunction
    call: Callable[[UserFunction, Batch, Request], Batch]  # runs a function as the step would
    ragged: Collection[str] | None  # the fields that the user says vary in shape

    def learn(self) -> dict[str, Field]:
        """The fields that the function makes: from rows of all lengths, or else from any one."""
        inner = self.inner
        if not inner.schema.length:
            return self._learn_without_rows()
        probes = []
        # A row may be bad, or be one that a later subset leaves out. It fails when it is read.
        with suppress(Exception):
            probes = probing.probes(inner, self.block)
        for probe in probes:
            with suppress(Exception):
                return self._with_varying_axes(self._probe_fields(probe))
        errors = []
        for row in range(min(inner.schema.length, probing.TRIES)):
            try:
                fields = self._probe_fields(probing.one_row(inner, row))
                return self._with_varying_axes(fields)
            except DataError as error:
                errors.append(error)
        raise errors[0]

    def _with_varying_axes(self, fields: dict[str, Field]) -> dict[str, Field]:
        """Try more rows, to see on which later axes the fields named in `ragged=` vary."""
        names = [name for name in fields if name in (self.ragged or ()) and fields[name].shape[1:]]
        for row in spread(self.inner.schema.length) if names else ():
            with suppress(Exception):
                seen = self._probe_fields(probing.one_row(self.inner, row))
                for name in names:
                    sizes = zip(fields[name].shape, seen[name].shape, strict=True)
                    shape = tuple(a if a == b else None for a, b in sizes)
                    fields[name] = replace(fields[name], shape=shape)
        return fields

    def _probe_fields(self, probe: Probe) -> dict[str, Field]:
        """Run the function on a probe's rows, and return the fields of its result."""
        request = Request(probe.rows, self.wanted, probe=True, given=self.block)
        before = self.inner.schema.fields
        made, meanings = self._try(plan.read(self.inner, request), request)
        if any(meaning.names for meaning in meanings.values()):
            with suppress(Exception):
                batch = with_last_codes(plan.read(self.inner, request), before)
                again = self._try(batch, request)[1]
                meanings = {n: m for n, m in meanings.items() if n in again or not m.names}
        fields = {name: self._field(name, values, probe) for name, values in made.items()}
        fields |= {name: fields[name].meaning_as(meaning) for name, meaning in meanings.items()}
        # Empty lists show no type, and would be taken for floats.
        untyped = [name for name in made if fields[name].dtype == float and _is_empty(made[name])]
        if untyped and len(probe.rows) < len(more := probing.first_rows(self.inner)):
            with suppress(Exception):
                wider = self._probe_fields(replace(probe, rows=np.union1d(more, probe.rows)))
                fields |= {name: wider[name] for name in untyped}
        return fields

    def _try(self, batch: Batch, request: Request) -> tuple[Batch, dict[str, Meaning]]:
        """Return the function's results, and the meanings of those that it only passes on."""
        watcher = PassedOn(self.function, self.inner.schema.fields, batch)
        made = self.call(watcher, batch, request)
        return made, watcher.meanings(made)

    def _learn_without_rows(self) -> dict[str, Field]:
        """Learn the fields from a made-up row. If that fails, assume the input's fields."""
        inner = self.inner
        fields = {name: inner.schema.fields[name] for name in self.wanted}
        with suppress(Exception), np.errstate(all="ignore"):
            blank = {name: _blank(field) for name, field in fields.items()}
            made = self.call(self.function, blank, Request(ints([0]), {}))
            probe = probing.one_row(inner, 0)
            fields = {name: self._field(name, values, probe) for name, values in made.items()}
        return fields

    def _field(self, name: str, values: Values, probe: Probe) -> Field:
        field = field_of(values)
        before = self.inner.schema.fields.get(name)
        if before and len(before.shape) == len(field.shape) and not isinstance(values, Blobs):
            if name in probe.ragged:
                varying = (*field.shape[:-1], None) if before.rate else (None, *field.shape[1:])
                field = replace(field, shape=varying)
            if _is_empty(values) and before.kind != "item":  # empty lists show no type
                field = replace(before, shape=(None, *before.shape[1:]))
        if self.ragged is not None and field.shape and not field.dtype.hasobject:
            if name in self.ragged:
                field = replace(field, shape=(None, *field.shape[1:]))
            else:
                field = replace(field, shape=np.shape(as_array(values)[0]))
        if field.kind == "text":  # missing text in the input may well be passed on
            inputs = self.inner.schema.fields.values()
            field = replace(field, optional=any(each.optional for each in inputs))
        return replace(field, guessed=True)


def _is_empty(values: Values) -> bool:
    return not np.size(values.values if isinstance(values, Ragged) else values)


def _blank(field: Field) -> Values:
    shape = (1, *(1 if size is None else size for size in field.shape))
    return np.full(shape, "", object) if field.kind == "text" else np.zeros(shape, field.dtype)
