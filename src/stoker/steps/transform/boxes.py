"""Checks the bounding boxes that go into a transform, and those that come out."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from stoker.arrays import Array
from stoker.batch.field import Field
from stoker.batch.values import Values, as_array
from stoker.errors import BadItem
from stoker.query.step import Schema


def check_boxes(values: Values) -> None:
    """Raise `BadItem` for a row that is neither empty nor boxes of four numbers."""
    for position, row in enumerate(as_array(values)):
        with suppress(TypeError, ValueError):
            if not len(row) or np.asarray(row, float).shape[-1] == 4:
                continue
        message = f"expected boxes of [x1, y1, x2, y2], found {row!r:.80}. Use .map first."
        raise BadItem(message, position)


def check_box_counts(
    name: str, before: Values, after: Array, schema: Schema, transformed: Collection[str]
) -> None:
    """Raise if boxes were dropped beside fields that may have an entry for each of them.

    It is no `DataError`, with which `on_error` would quietly leave such rows out.
    """
    for given, kept in zip(as_array(before), after, strict=True):
        if (count := np.size(given) // 4) == np.size(kept) // 4:
            continue
        for other in schema.visible:
            if other not in transformed and _may_have_entries(schema.fields[other], count):
                raise ValueError(
                    f"the transform changed the number of boxes in {name!r} from {count} to "
                    f"{np.size(kept) // 4}, so labels in {other!r} would no longer match "
                    "them. Leave out the part that drops boxes, such as SanitizeBoundingBoxes, and "
                    "drop them with their labels in a .map afterwards."
                )


def _may_have_entries(field: Field, count: int) -> bool:
    if field.kind == "item":
        return False
    may_vary = field.ragged or (field.guessed and bool(field.shape))
    return field.kind == "object" or may_vary or count in field.shape
