"""`select`: keeps, renames and slices fields, and reaches into compound types and records."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch import buffers
from stoker.batch.box import LOOSE, Axis, Box, Wanted
from stoker.batch.field import Field
from stoker.batch.indexing import index_rows, indexed_dimensions, indexed_shape, parse_axes
from stoker.batch.values import Ragged, Values, map_items, objects, private, take
from stoker.errors import BadItem, no_such_field
from stoker.formats.options import holder
from stoker.query.plan import error_at
from stoker.query.shapes import decoded, fit
from stoker.query.step import Needs, Reading, Request, Schema, Step
from stoker.sources.segments import HIDDEN

_POSITION_FIELDS = {*HIDDEN, "_origin"}


@dataclass(frozen=True)
class _Pick:
    """Says how to get one output field from the input field `name`.

    `members` is the path into a record. `axes` is the index as a box. If it cannot be one, `index`
    is applied to each row, which has `ndim` axes.
    """

    name: str
    members: tuple[str, ...] = ()
    axes: tuple[Axis, ...] = ()
    index: Any = None
    ndim: int = 0

    @property
    def plain(self) -> bool:
        return not self.members and not self.axes and self.index is None

    def cut(self, values: Values) -> Values:
        """Apply the index to whole rows."""
        if self.index is None:
            return Box(self.axes).cut(values)
        return index_rows(values, self.index, self.ndim)


class Select(Step):
    """Keeps, renames and slices fields, passing slices on to its input where it can."""

    is_rowwise = True

    def __init__(self, inner: Step, chosen: Any) -> None:
        self.inputs = (inner,)
        schema = inner.schema
        self._picks: dict[str, _Pick] = {}
        fields = {}
        for new, old in _name_pairs(chosen, schema):
            name, index = old if isinstance(old, tuple) else (old, ...)
            self._picks[new], fields[new] = _resolve(inner, name, index)
        # `_index` and its kind stay within reach, whether or not they were shown before.
        hidden = {
            n for n in schema.fields if n in schema.hidden or n in _POSITION_FIELDS
        } - fields.keys()
        for name in sorted(hidden):
            self._picks[name], fields[name] = _Pick(name), schema.fields[name]
        spans = frozenset(
            new
            for new, pick in self._picks.items()
            if pick.name in schema.spans and pick.index is None and not pick.members
        )
        self.schema = schema.next(fields=fields, hidden=frozenset(hidden), spans=spans)

    def read(self, request: Request) -> Reading:
        inner = self.inputs[0]
        sources = [self._picks[name].name for name in request.wanted]
        rounds: list[Wanted] = [{}]  # a request has one box for a field, so there may be several
        reads = {}
        for name, box in request.wanted.items():
            pick = self._picks[name]
            # The user's code must run once, so a field with several uses is then read whole.
            shared = inner.schema.python and sources.count(pick.name) > 1
            input_box = None if shared else self._input_box(pick, box)
            number, used_before = _add_to_round(rounds, pick.name, input_box or LOOSE)
            reads[name] = number, used_before, input_box
        batches = yield Needs([(inner, request.of(wanted)) for wanted in rounds])
        batch = {}
        for name, box in request.wanted.items():
            pick = self._picks[name]
            number, used_before, input_box = reads[name]
            values = batches[number][pick.name]
            if used_before and not pick.members:
                values = take(values, np.arange(len(values)))
            try:
                for member in pick.members:
                    values = _member_of(member, values)
                if used_before:
                    values = private(values, self.schema.fields[name])
                if input_box is None:
                    values = fit(pick.cut(values), box, self, request, name)
            except BadItem as error:
                raise error_at(self, request, error.position, name, str(error)) from None
            batch[name] = values
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "" if all(self._picks[name].plain for name in wanted) else "select"

    def parameters(self) -> object:
        return [(new, *vars(pick).values()) for new, pick in self._picks.items()]

    def renames(self, name: str) -> bool:
        """Whether it gives an input field under another name."""
        return any(pick.name == name != new for new, pick in self._picks.items())

    def fields_behind(self, name: str) -> list[tuple[Step, str]]:
        """There is none behind a field that is only a part of another."""
        pick = self._picks.get(name, _Pick(name))
        return super().fields_behind(pick.name) if pick.plain else []

    def takes_boxes(self, name: str) -> bool:
        pick = self._picks[name]
        is_passed_on = pick.index is None and self.inputs[0].takes_boxes(pick.name)
        return is_passed_on or not self.schema.fields[name].guessed

    def how_to_allow_shapes(self, name: str) -> str | None:
        pick, inner = self._picks[name], self.inputs[0]
        # The options make the first axis ragged, which helps only if that axis is kept.
        keeps_first = pick.plain or (pick.index and isinstance(pick.index[0], slice))
        return inner.how_to_allow_shapes(pick.name) if keeps_first else None

    def takes_many_batches(self) -> bool:
        picks = self._picks.values()
        are_distinct = len({pick.name for pick in picks}) == len(picks)
        only_renames = are_distinct and all(pick.plain for pick in picks)
        return only_renames or super().takes_many_batches()

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        pick = self._picks[name]
        alone = sum(other.name == pick.name for other in self._picks.values()) == 1
        return self.inputs[0].scaling(pick.name) if pick.plain and alone else None

    def _input_box(self, pick: _Pick, box: Box) -> Box | None:
        """The box to ask of the input, if that leaves only members to be taken."""
        if pick.plain:
            return box
        outer = self.inputs[0].schema.fields[pick.name]
        axes = max(len(pick.axes), len(box.axes))
        inside = outer.kind == "object" or axes > len(outer.shape) or box.form == "shape"
        if pick.index is not None or (pick.members and inside):
            return None
        box = decoded(replace(box, batch_axis=0) if pick.members else box)
        return box.within(pick.axes) if pick.axes else box


def _member_of(member: str, records: Values) -> Values:
    if isinstance(records, Ragged):
        return map_items(partial(_member_of, member), records)
    if records.dtype.names:
        return buffers.copy(records[member])
    for position, row in enumerate(records):
        if not isinstance(row, np.ndarray) and not (isinstance(row, Mapping) and member in row):
            message = f"expected a record with {member!r}, found {row!r:.80}. Use .map instead."
            raise BadItem(message, position)
    return objects(row[member] for row in records)


def _add_to_round(rounds: list[Wanted], name: str, box: Box) -> tuple[int, bool]:
    """Add a read to the first round that can take it. Gives which, and whether it was there."""
    for number, wanted in enumerate(rounds):
        there = name in wanted
        if not there or _same_box(wanted[name], box):
            wanted[name] = box
            return number, there
    rounds.append({name: box})
    return len(rounds) - 1, False


def _same_box(first: Box, second: Box) -> bool:
    if first.origins is not second.origins:
        return False
    return vars(first) | {"origins": None} == vars(second) | {"origins": None}


def _name_pairs(chosen: Any, schema: Schema) -> Iterable[tuple[str, Any]]:
    """Each new name, with the old name or the `(name, index)` that it stands for."""
    if isinstance(chosen, Mapping):
        chosen = [... if new is ... else {new: old} for new, old in chosen.items()]
    for item in [chosen] if isinstance(chosen, str) or chosen is ... else chosen:
        if item is ...:
            yield from ((name, name) for name in schema.visible)
        else:
            yield from item.items() if isinstance(item, Mapping) else [(item, item)]


def _resolve(inner: Step, name: str, index: Any) -> tuple[_Pick, Field]:
    """How to get `name[index]`, where `name` may be a path like "a/b", and the field it makes."""
    schema = inner.schema
    outer = holder(name, [*schema.visible, *sorted(schema.hidden)])
    members = tuple(name[len(outer) :].split("/")[1:])
    field = schema.fields[outer]
    for depth, member in enumerate(members):
        if field.dtype.names and member in field.dtype.names:
            dtype = field.dtype[member]
            kind: Any = "text" if dtype.base == object else "array"
            field = Field(dtype.base, (*field.shape, *dtype.shape), kind, field.guessed)
        elif field.kind != "object":
            prefix = "/".join([outer, *members[:depth]])
            known = [f"{prefix}/{each}" for each in field.dtype.names or ()]
            raise no_such_field(name, known or [prefix])
        else:
            field = field.meaning_as(field.member(member))
    if index is ...:
        return _Pick(outer, members), field
    try:
        axes = parse_axes(index, field.shape)
    except IndexError:
        if not (field.guessed and field.ragged):
            raise
        field = replace(field, shape=(None,) * len(field.shape))  # other rows may be larger
        axes = parse_axes(index, field.shape)
    by_row = _Pick(outer, members, index=np.index_exp[index], ndim=len(field.shape))
    if axes is None:
        shape, dimensions = indexed_shape(field.shape, index), indexed_dimensions(field, index)
        return by_row, replace(field, shape=shape, dimensions=dimensions)
    return (_Pick(outer, members, axes) if inner.takes_boxes(outer) else by_row), field.cut(axes)
