"""Schedules, which supply the jobs of one epoch and know the position after each batch.

`ComputedSchedule` computes them from a known order, and `SamplerSchedule` iterates over a sampler.
`restart` and `advance_sampler` tell a schedule when PyTorch's loader would have called the sampler,
so that generators are drawn from, and settings read, at the same moments as there.

A `key` is the epoch's random key, from which each row's follows by its position in the epoch.
"""

from functools import partial

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from stoker.batch import generators
from stoker.order import orders
from stoker.order.computed_schedule import ComputedSchedule
from stoker.order.given_samplers import Samplers
from stoker.order.position import Position
from stoker.order.sampler import GroupedBatchSampler, OrderSampler
from stoker.order.sampler_schedule import SamplerSchedule
from stoker.order.seeds import SamplerSeeds, to_text
from stoker.order.share import RankShare
from stoker.order.torch_samplers import (
    distributed_order,
    distributed_share,
    is_permutation,
    is_torch_sampler,
    random_order,
)
from stoker.usercode.shipped import is_as_shipped

Schedule = ComputedSchedule | SamplerSchedule

_METHODS = ("__iter__", "__len__")


def schedule_for(samplers: Samplers, seeds: SamplerSeeds, start: Position) -> Schedule:
    """Return an epoch's schedule: a computed one if that is sure to match the samplers."""
    outer, sampler = samplers.outer, samplers.rows
    if not samplers.batched:
        size, drop_last, batch_sampler = 1, False, None
    elif type(outer) is GroupedBatchSampler or (
        type(outer) is BatchSampler and is_as_shipped(outer, *_METHODS)
    ):
        size, drop_last, batch_sampler = outer.batch_size, outer.drop_last, outer
    else:
        return SamplerSchedule(samplers, seeds, start, is_known_ahead=False)

    if isinstance(sampler, OrderSampler):
        if (sampler.batch_size, sampler.drop_last) == (size, drop_last):
            make_order = partial(sampler.order, start)
            return ComputedSchedule(sampler.share(start), make_order, start, samplers.batched)
    if not is_torch_sampler(sampler) or not is_as_shipped(sampler, *_METHODS):
        return SamplerSchedule(samplers, seeds, start, is_known_ahead=False)

    computed = partial(
        ComputedSchedule, start=start, batched=samplers.batched, batch_sampler=batch_sampler
    )
    if type(sampler) is DistributedSampler:
        share = distributed_share(sampler, size, drop_last, start)
        return computed(share, partial(distributed_order, sampler))
    is_sequential = type(sampler) is SequentialSampler
    if is_sequential or is_permutation(sampler):
        share = RankShare(start.position, len(sampler), size, tail="drop" if drop_last else "exact")
        if is_sequential:
            return computed(share, lambda: orders.sequential)
        if share.stop:
            make_order = partial(random_order, share.stop, sampler.generator, seeds)
            return computed(share, make_order, final_generator=sampler.generator)
    # A `RandomSampler` draws from a given generator as it goes, so reading further ahead would
    # change that generator's state. Torch's other samplers draw everything at their start.
    is_lazy = type(sampler) is RandomSampler and samplers.generator is not None
    return SamplerSchedule(samplers, seeds, start, is_known_ahead=not is_lazy)


def predict_seeds(
    samplers: Samplers,
    generator: torch.Generator | None,
    base: int | None,
    after: Schedule | None = None,
) -> SamplerSeeds:
    """Predict what an epoch will draw, by drawing from copies of the generators.

    `generator` is the loader's. `base` is the epoch's base seed, or None if it will draw one.
    `after` is the schedule of the epoch before it, which may have a draw still to make.
    """
    sampler_generator, for_base = samplers.generator, _clone(generator)
    for_order = for_base if sampler_generator is generator else _clone(sampler_generator)
    if isinstance(after, ComputedSchedule) and after.final_generator is not None:
        after.shuffle_once_more(for_order)
    if base is None:
        base = generators.draw_seed(for_base)
    if samplers.rows is None or type(samplers.rows) in (SequentialSampler, DistributedSampler):
        return SamplerSeeds(base)
    if is_permutation(samplers.rows) and sampler_generator is None:
        return SamplerSeeds(base, generators.draw_seed(for_order))
    return SamplerSeeds(base, to_text(for_order.get_state()))


def _clone(generator: torch.Generator | None) -> torch.Generator:
    source = generator or torch.default_generator
    return torch.Generator(source.device).set_state(source.get_state())
