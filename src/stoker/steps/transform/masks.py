"""Gives a transform's masks the values that their files hold, and checks their sizes."""

from collections.abc import Sequence

import numpy as np

from stoker.arrays import Ints
from stoker.batch.box import LOOSE
from stoker.batch.field import Decoding
from stoker.batch.values import Batch
from stoker.errors import BadItem
from stoker.media.image.decoding import ImageDecoder, mode_of
from stoker.query import plan
from stoker.query.step import Request, Step, rewritten
from stoker.steps.decode.step import Decode, decoded_too_early, decodes_of
from stoker.steps.map.step import Map
from stoker.steps.transform.encoded_images import holds_encoded_images


def with_stored_mask(step: Step, name: str, images: Sequence[str], given: Batch | None) -> Step:
    """Return a step whose field `name` holds classes and not colours, or raise `DataError`.

    `images` are the fields that it goes with.
    """
    field, decodes = step.schema.field(name), decodes_of(step, name)
    if mode_of(field) == "L":
        return _with_checked_grey(step, decodes, given)
    is_colours = mode_of(field) == "RGB"
    can_decode_again = is_colours and decodes and field.kind == "item"
    if can_decode_again or holds_encoded_images(step, name, given):
        # Pillow turns a TIFF as its tag says, so the mask of an image that it decodes must follow.
        turns = mode_of(step.schema.field(images[0])) in ("RGB", "L")
        return Decode(
            step, name, Decoding("image", {"mode": "stored", "turns_tiffs": turns}), given=given
        )
    if is_colours or _may_be_mapped_colours(step, name, len(images)):
        raise decoded_too_early(name)
    return step


def check_mask_sizes(sizes: Ints, image_sizes: Ints) -> None:
    """Raise `BadItem` for a mask that is not as large as its image."""
    for odd in np.flatnonzero((sizes != image_sizes).any(axis=1)).tolist():
        message = (
            f"this mask is {tuple(sizes[odd].tolist())}, but its image is "
            f"{tuple(image_sizes[odd].tolist())}. Check that they belong together, or start the "
            "transform with Resize((height, width))."
        )
        raise BadItem(message, odd)


def _may_be_mapped_colours(step: Step, name: str, images: int) -> bool:
    """A `map` forgets the mode of what it passes on, and may give it another name."""
    field = step.schema.field(name)
    if mode_of(field) or field.dtype != np.uint8 or field.shape[-3:-2] != (3,):
        return False
    if decodes := decodes_of(step, name):
        return any(map(_lacks_a_mode, decodes))
    mapped = (each.inputs[0] for each in step.walk() if isinstance(each, Map))
    return field.guessed and any(len(_unasked_colours(each)) > images for each in mapped)


def _unasked_colours(step: Step) -> list[str]:
    """Return the fields that are RGB only because no mode was given."""
    coloured = (name for name, field in step.schema.fields.items() if mode_of(field) == "RGB")
    return [n for n in coloured if any(map(_lacks_a_mode, decodes_of(step, n)))]


def _lacks_a_mode(step: Decode) -> bool:
    return isinstance(step.medium, ImageDecoder) and bool(step.medium.refuses)


def _with_checked_grey(step: Step, decodes: list[Decode], given: Batch | None) -> Step:
    """Grey is asked for where masks are saved in black and white. It must not merge classes."""
    strict = ImageDecoder("L", refuses=("values", "palette"))
    checked: dict[Step, Step] = {each: each.with_medium(strict) for each in decodes}
    for each in decodes:
        if each.schema.length and any(inner.is_sealed for inner in step.walk()):
            request = Request(np.array([0]), {each.name: LOOSE}, probe=True, given=given)
            plan.read(checked[each], request)  # a cache holds its rows, so the first must do
    return rewritten(step, lambda each: checked.get(each, each))
