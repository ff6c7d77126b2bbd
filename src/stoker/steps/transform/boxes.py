"""Checks the boxes and labels that go into a transform, and those that come out."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.arrays import Array, ints
from stoker.batch import generators
from stoker.batch.box import LOOSE
from stoker.batch.field import Field
from stoker.batch.meaning import BOXES
from stoker.batch.values import Batch, Values, as_array
from stoker.errors import BadItem, DataError
from stoker.query import plan
from stoker.query.probing import TRIES
from stoker.query.step import Request, Schema, Step
from stoker.steps.transform.options import TransformOptions


def check_boxes(values: Values) -> None:
    """Raise `BadItem` for a row that is neither empty nor boxes of four numbers."""
    for position, row in enumerate(as_array(values)):
        with suppress(TypeError, ValueError):
            if not len(row) or np.asarray(row, float).shape[-1] == 4:
                continue
        message = f"expected boxes of [x1, y1, x2, y2], found {row!r:.80}. Use .map first."
        raise BadItem(message, position)


def labels_of(values: Values, boxes: Values) -> list[Any]:
    """Return a field's entries for each row, or raise `BadItem` unless it has one for each box."""
    rows = list(as_array(values))
    for position, (row, own) in enumerate(zip(rows, as_array(boxes), strict=True)):
        if _entries_in(row) != (count := box_count(own)):
            message = f"expected an entry for each of its {count} boxes, found {row!r:.80}."
            raise BadItem(
                f"{message} Correct the row, or leave this field out, also with .select.", position
            )
    return rows


def implied_labels(schema: Schema, options: TransformOptions) -> list[str]:
    """Return the fields that are not named, but that their source has declared as the boxes'."""
    declared = [
        n for n, f in schema.fields.items() if [d.name for d in f.dimensions[:1]] == [BOXES]
    ]
    is_one_of_them = len(options.boxes) == 1 and options.boxes[0] in declared
    return [name for name in declared if is_one_of_them and name not in options.names]


def unnamed_labels(
    step: Step, options: TransformOptions, transformed: list[str], given: Batch | None
) -> list[str]:
    """Return the other fields that may have an entry for each box.

    If the user has named some, only those count that do have that in the first rows.
    """
    fields = step.schema.fields
    others = [n for n in step.schema.visible if n not in transformed and _may_vary(fields[n])]
    rows = _first_rows(step, [*others, *options.boxes], given) if options.labels and others else []
    return [
        n for n in others if all(_entries_in(x[n]) == box_count(x[options.boxes[0]]) for x in rows)
    ]


def instance_masks(step: Step, options: TransformOptions, given: Batch | None) -> list[str]:
    """Return the masks with a plane for each box. One plane in all rows is a map of classes."""
    fields = {name: step.schema.fields[name] for name in options.masks}
    stacks = [n for n, f in fields.items() if len(f.shape) == 3 and not f.decoding]
    unsure = [
        n for n in stacks if fields[n].shape[0] and (fields[n].shape[0] != 1 or fields[n].guessed)
    ]
    rows = _first_rows(step, [*unsure, *options.boxes], given) if unsure else []
    alike = [n for n in unsure if all(len(x[n]) == box_count(x[options.boxes[0]]) for x in rows)]
    several = [name for name in alike if any(len(row[name]) != 1 for row in rows)]
    return [name for name in stacks if fields[name].shape[0] is None or name in several]


def _first_rows(step: Step, names: list[str], given: Batch | None) -> list[dict[str, Any]]:
    wanted, rows = dict.fromkeys(names, LOOSE), []
    for row in range(min(step.schema.length, TRIES)):
        with generators.preserve_rng_state(), suppress(DataError):
            batch = plan.read(step, Request(ints([row]), wanted, probe=True, given=given))
            rows.append({name: as_array(values)[0] for name, values in batch.items()})
    return rows


def check_box_counts(name: str, before: Values, after: Array, unnamed: dict[str, Field]) -> None:
    """Raise if boxes were dropped beside fields that may have an entry for each of them.

    It is no `DataError`, with which `on_error` would quietly leave such rows out.
    """
    for given, left in zip(as_array(before), after, strict=True) if unnamed else ():
        count, kept = box_count(given), box_count(left)
        for other, field in unnamed.items() if count != kept else ():
            if field.ragged or field.guessed or not field.shape or count in field.shape:
                raise ValueError(
                    f"the transform changed the number of boxes in {name!r} from {count} to "
                    f"{kept}, so labels in {other!r} would no longer match them. Name in labels= "
                    "all fields that have an entry for each box, or leave this one out with "
                    ".select."
                )


def box_count(boxes: Any) -> int:
    return math.prod(np.shape(boxes)) // 4


def _entries_in(row: Any) -> int | None:
    return len(row) if isinstance(row, list | tuple) or np.ndim(row) else None


def _may_vary(field: Field) -> bool:
    return field.kind != "item" and (field.kind == "object" or bool(field.shape))
