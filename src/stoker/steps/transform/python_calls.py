"""Calls transforms as Python, a sample at a time, with one draw for a row's fields and frames."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from stoker.batch import generators
from stoker.batch.nested import map_leaves
from stoker.media.image.operations.registry import Composed, flattened, name_of
from stoker.media.image.pixels import as_kind, form_of
from stoker.steps.transform.stretches import RowContext
from stoker.usercode import local_generators
from stoker.usercode.libraries import is_trusted

Sample = tuple[Any, ...]  # a Python object for each field


def call_on_each(
    transforms: tuple[Any, ...], samples: Sequence[Sample], rows: RowContext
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
                results.append(_call_with_one_draw(transforms, sample, new_replay))
            except Exception as error:
                rows.on_error(error, int(rows.positions[index]), sample[0])
                raise
    return results


def copied(*items: Any) -> Any:
    """A transform that copies images, so that the one before it may use its buffer again."""
    return map_leaves(_copy_of, items[0] if len(items) == 1 else items)


def _copy_of(item: Any) -> Any:
    from PIL import Image

    if isinstance(item, torch.Tensor):
        return item.clone()
    if isinstance(item, np.ndarray):
        return item.copy(order="K")
    return item.copy() if isinstance(item, Image.Image) else item


def _call_with_one_draw(
    transforms: tuple[Any, ...], sample: Sample, new_replay: Callable[[], generators.Replay]
) -> Sample:
    """Call transforms on several fields: on all at once if they can take that, or else on each."""
    if len(sample) == 1:
        return (Composed(transforms)(sample[0]),)
    kinds = [form and form.kind for form in map(form_of, sample)]
    if {"mask", "boxes"} & set(kinds):
        # Of several plain tensors, v2 would transform only the first.
        results = tuple(as_kind(x, "image") if type(x) is torch.Tensor else x for x in sample)
        for transform in flattened(Composed(transforms)):  # those of v1 take only one field
            results = _call_together(transform, results)
            if not isinstance(results, tuple | list) or len(results) != len(sample):
                raise TypeError(f"a transform of {len(sample)} fields must return as many values")
        return tuple(results)
    replay = new_replay()
    found = []
    for item in sample:
        replay.rewind()
        found.append(Composed(transforms)(item))
    return tuple(found)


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
