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

    `instances` are the masks that have a plane for each box. The last labels may be `implied`
    by their source. The user has not named those, so their own code is not given them.
    """

    names: tuple[str, ...] = ()
    masks: tuple[int, ...] = ()
    boxes: tuple[int, ...] = ()
    labels: tuple[int, ...] = ()
    instances: tuple[int, ...] = ()
    implied: int = 0

    def following_boxes(self, sample: Sample, kept: Ints, count: int) -> list[Any]:
        """Return a sample whose labels and masks are those of the boxes `kept`, out of `count`."""
        self.check_counts(sample, count)
        items = list(sample)
        for at in (*self.labels, *self.instances):
            items[at] = entries_at(items[at], kept)
        return items

    def check_counts(self, sample: Sample, count: int) -> None:
        """It raises no `DataError`, with which `on_error` would quietly leave such rows out."""
        for at in (*self.labels, *self.instances):
            if len(sample[at]) != count:
                raise ValueError(
                    f"there are {count} boxes, but another number of labels or masks in "
                    f"{self.names[at]!r}. A part of your own that drops boxes must drop their "
                    "entries in all fields. It is given only those that labels= and masks= name."
                )

    def check_order(self, given: Sample, made: Sample) -> None:
        """Raise if a part has sorted the boxes and their labels, without the implied ones."""
        before, after = (
            np.reshape(np.asarray(x[self.boxes[0]]), (-1, 4)).tolist() for x in (given, made)
        )
        named = (at for at in self.labels if at < len(made))
        is_moved = any(not np.array_equal(given[at], made[at]) for at in named)
        if is_moved and before != after and sorted(before) == sorted(after):
            raise ValueError(
                f"a part of your own has reordered the boxes, but not {self.names[len(made)]!r}. "
                "Name in labels= all fields that have an entry for each box, and reorder those too."
            )


IMAGES_ALONE = Roles()


def entries_at(row: Any, kept: Ints) -> Any:
    if isinstance(row, torch.Tensor):
        return row[torch.from_numpy(kept)].as_subclass(type(row))
    return row[kept] if isinstance(row, np.ndarray) else [row[each] for each in kept.tolist()]


def holds(transform: Any, name: str) -> bool:
    """Whether it is torchvision's transform of this name, or one of its containers with that."""
    if not is_from_library(transform):
        return False
    inner = (holds(each, name) for each in getattr(transform, "transforms", ()))
    return type(transform).__name__ == name or any(inner)


def drops_boxes(transform: Any) -> bool:
    return holds(transform, "SanitizeBoundingBoxes")


def with_roles(transform: Any, roles: Roles) -> Any:
    """Return a transform whose `SanitizeBoundingBoxes` find labels by their positions."""
    if not drops_boxes(transform) or len(roles.boxes) != 1:
        return transform
    if not hasattr(transform, "transforms"):
        return _Sanitizer(transform, roles)
    container = copy.copy(transform)
    vars(container)["transforms"] = [with_roles(each, roles) for each in transform.transforms]
    return container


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
