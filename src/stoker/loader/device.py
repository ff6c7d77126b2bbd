"""Moves batches to a device. On CUDA, a side stream copies one batch ahead."""

import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from stoker.batch.nested import map_tensors
from stoker.datasets.fetcher import Failure, attempt
from stoker.datasets.scaling import apply_scalings
from stoker.runtime.threads import look_ahead


def move_batches(
    batches: Iterator[Any], device: torch.device, scalings: Any = None, *, ahead: bool = True
) -> Iterator[Any]:
    """Yields the batches on the device, with the `scalings` that their fetcher has left to it.

    With `ahead`, a batch is taken and copied while the one before it is being used.
    """

    def move(batch: Any) -> Any:
        if isinstance(batch, Failure):
            return batch
        return apply_scalings(map_tensors(partial(_to_device, device), batch, "to"), scalings)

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
