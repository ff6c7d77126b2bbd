"""Moves batches to a device. On CUDA, a side stream copies one batch ahead."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stoker.batch.collation import map_leaves
from stoker.loader.jobs import Failure, Recipe
from stoker.loader.workers import attempt
from stoker.runtime.threads import look_ahead
from stoker.table.output import arranged


def defer_scaling(recipe: Recipe) -> tuple[Recipe, Any]:
    """Defers the scaling of images to the device, so that they are copied as uint8.

    That is a quarter of the bytes of float32. Returns the new recipe, and the scalings for `moved`
    in the structure of a batch, or None if there are none.
    """
    output, schema = recipe.output, recipe.step.schema
    if output is None or recipe.collate_fn is not None or not recipe.batched:
        return recipe, None
    found = {name: recipe.step.scaling(name) for name in recipe.wanted if name not in output.axes}
    scalings = {name: _Scaling(*scaling) for name, scaling in found.items() if scaling is not None}
    wanted = {name: replace(box, unscaled=name in scalings) for name, box in recipe.wanted.items()}
    structure = output.structure or {name: name for name in schema.visible}
    deferred = arranged(structure, scalings.get) if scalings else None
    return replace(recipe, wanted=wanted), deferred


def move_batches(
    batches: Iterator[Any], device: torch.device, scalings: Any = None, *, ahead: bool = True
) -> Iterator[Any]:
    """Yields the batches on the device, with the `scalings` from `deferring` applied.

    With `ahead`, a batch is taken and copied while the one before it is being used.
    """

    def move(batch: Any) -> Any:
        if isinstance(batch, Failure):
            return batch
        return _apply_scalings(map_leaves(partial(_to_device, device), batch, "to"), scalings)

    if device.type != "cuda":
        yield from map(partial(attempt, move), batches)
        return
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    side = _side_stream(device)

    def send(batch: Any) -> tuple[Any, Any]:
        # Memory that was allocated on the side stream is handed out again there as soon as Python
        # lets go of it, though the consumer's kernels may still be reading it. `record_stream`
        # cannot reach into arbitrary objects, so the side stream waits for those kernels.
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            return attempt(move, batch), side.record_event()

    for batch, copied in look_ahead(map(send, batches), int(ahead)):
        torch.cuda.current_stream(device).wait_event(copied)
        yield batch
        del batch


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Returns the device's one stream for copies.

    The CUDA allocator caches memory by stream, so a new stream for each epoch would strand memory.
    """
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _to_device(device: torch.device, leaf: Any) -> Any:
    if device.type != "cuda":
        return leaf.to(device)
    try:
        return leaf.to(device, non_blocking=True)
    except TypeError:  # a `.to` of the user's own that takes nothing but the device
        return leaf.to(device)


class _Scaling:
    """Casts and normalises uint8 images on their device."""

    def __init__(self, *arrays: Any) -> None:
        self._tensors = [torch.from_numpy(array) for array in arrays]

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype != torch.uint8:  # torchvision itself has finished this batch
            return images
        scale, shift = self._tensors = [tensor.to(images.device) for tensor in self._tensors]
        return torch.addcmul(shift, images, scale)


def _apply_scalings(batch: Any, scalings: Any) -> Any:
    if isinstance(scalings, dict):
        return {key: _apply_scalings(batch[key], part) for key, part in scalings.items()}
    if isinstance(scalings, list | tuple):
        return type(batch)(map(_apply_scalings, batch, scalings))
    return batch if scalings is None else scalings(batch)
