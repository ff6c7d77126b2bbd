"""All that touches the private names of Lightning and Accelerate. Tests pin each of them."""

import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

from stoker.order.sampler import OrderSampler, ShardSampler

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


def accelerate_place() -> tuple[int, int, Any]:
    """This process's rank, the number of ranks, and the device."""
    state = sys.modules["accelerate"].PartialState()
    return state.process_index, state.num_processes, state.device


def for_accelerate(
    batches: Iterator[Any], loader: Any, remainder: int
) -> Generator[Any, None, None]:
    """Tells Accelerate which batch is the last, and how many of its rows are not padding."""
    state = sys.modules["accelerate.state"].GradientState()
    loader.end_of_dataloader, loader.remainder = False, remainder
    state._add_dataloader(loader)
    try:
        for batch, following in pairwise(chain(batches, [_END])):
            loader.end_of_dataloader = following is _END
            yield batch
    finally:
        if "_dataloader_references_ref" in vars(state):
            state._remove_dataloader(loader)
