"""The arguments of `Table.transform`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TransformOptions:
    """A transform and the names of its fields. With `pil`, arrays are PIL images to it."""

    transform: Any
    images: tuple[str, ...]
    masks: tuple[str, ...] = ()
    boxes: tuple[str, ...] = ()
    channels_last: bool = False
    pil: bool = False
    optimize: bool = True
    labels: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        """All the fields, with the images first."""
        return [*self.images, *self.masks, *self.boxes, *self.labels]
