"""The arguments of `Table.transform`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TransformOptions:
    """`images`, `masks` and `boxes` name fields. With `pil`, arrays are PIL images to the transform."""

    transform: Any
    images: tuple[str, ...]
    masks: tuple[str, ...] = ()
    boxes: tuple[str, ...] = ()
    channels_last: bool = False
    pil: bool = False
    optimize: bool = True

    @property
    def names(self) -> list[str]:
        """All the fields, with the images first."""
        return [*self.images, *self.masks, *self.boxes]
