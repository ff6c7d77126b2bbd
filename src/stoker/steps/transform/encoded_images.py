"""Tells a field of paths or encoded images from one of pixels."""

import numpy as np

from stoker.batch import generators
from stoker.batch.box import LOOSE
from stoker.batch.values import Batch
from stoker.errors import DataError
from stoker.media.image.converted import SIGNATURES, is_image_data
from stoker.media.image.decoding import BYTES
from stoker.query import plan
from stoker.query.probing import TRIES
from stoker.query.step import Request, Step
from stoker.steps.decode.clips import Clips
from stoker.steps.decode.encoded_fields import can_hold_items


def holds_encoded_images(step: Step, name: str, given: Batch | None) -> bool:
    """Whether a field that is to be transformed must be decoded first.

    Runs of bytes with one length look like any array, so the first rows decide.
    """
    field = step.schema.field(name)
    if not can_hold_items(field) or (field.kind == "array" and field.dtype.hasobject):
        return False
    if (
        field.kind in ("bytes", "text")
        or field.dtype.kind in "SV"
        or (field.dtype, field.shape) == (BYTES, (None,))
    ):
        return True
    for row in range(min(step.schema.length, TRIES) if len(field.shape) < 3 else 0):
        try:
            with generators.preserve_rng_state():
                request = Request(np.array([row]), {name: LOOSE}, probe=True, given=given)
                values = plan.read(step, request)[name]
        except DataError:
            continue
        axes = len(field.shape) - (field.dtype == np.uint8)
        for item in Clips.apart(values, axes)[0][:1]:
            if field.dtype != np.uint8:
                return isinstance(item, bytes | str) or (isinstance(item, dict) and "bytes" in item)
            data = np.ascontiguousarray(item)
            if data[:4].tobytes().startswith(SIGNATURES) and is_image_data(data):
                return True
        if step.schema.python or len(field.shape) > 1:  # not worth more calls, or likely pixels
            break
    return False
