"""Gives rows that may differ in shape the form that was asked for, whatever rows were drawn."""

from dataclasses import replace

import numpy as np

from stoker.batch.box import Box
from stoker.batch.values import Blobs, Ragged, Values, as_array, as_ragged, no_dense_rows
from stoker.query.plan import error_at
from stoker.query.step import Request, Step

UNEVEN_WINDOW = "the rows of its window differ in shape. Crop or pad them before .window."


def fit(values: Values, box: Box, step: Step, request: Request, name: str) -> Values:
    """Cut a box out of whole rows of the field `name`, and return them in the box's form."""
    return in_form(box.cut(values), box, step, request, name)


def in_form(values: Values, box: Box, step: Step, request: Request, name: str) -> Values:
    """Return rows that are cut already as `Ragged` if their field is, and else stacked.

    Rows that do not stack are an error for a "dense" box, and stay apart for the others.
    """
    field = step.schema.fields[name]
    if box.form == "shape" or field.dtype.hasobject or isinstance(values, Blobs):
        return values
    if isinstance(values, np.ndarray) and values.dtype == object and values.ndim > 1:
        return values  # windows of ragged rows
    if None in box.shape(field.shape) and not field.stacked:
        return as_ragged(values)
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values
    rows = as_array(values)
    shapes = [np.shape(row) for row in rows]
    if len(set(shapes)) == 1:
        return np.stack(rows.tolist())
    if not len(rows):
        return no_dense_rows(box.shape(field.shape), field.dtype)
    if box.form != "dense":
        return values if isinstance(values, Ragged) else rows
    odd = next(position for position, shape in enumerate(shapes) if shape != shapes[0])
    later_axes_agree = len({shape[1:] for shape in shapes}) == 1
    if field.kind == "item" or field.stacked:
        remedies = ["Give them one size with Resize or RandomResizedCrop in .transform"]
    elif later_axes_agree:
        remedies = [f"Use .pad({name!r})"]
    else:
        remedies = ["Give them one shape with .crop, in .map or with Resize in .transform"]
    remedies += filter(None, [step.how_to_allow_shapes(name)])
    message = f"its shape is {shapes[odd]}, but another row of the batch has {shapes[0]}."
    message += f" {', '.join(remedies)}, or pass a collate_fn."
    raise error_at(step, request, odd, name, message)


def decoded(box: Box) -> Box:
    """The same box, but with no items left encoded."""
    return replace(box, form="loose") if box.form == "encoded" else box
