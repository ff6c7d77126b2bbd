"""Leaves the scaling of images to their device, so that a quarter of the bytes are copied."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from stoker.arrays import Array
from stoker.batch.box import Wanted
from stoker.batch.nested import map_leaves
from stoker.query.step import Step
from stoker.table.output import Output


class Scaling:
    """Casts and normalises uint8 images on their device."""

    def __init__(self, scale: Array, shift: Array) -> None:
        self._scale, self._shift = torch.from_numpy(scale), torch.from_numpy(shift)

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype != torch.uint8:  # torchvision itself has finished this batch
            return images
        self._scale, self._shift = self._scale.to(images.device), self._shift.to(images.device)
        return torch.addcmul(self._shift, images, self._scale)


class Scaled(NamedTuple):
    """A batch that was made in another way than its epoch's scalings are for, and needs none."""

    batch: Any


def defer_scaling(step: Step, wanted: Wanted, output: Output) -> tuple[Wanted, Any]:
    """Return a request for unscaled images, and their scalings in the structure of a batch."""
    found = {name: step.scaling(name) for name in wanted if name not in output.axes}
    scalings = {name: Scaling(*scaling) for name, scaling in found.items() if scaling is not None}
    if not scalings:
        return wanted, None
    unscaled = {name: replace(box, unscaled=name in scalings) for name, box in wanted.items()}
    structure = output.structure or {name: name for name in step.schema.visible}
    return unscaled, map_leaves(scalings.get, structure)


def apply_scalings(batch: Any, scalings: Any) -> Any:
    if isinstance(batch, Scaled):
        return batch.batch
    if isinstance(scalings, dict):
        return {key: apply_scalings(batch[key], inner) for key, inner in scalings.items()}
    if isinstance(scalings, list | tuple):
        return type(batch)(map(apply_scalings, batch, scalings))
    return batch if scalings is None else scalings(batch)
