"""Integrates the loader with Lightning and Accelerate, which takes some of their private names.

Tests pin each of those names.
"""

import sys
import traceback
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, cast

import torch

from stoker.loader.config import LoaderConfig
from stoker.order.sampler import EpochCounter, GroupedBatchSampler, OrderSampler, ShardSampler
from stoker.order.schedules import ComputedSchedule, Schedule
from stoker.streams.stream import Stream, plan_of

_END = object()


def _wrapped_sampler(sampler: Any) -> OrderSampler | None:
    """Our own sampler, if Lightning has put it inside a distributed one."""
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    return inner if isinstance(inner, OrderSampler) else None


def unwrap_lightning_sampler(sampler: Any, batch_sampler: Any, seed: int | None) -> Any:
    """Returns the sampler for a loader that Lightning may have rebuilt.

    If Lightning has wrapped an `OrderSampler` to distribute it, a `ShardSampler` replaces the
    wrapper. If it has rebuilt the `batch_sampler`, the sampler inside that is replaced in place.
    """
    predicting = type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"
    rebuilt = predicting or isinstance(batch_sampler, GroupedBatchSampler)
    given: Any = getattr(batch_sampler, "sampler", None) if rebuilt else sampler
    ours = given if isinstance(given, OrderSampler) else None
    # Lightning's wrapper would list and shuffle the whole order on every rank.
    if inner := _wrapped_sampler(given):
        ranks = given.rank, given.num_replicas
        split = replace(inner, shard="equal", given_rank=ranks, seed=seed or 0)
        ours = ShardSampler(**vars(split))
    if predicting and ours:  # each row once: no padding, and nothing dropped
        ours = replace(ours, shard=ours.shard and "exact", drop_last=False)
        batch_sampler._batch_sampler.sampler = ours
    if rebuilt and ours:
        batch_sampler.sampler = ours
    return ours if ours and not rebuilt else sampler


def resume_fabric(loader: Any, epoch: int) -> None:
    """If Fabric's wrapper is iterating over the loader, have it count on from a restored epoch.

    It counts from 0 in each process, and sets the sampler to that count before each pass.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname == "_FabricDataLoader.__iter__":
            if (wrapper := frame.f_locals["self"])._dataloader is loader:
                wrapper._num_iter_calls = epoch + 1
                loader.set_epoch(epoch)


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
    counter.advance_on_iter = (
        True  # so that this loader goes on with the epoch after the skipped one
    )
    vars(loader).update(rng_types=None, synchronized_generator=None, torch_device_mesh=None)
    vars(loader).update(_drop_last=loader.drop_last, _non_blocking=False, iteration=counter.epoch)
    return cast(type, sys.modules["accelerate.data_loader"].DataLoaderShard)


def for_accelerate(
    batches: Iterator[Any], loader: Any, schedule: Schedule | None
) -> Generator[Any, None, None]:
    """Yields the batches, and tells Accelerate which is last and how many of its rows are real."""
    share = schedule.share if isinstance(schedule, ComputedSchedule) else None
    if share is None:
        marked = ((batch, after is _END) for batch, after in pairwise(chain(batches, [_END])))
    else:  # without looking ahead, which a dataset's own state would count
        marked = ((batch, number == len(share)) for number, batch in enumerate(batches, 1))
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
