"""Brings the fields of tables or streams into line, before their rows are chained or mixed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from stoker.arrays import Array
from stoker.batch.box import Wanted
from stoker.batch.conversion import Conversion
from stoker.batch.reconciling import reconcile
from stoker.errors import DataError
from stoker.steps.step import Needs, Reading, Request, Step


class Align(Step):
    """Converts some fields, and leaves out the hidden ones in `dropped`.

    It has its input's depth, so that the draws of later steps do not depend on whether it is there.
    """

    is_rowwise = True

    def __init__(self, inner: Step, conversions: dict[str, Conversion], dropped: set[str]) -> None:
        self.inputs, self._conversions = (inner,), conversions
        fields = inner.schema.fields | {name: each.field for name, each in conversions.items()}
        self.schema = replace(
            inner.schema,
            fields={name: field for name, field in fields.items() if name not in dropped},
            hidden=inner.schema.hidden - dropped,
            spans=inner.schema.spans - dropped,
        )

    def read(self, request: Request) -> Reading:
        own = {
            name: conversion.source_box(request.wanted[name])
            for name, conversion in self._conversions.items()
            if name in request.wanted
        }
        wanted = request.wanted | {name: box for name, (box, _) in own.items()}
        [batch] = yield Needs([(self.inputs[0], request.of(wanted))])
        for name, (_, is_cut) in own.items():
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
        fields, found = [schema.fields[name] for schema in schemas], None
        # A hidden field, such as a partition key, must not keep tables from being chained.
        with suppress(*[DataError] * (name in schemas[0].hidden)):
            found = reconcile(name, fields, place=lambda n: f"table {filled[n]}")
        if found is None:
            dropped.add(name)
        for number, field, conversion in zip(filled, fields, found or (), strict=False):
            if conversion.changes or conversion.field.meaning != field.meaning:
                conversions[number][name] = conversion
    pairs = zip(steps, conversions, strict=True)
    return [Align(step, own, dropped) if own or dropped else step for step, own in pairs]
