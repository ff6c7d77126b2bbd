"""What `stoker info` says of a table's media and classes."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.errors import BadItem, DataError, listing
from stoker.media.encoded import EncodedItems
from stoker.query import plan
from stoker.query.step import Step
from stoker.steps.decode.encoded_fields import ENCODED
from stoker.steps.decode.step import decodes_of
from stoker.table.chain import last_step
from stoker.table.table import Table

_SAMPLED_ITEMS = 200
_SHOWN = 8


def counts(table: Table) -> dict[str, Any]:
    """Counts the rows of each class, and what the headers say in a sample of the items."""
    found: dict[str, Any] = {}
    for name, field in table.fields.items():
        if field.names and not field.shape:
            codes = Counter(field.places_in_names(table[name][:]).tolist())
            names = [*map(str, field.names), "missing"]
            found[name] = {"classes": {names[code]: n for code, n in sorted(codes.items())}}
        elif field.kind == "item" and len(table):
            found[name] = _of_items(last_step(table), name)
    return found


def describe(found: dict[str, Any], table: Table) -> list[str]:
    lines = []
    for name, kinds in found.items():
        for kind, tally in kinds.items():
            if isinstance(tally, list):
                least, median, most = (f"{value:,.6g}" for value in tally)
                lines.append(f"{name}: {least} to {most} {kind}, {median} at the median")
                continue
            decoding = table.fields[name].decoding
            noun = "images" if decoding and decoding.medium == "image" else "files"
            sample = "" if kind == "classes" else f" among {sum(tally.values()):,} {noun}"
            shown = (f"{value} ({count:,})" for value, count in Counter(tally).most_common())
            lines.append(f"{name}: {len(tally):,} {kind}{sample}: {listing(shown, _SHOWN)}")
    return lines


def _of_items(step: Step, name: str) -> dict[str, Any]:
    """Reads the headers of evenly spaced items. Numbers give their least, median and most."""
    length, medium = step.schema.length, decodes_of(step, name)[0].medium
    rows = np.linspace(0, length - 1, min(length, _SAMPLED_ITEMS)).astype(np.int64)
    items = EncodedItems.of(plan.read_field(step, name, rows, ENCODED))
    described = []
    for position in np.arange(len(items))[:, None]:
        with suppress(BadItem, DataError):
            described.append(medium.describe(items.take(position).first()))
    found: dict[str, Any] = {}
    for kind in described[0] if described else ["sizes"]:
        values: list[Any] = [each[kind] for each in described]
        if values and not isinstance(values[0], str):
            found[kind] = np.quantile(values, [0, 0.5, 1]).tolist()
        else:
            found[kind] = dict(Counter(values + ["unreadable"] * (len(items) - len(values))))
    return found
