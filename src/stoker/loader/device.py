"""Moves batches to a device. On CUDA, a stream of its own copies one batch ahead."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import torch

from stoker.batch.collation import map_tensors
from stoker.loader.jobs import Failure, Recipe
from stoker.storage.crew import early
from stoker.table.output import arranged


def can_pin() -> bool:
    accelerator = torch.accelerator
    return accelerator.is_available() and str(accelerator.current_accelerator()) != "mps"


def pinned(batch: Any) -> Any:
    """A copy in memory from torch's pinned allocator, which knows when a transfer is over."""
    pin = methodcaller("pin_memory")
    return pin(batch) if hasattr(batch, "pin_memory") else map_tensors(pin, batch)


def deferring(recipe: Recipe) -> tuple[Recipe, Any]:
    """A recipe that leaves images as bytes, a quarter of their size, and what is left to do."""
    output, schema = recipe.output, recipe.step.schema
    if output is None or recipe.collate_fn is not None or not recipe.batched:
        return recipe, None
    found = {name: recipe.step.scaling(name) for name in recipe.wanted if name not in output.axes}
    scalings = {name: _Scaling(*scaling) for name, scaling in found.items() if scaling is not None}
    wanted = {name: replace(box, unscaled=name in scalings) for name, box in recipe.wanted.items()}
    structure = output.structure or {name: name for name in schema.visible}
    left_to_do = arranged(structure, scalings.get) if scalings else None
    return replace(recipe, wanted=wanted), left_to_do


def moved(batches: Iterator[Any], device: torch.device, scalings: Any = None) -> Iterator[Any]:
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def send(batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Failure):
            return batch, None
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            move = partial(torch.Tensor.to, device=device, non_blocking=stream is not None)
            batch = map_tensors(move, batch)
            batch = batch.to(device) if hasattr(batch, "to") else batch
            return _scaled(batch, scalings), None if stream is None else stream.record_event()

    for batch, copied in early(map(send, batches), int(stream is not None)):
        if copied is not None:
            current = torch.cuda.current_stream(device)
            current.wait_event(copied)
            # Else the allocator would give this memory to the next copy while it is being used.
            map_tensors(methodcaller("record_stream", current), batch)
        yield batch
        del batch


class _Scaling:
    """Casts and normalises images of bytes, on their device."""

    def __init__(self, *arrays: Any) -> None:
        self._tensors = [torch.from_numpy(array) for array in arrays]

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if images.dtype != torch.uint8:  # torchvision itself has finished this batch
            return images
        scale, shift = self._tensors = [tensor.to(images.device) for tensor in self._tensors]
        return torch.addcmul(shift, images, scale)


def _scaled(batch: Any, scalings: Any) -> Any:
    if isinstance(scalings, dict):
        return {key: _scaled(batch[key], part) for key, part in scalings.items()}
    if isinstance(scalings, list | tuple):
        return type(batch)(map(_scaled, batch, scalings))
    return batch if scalings is None else scalings(batch)
