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
            fields={name: _common(name, schemas) for name in shared},
            hidden=first.hidden & set(shared),
            spans=frozenset.intersection(*(schema.spans for schema in schemas)),
        )

    def read(self, request: Request) -> Reading:
        labels = np.searchsorted(self._offsets, request.rows, "right") - 1
        shares = list(groups(labels)) or [(int(np.diff(self._offsets).argmax()), labels)]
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
                uncut = replace(box, axes=(), origins=None)
                batch[name] = fit(batch[name], uncut, self, request, name)
        return batch

    def describe(self, wanted: Wanted) -> str:
        return ""

    def recipe(self) -> object:
        return None

    def edges(self, kind: Edges) -> Ints:
        pairs = zip(self.inputs, self._offsets, strict=False)
        return np.concatenate([*(s.edges(kind)[:-1] + at for s, at in pairs), self._offsets[-1:]])


def _common(name: str, schemas: list[Schema]) -> Field:
    """The field that holds the rows of all. A table without rows has no say in it."""
    filled = {n: schema.fields[name] for n, schema in enumerate(schemas) if schema.length}
    first = min(filled, default=0)
    common = expected = schemas[first].fields[name]
    for number, field in filled.items():
        merged = _merged(common, field)
        if merged is None:
            raise DataError(
                f"table {number} has {field} here, but table {first} has {expected}. Make them "
                "alike first, with .map, .pad or .crop.",
                field=name,
            )
        common = merged
    return common


def _merged(first: Field, second: Field) -> Field | None:
    dtype = common_type(first.dtype, second.dtype)
    if dtype is None or len(first.shape) != len(second.shape):
        return None
    sizes = list(zip(first.shape, second.shape, strict=True))
    if any(a != b and None not in (a, b) for a, b in sizes):
        return None
    if first.kind != second.kind and {first.kind, second.kind} != {"image", "array"}:
        return None
    return Field(
        dtype,
        shape=tuple(a if a == b else None for a, b in sizes),
        kind=first.kind if first.kind == second.kind else "array",
        guessed=first.guessed or second.guessed,
        optional=first.optional or second.optional,
        stacked=first.stacked or second.stacked,
    )
