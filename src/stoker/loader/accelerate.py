"""What the loader does for Accelerate, by some of its private names. Tests pin each of them."""

import sys
import traceback
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, cast

import torch

from stoker.loader.config import LoaderConfig
from stoker.loader.state.epoch import Epoch
from stoker.order.computed_schedule import ComputedSchedule
from stoker.order.sampler import EpochCounter
from stoker.streams.stream import Stream, plan_of

_END = object()


@dataclass(frozen=True)
class Preparation:
    """The options that `accelerator.prepare` would give to a loader of Accelerate's own."""

    rank: int
    world_size: int
    device: torch.device | None
    split_batches: bool = False
    even_batches: bool = True
    seed: int | None = None


def preparation(loader: Any) -> Preparation:
    """Returns the options of the `accelerator.prepare` call that is preparing this loader.

    `prepare` passes nothing to a loader that it keeps, so they are read from its stack frame.
    """
    accelerate = sys.modules["accelerate"]
    state = accelerate.PartialState()
    ranks = state.process_index, state.num_processes
    device = None if state.device.type == "cpu" else state.device
    frames = (
        frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "prepare"
    )
    variables = next((frame.f_locals for frame in frames), {})
    if not isinstance(accelerator := variables.get("self"), accelerate.Accelerator):
        return Preparation(*ranks, device)
    choices = zip(variables.get("args", ()), variables.get("device_placement") or (), strict=False)
    placement = next((choice for item, choice in choices if item is loader), None)
    return Preparation(
        *ranks,
        device if (accelerator.device_placement if placement is None else placement) else None,
        accelerator.split_batches,
        accelerator.even_batches,
        getattr(accelerator.dataloader_config, "data_seed", None),
    )


def broadcast_seed(seed: int) -> int:
    """Returns rank 0's seed on every rank. It is the only collective call that a loader makes."""
    [seed] = sys.modules["accelerate.utils"].broadcast_object_list([seed])
    return int(seed)


def prepare_for_skipping(loader: Any, config: LoaderConfig, counter: EpochCounter) -> type:
    """Readies the loader for `skip_first_batches`, and returns the class that it must pose as.

    That function keeps the device only for a `DataLoaderShard`. It builds a new one from this
    loader's sampler and from the attributes set here.
    """
    if isinstance(config.dataset, Stream):
        split = (config.world_size or 1) > 1 or config.num_workers > 1
        if split or config.num_batches or plan_of(config.dataset).shuffles:
            raise ValueError(
                "skip_first_batches would read this stream unsplit or in another order. Resume it "
                "with accelerator.load_state or loader.load_state_dict, which skip by themselves."
            )
    counter.advance_on_iter = True  # so that this loader goes on with the next epoch
    vars(loader).update(rng_types=None, synchronized_generator=None, torch_device_mesh=None)
    vars(loader).update(_drop_last=loader.drop_last, _non_blocking=False, iteration=counter.epoch)
    return cast(type, sys.modules["accelerate.data_loader"].DataLoaderShard)


def announce(batches: Iterator[Any], loader: Any, epoch: Epoch) -> Generator[Any, None, None]:
    """Yields the batches, and tells Accelerate which is last and how many of its rows are real."""
    schedule = epoch.schedule
    share = schedule.share if isinstance(schedule, ComputedSchedule) else None
    if share is None:
        marked = ((batch, after is _END) for batch, after in pairwise(chain(batches, [_END])))
    else:  # without looking ahead, which a dataset's own state would count
        marked = ((batch, epoch.delivered + 1 == len(share)) for batch in batches)
    state = sys.modules["accelerate.state"].GradientState()
    loader.end_of_dataloader = False
    # `gather_for_metrics` cuts the last batch to `remainder` rows, or not at all if it is -1.
    loader.remainder = share.rest if share is not None and share.tail == "equal" else -1
    state._add_dataloader(loader)
    try:
        for batch, loader.end_of_dataloader in marked:
            yield batch
    finally:
        # Resetting Accelerate's state empties it, and then there is nothing to remove.
        if "_dataloader_references_ref" in vars(state):
            state._remove_dataloader(loader)
