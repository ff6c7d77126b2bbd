"""All that touches the private names of Lightning and Accelerate. Tests pin each of them."""

import sys
import traceback
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, cast

import torch

from stoker.loader.config import LoaderConfig
from stoker.order.sampler import EpochCounter, OrderSampler, ShardSampler
from stoker.order.schedules import ComputedSchedule, Schedule
from stoker.table.stream import Stream, plan_of

_END = object()


def _wrapped_sampler(sampler: Any) -> OrderSampler | None:
    """Our own sampler, if Lightning has put it inside a distributed one."""
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    return inner if isinstance(inner, OrderSampler) else None


def adopt(sampler: Any, batch_sampler: Any, seed: int | None) -> Any:
    """The sampler to use in a loader that Lightning has rebuilt. It may change `batch_sampler`."""
    predicting = type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper"
    given: Any = getattr(batch_sampler, "sampler", None) if predicting else sampler
    ours = given if isinstance(given, OrderSampler) else None
    if inner := _wrapped_sampler(given):  # it would list and shuffle the whole order on every rank
        ranks = given.rank, given.num_replicas
        split = replace(inner, shard="equal", given_rank=ranks, seed=seed or 0)
        ours = ShardSampler(**vars(split))
    if predicting and ours:  # each row once: no padding, and nothing dropped
        ours = replace(ours, shard=ours.shard and "exact", drop_last=False)
        batch_sampler.sampler = batch_sampler._batch_sampler.sampler = ours
    return ours if ours and not predicting else sampler


@dataclass(frozen=True)
class Preparation:
    """What `accelerator.prepare` would have its own loader do."""

    rank: int
    world_size: int
    device: torch.device | None
    split_batches: bool = False
    even_batches: bool = True
    seed: int | None = None


def preparation(loader: Any) -> Preparation:
    """`prepare` tells nothing to a loader that it keeps, so its options are read from its frame."""
    accelerate = sys.modules["accelerate"]
    state = accelerate.PartialState()
    place = state.process_index, state.num_processes
    device = None if state.device.type == "cpu" else state.device
    frames = (
        frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "prepare"
    )
    variables = next((frame.f_locals for frame in frames), {})
    if not isinstance(accelerator := variables.get("self"), accelerate.Accelerator):
        return Preparation(*place, device)
    choices = zip(variables.get("args", ()), variables.get("device_placement") or (), strict=False)
    places = next((choice for item, choice in choices if item is loader), None)
    return Preparation(
        *place,
        device if (accelerator.device_placement if places is None else places) else None,
        accelerator.split_batches,
        accelerator.even_batches,
        getattr(accelerator.dataloader_config, "data_seed", None),
    )


def rank_zeros(seed: int) -> int:
    """The seed of rank 0, on every rank. It is the one collective call that a loader makes."""
    [seed] = sys.modules["accelerate.utils"].broadcast_object_list([seed])
    return int(seed)


def prepare_for_skipping(loader: Any, config: LoaderConfig, counter: EpochCounter) -> type:
    """Gives the type that `skip_first_batches` must take the loader for, to keep its device.

    That function builds a loader of Accelerate's from our sampler and from the attributes set here.
    """
    if isinstance(config.dataset, Stream):
        split = (config.world_size or 1) > 1 or config.num_workers > 1
        if split or config.num_batches or plan_of(config.dataset).shuffles:
            raise ValueError(
                "skip_first_batches would read this stream unsplit or in another order. Resume it "
                "with accelerator.load_state or loader.load_state_dict, which skip by themselves."
            )
    counter.lent = True  # so that this loader goes on with the epoch after the skipped one
    vars(loader).update(rng_types=None, synchronized_generator=None, torch_device_mesh=None)
    vars(loader).update(_drop_last=loader.drop_last, _non_blocking=False, iteration=counter.epoch)
    return cast(type, sys.modules["accelerate.data_loader"].DataLoaderShard)


def for_accelerate(
    batches: Iterator[Any], loader: Any, schedule: Schedule | None
) -> Generator[Any, None, None]:
    """Tells Accelerate which batch is the last, and how many of its rows are not padding."""
    share = schedule.share if isinstance(schedule, ComputedSchedule) else None
    if share is None:
        marked = ((batch, after is _END) for batch, after in pairwise(chain(batches, [_END])))
    else:  # without looking ahead, which a dataset's own state would count
        marked = ((batch, number == len(share)) for number, batch in enumerate(batches, 1))
    state = sys.modules["accelerate.state"].GradientState()
    loader.end_of_dataloader = False
    loader.remainder = share.rest if share is not None and share.tail == "equal" else -1
    state._add_dataloader(loader)
    try:
        for batch, loader.end_of_dataloader in marked:
            yield batch
    finally:
        if "_dataloader_references_ref" in vars(state):
            state._remove_dataloader(loader)
