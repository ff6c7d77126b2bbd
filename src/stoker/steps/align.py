"""Brings the fields of tables or streams into line, before they are chained, mixed or joined."""

from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import replace

from stoker.arrays import Array
from stoker.batch.box import Wanted
from stoker.batch.conversion import Conversion, Mismatch
from stoker.batch.dimensions import lined_up
from stoker.batch.field import Field
from stoker.batch.reconciling import reconcile
from stoker.errors import DataError
from stoker.query.step import Needs, Reading, Request, Step


class Align(Step):
    """Converts some fields.

    It has its input's depth, so that the draws of later steps do not depend on whether it is there.
    """

    is_rowwise = True

    def __init__(self, inner: Step, conversions: dict[str, Conversion]) -> None:
        self.inputs, self.schema, self._conversions = (inner,), inner.schema, conversions

    def read(self, request: Request) -> Reading:
        stored = {
            name: conversion.source_box(request.wanted[name])
            for name, conversion in self._conversions.items()
            if name in request.wanted
        }
        wanted = request.wanted | {name: box for name, (box, _) in stored.items()}
        [batch] = yield Needs([(self.inputs[0], request.of(wanted))])
        for name, (_, is_cut) in stored.items():
            batch[name] = self._conversions[name].finish(batch[name], request.wanted[name], is_cut)
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "brought into line" if wanted.keys() & self._conversions.keys() else ""

    def parameters(self) -> object:
        return {name: each.parameters() for name, each in self._conversions.items()}

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        return None if name in self._conversions else self.inputs[0].scaling(name)


def aligned(steps: Sequence[Step]) -> list[Step]:
    """Return the steps with one meaning for each field. A table without rows has no say in it."""
    filled = [number for number, step in enumerate(steps) if step.schema.length]
    schemas = [steps[number].schema for number in filled]
    conversions: list[dict[str, Conversion]] = [{} for _ in steps]
    dropped = set()
    for name in schemas[0].fields if schemas else ():
        if not all(name in schema.fields for schema in schemas):
            continue
        fields = [schema.fields[name] for schema in schemas]
        try:
            found = reconcile(name, fields, name_of=lambda number: f"table {filled[number]}")
        except DataError:
            # A hidden field, such as a partition key, must not keep tables from being chained.
            if not all(name in schema.hidden for schema in schemas):
                raise
            dropped.add(name)
        else:
            for number, conversion in zip(filled, found, strict=True):
                conversions[number][name] = conversion
    return [_converted(*pair, dropped) for pair in zip(steps, conversions, strict=True)]


def aligned_beside(left: Step, right: Step, names: Iterable[str]) -> Step:
    """Return `right`, with these fields in the order of `left` on each axis that both have.

    Axes of one name with other coordinates, such as a coarse grid and a fine one, are left alone.
    """
    axes = {
        dimension.name: (field, axis)
        for field in reversed(left.schema.fields.values())
        for axis, dimension in enumerate(field.dimensions)
        if dimension.coordinates is not None
    }
    for name in names:
        for axis, stored in enumerate(right.schema.fields[name].dimensions):
            field = right.schema.fields[name]
            if stored.name in axes and (model := _with_axis_of(field, axis, *axes[stored.name])):
                right = _converted(right, {name: reconcile(name, [model, field])[1]})
    return right


def _with_axis_of(field: Field, axis: int, other: Field, its_axis: int) -> Field | None:
    """Return the field with an axis of the other's, if that has the same points in a new order."""
    dimensions, shape = list(field.dimensions), list(field.shape)
    dimensions[axis], shape[axis] = other.dimensions[its_axis], other.shape[its_axis]
    model = replace(
        field, dimensions=tuple(dimensions), shape=tuple(shape), is_presumed=other.is_presumed
    )
    with suppress(Mismatch):
        return model if lined_up(model, Conversion(field)).picks else None
    return None


def with_common_units(left: Step, right: Step, on: tuple[str, str]) -> tuple[Step, Step]:
    """Return the steps with keys that count in one unit and, if they are times, from one date."""
    fields = [step.schema.field(name) for step, name in zip((left, right), on, strict=True)]
    if not all(field.units for field in fields):
        return left, right
    ours, theirs = reconcile(on[0], fields, name_of=("this table", "the other").__getitem__)
    return _converted(left, {on[0]: ours}), _converted(right, {on[1]: theirs})


def _converted(
    step: Step, conversions: dict[str, Conversion], dropped: Set[str] = frozenset()
) -> Step:
    """Add a step only if values change, so that `t = concat([t, more])` in a loop does not nest."""
    changing = {name: each for name, each in conversions.items() if each.changes}
    fields = step.schema.fields | {name: each.field for name, each in conversions.items()}
    is_same = all(field.meaning == step.schema.fields[n].meaning for n, field in fields.items())
    if is_same and not changing and not dropped:
        return step
    result = Align(step, changing) if changing else step.over(step.inputs)
    result.schema = replace(
        step.schema,
        fields={name: field for name, field in fields.items() if name not in dropped},
        hidden=step.schema.hidden - dropped,
        spans=step.schema.spans - dropped,
    )
    return result
