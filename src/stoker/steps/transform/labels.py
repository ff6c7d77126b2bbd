"""Keeps the labels and masks of objects in step with their boxes, when a transform drops some."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.arrays import Ints
from stoker.media.image.operations.registry import is_from_library

Sample = tuple[Any, ...]  # a Python object for each field


@dataclass(frozen=True)
class Roles:
    """The positions in a sample of what follows its images.

    `instances` are the masks that may have a plane for each box. The last labels may be `implied`
    by their source. The user has not named those, so their own code is not given them.
    """

    masks: tuple[int, ...] = ()
    boxes: tuple[int, ...] = ()
    labels: tuple[int, ...] = ()
    instances: tuple[int, ...] = ()
    implied: int = 0

    def following_boxes(self, sample: Sample, kept: Ints, count: int) -> list[Any]:
        """Return a sample whose labels and masks are those of the boxes `kept`, out of `count`."""
        items = list(sample)
        stacks = [at for at in self.instances if items[at].ndim == 3 and len(items[at]) == count]
        for at in (*self.labels, *stacks):
            items[at] = entries_at(items[at], kept)
        return items


IMAGES_ALONE = Roles()


def entries_at(row: Any, kept: Ints) -> Any:
    if isinstance(row, torch.Tensor):
        return row[torch.from_numpy(kept)].as_subclass(type(row))
    return row[kept] if isinstance(row, np.ndarray) else [row[each] for each in kept.tolist()]


def drops_boxes(transform: Any) -> bool:
    """Whether it is `SanitizeBoundingBoxes`, or one of torchvision's containers that holds it."""
    if not is_from_library(transform):
        return False
    return _is_sanitizer(transform) or any(map(drops_boxes, getattr(transform, "transforms", ())))


def with_roles(transform: Any, roles: Roles) -> Any:
    """Return a transform whose `SanitizeBoundingBoxes` find labels by their positions."""
    if not drops_boxes(transform) or len(roles.boxes) != 1:
        return transform
    if _is_sanitizer(transform):
        return _Sanitizer(transform, roles)
    container = copy.copy(transform)
    vars(container)["transforms"] = [with_roles(each, roles) for each in transform.transforms]
    return container


def _is_sanitizer(transform: Any) -> bool:
    return type(transform).__name__ == "SanitizeBoundingBoxes"


@dataclass(frozen=True)
class _Sanitizer:
    """Has torchvision say which boxes stay. Its own search for labels and masks is a guess."""

    transform: Any
    roles: Roles

    def __call__(self, *sample: Any) -> Sample:
        [at], own = self.roles.boxes, self.transform
        plain = type(own)(own.min_size, own.min_area, lambda pair: pair[1])
        boxes, kept = plain(sample[at], torch.arange(len(sample[at])))
        items = self.roles.following_boxes(sample, kept.numpy(), len(sample[at]))
        items[at] = boxes
        return tuple(items)
