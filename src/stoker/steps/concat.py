"""`concat`: tables with the same fields, end to end."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, pairwise

import numpy as np

from stoker.arrays import DType, Ints, groups, offsets_of
from stoker.batch.box import Wanted
from stoker.batch.field import Field, unify
from stoker.batch.values import Ragged, Values, merge
from stoker.errors import DataError, listing
from stoker.query.runs import Runs
from stoker.query.shapes import fit
from stoker.query.step import Edges, Needs, Reading, Request, Schema, Step


class Concat(Step):
    """Sends each requested row to the input that holds it, and merges the results in order.

    It changes no value, as a ConcatDataset does not. Tables go through `aligned` first.
    """

    passes_boxes_on = True

    def __init__(self, steps: Sequence[Step]) -> None:
        # `t = concat([t, more])` in a loop must not nest, or reading would recurse as deep.
        self.inputs = tuple(chain(*(s.inputs if isinstance(s, Concat) else [s] for s in steps)))
        schemas = [step.schema for step in steps]
        first = schemas[0]
        for number, schema in enumerate(schemas):
            if set(schema.visible) != set(first.visible):
                raise DataError(
                    f"table {number} has the fields {listing(schema.visible)}, but table 0 has "
                    f"{listing(first.visible)}. Give them the same ones with .select."
                )
        if any(schema.pads_to_longest for schema in schemas):
            raise ValueError("padding to the longest row needs the whole batch: pad after concat")
        shared = [name for name in first.fields if all(name in s.fields for s in schemas)]
        # A hidden field, such as a partition key, must not keep tables from being chained.
        shared = [name for name in shared if name not in first.hidden or _agree(name, schemas)]
        lengths = [
            np.diff(s._offsets) if isinstance(s, Concat) else [s.schema.length] for s in steps
        ]
        self._offsets: Ints = offsets_of(np.concatenate(lengths))
        self.schema = reduce(Schema.beside, schemas).next(
            length=int(self._offsets[-1]),
            fields={name: _common_field(name, schemas) for name in shared},
            hidden=first.hidden & set(shared),
            spans=frozenset.intersection(*(schema.spans for schema in schemas)),
        )

    def read(self, request: Request) -> Reading:
        numbers = np.searchsorted(self._offsets, request.rows, "right") - 1
        # A request for no rows goes to the longest input, to get arrays of the right type.
        by_input = list(groups(numbers)) or [(int(np.diff(self._offsets).argmax()), numbers)]
        requests = []
        for number, positions in by_input:
            asked = request.subset(positions)
            requests.append((self.inputs[number], asked.at(asked.rows - self._offsets[number])))
        batches = yield Needs(requests)
        batch = {}
        for name, box in request.wanted.items():
            batch[name] = merge(
                [each[name] for each in batches], [positions for _, positions in by_input]
            )
            field = self.schema.fields[name]
            if field.dtype.kind in "SUV" and box.form not in ("shape", "encoded"):
                batch[name] = _widened(batch[name], field.dtype)
            shape = box.shape(field.shape)
            if box.form not in ("shape", "encoded") and box.span is None and None in shape:
                uncut = replace(box, axes=(), origins=None)
                batch[name] = fit(batch[name], uncut, self, request, name)
        return batch

    def describe(self, wanted: Wanted) -> str:
        return ""

    def parameters(self) -> object:
        return None

    def edges(self, kind: Edges) -> Ints:
        pairs = zip(self.inputs, self._offsets, strict=False)
        return np.concatenate([*(s.edges(kind)[:-1] + at for s, at in pairs), self._offsets[-1:]])

    def rows_behind(self, rows: Runs) -> list[Runs]:
        return [rows.within(start, stop) for start, stop in pairwise(self._offsets.tolist())]


def _agree(name: str, schemas: list[Schema]) -> bool:
    return all(schema.fields[name] == schemas[0].fields[name] for schema in schemas)


def _common_field(name: str, schemas: list[Schema]) -> Field:
    """The field that holds the rows of all. A table without rows has no say in it."""
    filled = {n: schema.fields[name] for n, schema in enumerate(schemas) if schema.length}
    first = min(filled, default=0)
    common = expected = schemas[first].fields[name]
    for number, field in filled.items():
        merged = unify(common, field)
        sizes = zip(common.shape, field.shape, strict=False)
        may_differ = any(each.guessed and each.ragged for each in (common, field))  # on any axis
        if merged is None or (
            any(a != b and None not in (a, b) for a, b in sizes) and not may_differ
        ):
            raise DataError(
                f"table {number} has {field} here, but table {first} has {expected}. Make them "
                "alike first, with .cast, .map, .pad or .crop.",
                field=name,
            )
        common = merged
    return common


def _widened(values: Values, dtype: DType) -> Values:
    """Strings and records in the common type, whichever tables they came from."""
    if isinstance(values, Ragged):
        return replace(values, values=_widened(values.values, dtype))
    if isinstance(values, np.ndarray) and values.dtype.kind == dtype.kind:
        # A guessed width may be less than that of these rows.
        is_wider = dtype.kind in "SU" and values.itemsize > dtype.itemsize
        return values if is_wider else values.astype(dtype, copy=False)
    return values
