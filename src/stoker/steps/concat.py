"""`concat`: tables with the same fields, end to end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from stoker.arrays import Ints, groups, offsets_of
from stoker.batch.box import Wanted
from stoker.batch.field import Field, common_type
from stoker.batch.values import merge
from stoker.errors import DataError, listing
from stoker.steps.pad import pads_to_longest
from stoker.steps.shapes import fit
from stoker.steps.step import Edges, Needs, Reading, Request, Schema, Step


class Concat(Step):
    def __init__(self, steps: Sequence[Step]) -> None:
        self.inputs = tuple(steps)
        schemas = [step.schema for step in steps]
        first = schemas[0]
        for number, schema in enumerate(schemas):
            if set(schema.visible) != set(first.visible):
                raise DataError(
                    f"table {number} has the fields {listing(schema.visible)}, but table 0 has "
                    f"{listing(first.visible)}. Give them the same ones with .select."
                )
        if any(map(pads_to_longest, steps)):
            raise ValueError("padding to the longest row needs the whole batch: pad after concat")
        shared = [name for name in first.fields if all(name in s.fields for s in schemas)]
        self._offsets = offsets_of([schema.length for schema in schemas])
        self.schema = reduce(Schema.beside, schemas).next(
            length=int(self._offsets[-1]),
            fields={name: _common(name, [s.fields[name] for s in schemas]) for name in shared},
            hidden=first.hidden & set(shared),
            spans=frozenset.intersection(*(schema.spans for schema in schemas)),
        )

    def read(self, request: Request) -> Reading:
        labels = np.searchsorted(self._offsets, request.rows, "right") - 1
        shares = list(groups(labels)) or [(0, labels)]
        parts = []
        for number, places in shares:
            part = request.part(places)
            parts.append((self.inputs[number], part.at(part.rows - self._offsets[number])))
        batches = yield Needs(parts)
        batch = {}
        for name, box in request.wanted.items():
            batch[name] = merge([each[name] for each in batches], [places for _, places in shares])
            shape = box.shape(self.schema.fields[name].shape)
            if box.form not in ("shape", "encoded") and box.span is None and None in shape:
                batch[name] = fit(
                    batch[name], replace(box, axes=(), origins=None), self, request, name
                )
        return batch

    def describe(self, wanted: Wanted) -> str:
        return ""

    def recipe(self) -> object:
        return None

    def edges(self, kind: Edges) -> Ints:
        pairs = zip(self.inputs, self._offsets, strict=False)
        return np.concatenate([*(s.edges(kind)[:-1] + at for s, at in pairs), self._offsets[-1:]])


def _common(name: str, fields: list[Field]) -> Field:
    first = fields[0]
    for number, field in enumerate(fields):
        dtype = common_type(first.dtype, field.dtype)
        pairs = list(zip(first.shape, field.shape, strict=False))
        fits = all(a == b or None in (a, b) for a, b in pairs) and len(first.shape) == len(
            field.shape
        )
        if (
            dtype is None
            or not fits
            or {first.kind, field.kind} not in ({first.kind}, {"image", "array"})
        ):
            raise DataError(
                f"table {number} has {field} here, but table 0 has {fields[0]}. Make them alike "
                "first, with .map, .pad or .crop.",
                field=name,
            )
        shape = tuple(a if a == b else None for a, b in pairs)
        kind = first.kind if first.kind == field.kind else "array"
        guessed, stacked = first.guessed or field.guessed, first.stacked or field.stacked
        first = Field(dtype, shape, kind, guessed, first.optional or field.optional, stacked)
    return first
