"""Gives a transform's masks the values that their files hold, however they were opened."""

import numpy as np

from stoker.batch.box import LOOSE
from stoker.batch.values import Batch
from stoker.images.decoding import ImageDecoder
from stoker.steps import plan
from stoker.steps.decode import Decode, decoded_too_early, decodes_of, holds_encoded_images
from stoker.steps.step import Request, Step, rewritten


def with_stored_mask(step: Step, name: str, given: Batch | None) -> Step:
    """Return a step whose field `name` holds classes and not colours, or raise `DataError`."""
    field, decodes = step.schema.field(name), decodes_of(step, name)
    if field.mode == "L":
        return _with_checked_grey(step, decodes, given)
    is_colours = field.mode == "RGB"
    if (is_colours and decodes and field.kind == "image") or holds_encoded_images(
        step, name, given
    ):
        return Decode(step, ImageDecoder(name, "stored"), given=given)
    # A `map` forgets the mode, also of what it only passes on.
    is_passed_on = field.dtype == np.uint8 and field.shape[-3:-2] == (3,)
    if is_colours or (is_passed_on and any(each.decoder.refuses for each in decodes)):
        raise decoded_too_early(name)
    return step


def _with_checked_grey(step: Step, decodes: list[Decode], given: Batch | None) -> Step:
    """Grey is asked for where masks are saved in black and white. It must not merge classes."""
    checked: dict[Step, Step] = {each: each.refusing(("values", "palette")) for each in decodes}
    for each in decodes:
        if each.schema.length and any(part.is_sealed for part in step.walk()):
            request = Request(np.array([0]), {each.decoder.name: LOOSE}, probe=True, given=given)
            plan.read(checked[each], request)  # a cache holds its rows, so the first must do
    return rewritten(step, lambda part: checked.get(part, part))
