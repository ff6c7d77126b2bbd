"""Calls transforms as Python, a sample at a time, with one draw for a row's fields and frames."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from stoker.batch import generators
from stoker.batch.nested import map_leaves
from stoker.batch.tensors import to_torch
from stoker.media.image.operations.registry import Composed, flattened, is_from_library, name_of
from stoker.media.image.pixels import as_kind
from stoker.steps.transform.boxes import box_count
from stoker.steps.transform.inputs import sizes_of
from stoker.steps.transform.labels import Roles, Sample, drops_boxes, with_roles
from stoker.steps.transform.stretches import RowContext
from stoker.usercode import local_generators
from stoker.usercode.libraries import is_trusted


def call_on_each(
    transforms: tuple[Any, ...], samples: Sequence[Sample], rows: RowContext, roles: Roles
) -> list[Sample]:
    """Take each sample through all the transforms before the next one."""
    results = []
    replay = None
    replays = rows.frames is not None or len(samples[0]) > 1
    # They are looked for in each batch that needs them, since a transform may make new ones.
    find_generators = cache(partial(local_generators.reached_by, transforms, is_skimmed=is_trusted))

    def new_replay() -> generators.Replay:
        return generators.Replay(find_generators())

    with generators.Replay.lock() if replays else nullcontext():
        for index, sample in enumerate(samples):
            try:
                if rows.frames is not None:
                    replay = replay if replay and rows.frames[index] else new_replay()
                    replay.rewind()
                if roles.masks or roles.boxes:
                    results.append(_call_on_all_fields(transforms, sample, roles))
                else:
                    results.append(_call_on_each_field(transforms, sample, new_replay))
            except Exception as error:
                rows.on_error(error, int(rows.positions[index]), sample[0])
                raise
    return results


def copied(*items: Any) -> Any:
    """A transform that copies images, so that the one before it may use its buffer again."""
    return map_leaves(_copy_of, items[0] if len(items) == 1 else items)


def passed_on(*items: Any) -> Any:
    """A last transform, after which masks and boxes have their types for the stages that follow."""
    return items


def _copy_of(item: Any) -> Any:
    from PIL import Image

    if isinstance(item, torch.Tensor):
        return item.clone()
    if isinstance(item, np.ndarray):
        return item.copy(order="K")
    return item.copy() if isinstance(item, Image.Image) else item


def _call_on_each_field(
    transforms: tuple[Any, ...], sample: Sample, new_replay: Callable[[], generators.Replay]
) -> Sample:
    if len(sample) == 1:
        return (Composed(transforms)(sample[0]),)
    replay = new_replay()
    found = []
    for item in sample:
        replay.rewind()
        found.append(Composed(transforms)(item))
    return tuple(found)


def _call_on_all_fields(transforms: tuple[Any, ...], sample: Sample, roles: Roles) -> Sample:
    before = sample
    for transform in flattened(Composed(transforms)):  # those of v1 take only one field
        before = sample = _marked(sample, before, roles)
        count = len(sample) - (0 if drops_boxes(transform) else roles.implied)
        made = _call_together(with_roles(transform, roles), sample[:count])
        if not isinstance(made, tuple | list) or len(made) != count:
            raise TypeError(f"a transform of {count} fields must return as many values")
        if count < len(sample) and not is_from_library(transform):
            roles.check_order(sample, tuple(made))
        sample = (*made, *sample[count:])
        if roles.labels or roles.instances:
            roles.check_counts(sample, box_count(sample[roles.boxes[0]]))
    return sample


def _marked(sample: Sample, before: Sample, roles: Roles) -> Sample:
    """Give each field its type for v2. `boxes[keep]` is a plain tensor, which passes for an image.

    Of several plain tensors v2 transforms only the first, and so leaves labels alone.
    """
    from torchvision import tv_tensors

    items = list(sample)
    for at, item in enumerate(sample):
        if at in roles.labels:
            is_numeric = isinstance(item, np.ndarray) and item.dtype.kind in "biuf"
            items[at] = to_torch(item) if is_numeric else item
        elif at in roles.masks and type(item) in (torch.Tensor, np.ndarray):
            items[at] = tv_tensors.Mask(item)
        elif at in roles.boxes and type(item) in (torch.Tensor, np.ndarray):
            size, form = sizes_of([items[0]])[0].tolist(), getattr(before[at], "format", "XYXY")
            boxes = item if len(item) else item.reshape(0, 4)
            items[at] = tv_tensors.BoundingBoxes(boxes, format=form, canvas_size=tuple(size))
        elif type(item) is torch.Tensor and sample is before:
            items[at] = as_kind(item, "image")
    return tuple(items)


def _call_together(transform: Any, sample: Sample) -> Any:
    try:
        return transform(*sample)
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        raise TypeError(
            f"{name_of(transform)} runs as Python here, and takes one image alone, so masks and "
            "boxes cannot follow it. If it only changes colours, give it a .transform of its own, "
            "without masks= and boxes=. Otherwise use a transform of torchvision's v2, or a "
            "function that takes and returns all the fields."
        ) from error
