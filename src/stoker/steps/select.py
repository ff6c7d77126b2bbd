"""`select`: keeps, renames and slices fields, and reaches into compound types and records."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch import buffers
from stoker.batch.box import LOOSE, Axis, Box, Wanted, parse_axes
from stoker.batch.field import Field
from stoker.batch.values import Ragged, Values, as_array, as_ragged, objects, take
from stoker.errors import no_such_field
from stoker.formats.options import holder
from stoker.steps.plan import error_at
from stoker.steps.shapes import fit
from stoker.steps.step import Needs, Reading, Request, Schema, Step


@dataclass(frozen=True)
class _Pick:
    """`axes` is the index as a box. If it cannot be one, `index` is applied to each row."""

    name: str
    members: tuple[str, ...] = ()
    axes: tuple[Axis, ...] = ()
    index: Any = None

    @property
    def plain(self) -> bool:
        return not self.members and not self.axes and self.index is None


class Select(Step):
    def __init__(self, inner: Step, chosen: Any) -> None:
        self.inputs = (inner,)
        schema, self._picks, fields = inner.schema, {}, {}
        for new, old in _pairs(chosen, schema):
            name, index = old if isinstance(old, tuple) else (old, ...)
            self._picks[new], fields[new] = _resolve(schema, name, index)
        # `_index` and its kind stay within reach, whether or not they were shown before.
        placing = {n for n in schema.fields if n in schema.hidden or n in _PLACING} - fields.keys()
        for name in sorted(placing):
            self._picks[name], fields[name] = _Pick(name), schema.fields[name]
        spans = frozenset(
            new
            for new, pick in self._picks.items()
            if pick.name in schema.spans and pick.index is None and not pick.members
        )
        self.schema = schema.next(fields=fields, hidden=frozenset(placing), spans=spans)

    def read(self, request: Request) -> Reading:
        inner = self.inputs[0]
        sources = [self._picks[name].name for name in request.wanted]
        rounds: list[Wanted] = [{}]
        routes = {}
        for name, box in request.wanted.items():
            pick = self._picks[name]
            # The user's code must run once, so a field with several uses is then read whole.
            shared = inner.schema.python and sources.count(pick.name) > 1
            pushed = None if shared else self._pushed(pick, box)
            asked = pushed or LOOSE
            fitting = (
                n for n, part in enumerate(rounds) if _same(part.get(pick.name, asked), asked)
            )
            if (number := next(fitting, len(rounds))) == len(rounds):
                rounds.append({})
            routes[name] = number, pushed is not None, pick.name in rounds[number]
            rounds[number][pick.name] = asked
        batches = yield Needs([(inner, request.of(wanted)) for wanted in rounds])
        batch = {}
        for name, box in request.wanted.items():
            pick, (number, done, again) = self._picks[name], routes[name]
            values = batches[number][pick.name]
            if again and not pick.members:
                values = take(values, np.arange(len(values)))
            for member in pick.members:
                values = self._member(values, member, request, name)
            if not done:
                values = Box(pick.axes).cut(values)
                if pick.index is not None:
                    values = as_ragged(
                        objects(np.array(np.asarray(row)[pick.index]) for row in as_array(values))
                    )
                values = fit(values, box, self, request, name)
            batch[name] = values
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "" if all(self._picks[name].plain for name in wanted) else "select"

    def recipe(self) -> object:
        return [(new, *vars(pick).values()) for new, pick in self._picks.items()]

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        pick = self._picks[name]
        alone = sum(other.name == pick.name for other in self._picks.values()) == 1
        return self.inputs[0].scaling(pick.name) if pick.plain and alone else None

    def _pushed(self, pick: _Pick, box: Box) -> Box | None:
        """The box to ask of the input, if that leaves only members to be taken."""
        if pick.plain:
            return box
        outer = self.inputs[0].schema.fields[pick.name]
        axes = max(len(pick.axes), len(box.axes))
        inside = outer.kind == "object" or axes > len(outer.shape) or box.form == "shape"
        if pick.index is not None or (pick.members and inside):
            return None
        box = replace(box, batch_axis=0) if pick.members else box
        box = replace(box, form="loose") if box.form == "encoded" else box
        return box.within(pick.axes) if pick.axes else box

    def _member(self, values: Values, member: str, request: Request, name: str) -> Values:
        if isinstance(values, Ragged):
            return Ragged(self._member(values.values, member, request, name), values.offsets)
        if values.dtype.names:
            return buffers.copy(values[member])
        for place, row in enumerate(values):
            if not isinstance(row, np.ndarray) and not (isinstance(row, Mapping) and member in row):
                message = f"expected a record with {member!r}, found {row!r:.80}. Use .map instead."
                raise error_at(self, request, place, name, message)
        return objects(row[member] for row in values)


_PLACING = ("_index", "_row", "_segment", "_file", "_stem", "_origin")


def _same(first: Box, second: Box) -> bool:
    bare = ({**vars(box), "origins": None} for box in (first, second))
    return first is second or (next(bare) == next(bare) and first.origins is second.origins)


def _pairs(chosen: Any, schema: Schema) -> Iterable[tuple[str, Any]]:
    if isinstance(chosen, Mapping):
        chosen = [... if new is ... else {new: old} for new, old in chosen.items()]
    for item in [chosen] if isinstance(chosen, str) or chosen is ... else chosen:
        if item is ...:
            yield from ((name, name) for name in schema.visible)
        else:
            yield from item.items() if isinstance(item, Mapping) else [(item, item)]


def _resolve(schema: Schema, name: str, index: Any) -> tuple[_Pick, Field]:
    outer = holder(name, [*schema.visible, *sorted(schema.hidden)])
    field, members = schema.fields[outer], tuple(name[len(outer) :].split("/")[1:])
    for depth, member in enumerate(members):
        if field.dtype.names and member in field.dtype.names:
            dtype = field.dtype[member]
            kind: Any = "text" if dtype.base == object else "array"
            field = Field(dtype.base, (*field.shape, *dtype.shape), kind, field.guessed)
        elif field.kind != "object":
            prefix = "/".join([outer, *members[:depth]])
            raise no_such_field(
                name, [f"{prefix}/{m}" for m in field.dtype.names or ()] or [prefix]
            )
    if index is ...:
        return _Pick(outer, members), field
    axes = parse_axes(index, field.shape)
    if axes is not None:
        return _Pick(outer, members, axes), replace(field, shape=Box(axes).shape(field.shape))
    # An axis that depends on a ragged one differs between two made-up rows.
    made_up = ([size if n is None else n for n in field.shape] for size in (10_007, 7))
    shapes = []
    for sizes in made_up:
        try:
            shapes.append(np.broadcast_to(0, sizes)[index].shape)
        except IndexError:
            if not shapes:
                raise
    sliced = any(
        isinstance(part, slice) for part in (index if isinstance(index, tuple) else [index])
    )
    shape = [a if a == b else None for a, b in zip(shapes[0], shapes[-1], strict=True)]
    if sliced and shape and None not in shape:
        shape[0] = None
    return _Pick(outer, members, index=index), replace(field, shape=tuple(shape))
