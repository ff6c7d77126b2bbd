"""What the loader does for Lightning, by some of its private names. Tests pin each of them."""

import sys
import traceback
from dataclasses import replace
from typing import Any

from stoker.order.sampler import GroupedBatchSampler, OrderSampler, ShardSampler


def _wrapped_sampler(sampler: Any) -> OrderSampler | None:
    """Our own sampler, if Lightning has put it inside a distributed one."""
    inner = getattr(getattr(sampler, "dataset", None), "_sampler", None)
    return inner if isinstance(inner, OrderSampler) else None


def unwrap_sampler(sampler: Any, batch_sampler: Any, seed: int | None) -> Any:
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
