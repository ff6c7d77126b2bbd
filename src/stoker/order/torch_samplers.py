"""Reproduces the rows and the random draws of PyTorch's samplers, without Python for each row.

Only exact types are reproduced, since a subclass may do anything. Tests compare each with torch.
"""

from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from stoker.batch import generators
from stoker.order import orders
from stoker.order.sampler import GroupedBatchSampler, OrderSampler, ResumePoint
from stoker.order.schedules import ComputedSchedule, Samplers, SamplerSchedule, Schedule
from stoker.order.seeds import SamplerSeeds, to_text
from stoker.order.share import RankShare, Tail

_TORCH_SAMPLERS = (
    SequentialSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    DistributedSampler,
)


def is_torch_sampler(sampler: Any) -> bool:
    return type(sampler) in _TORCH_SAMPLERS


def is_permutation(sampler: Any) -> bool:
    """Whether it is a `RandomSampler` that gives each row once."""
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )


def name_of_order(sampler: Any) -> str | None:
    """Returns the name of the sampler's order, for a saved state.

    It is None unless a position in that order means the same for any batch size and world size.
    """
    if type(sampler) is DistributedSampler:
        return f"DistributedSampler {sampler.seed if sampler.shuffle else 'sequential'}"
    if type(sampler) is SequentialSampler or is_permutation(sampler):
        return type(sampler).__name__
    return None


def schedule_for(
    samplers: Samplers, epoch: int, seeds: SamplerSeeds, start: ResumePoint
) -> Schedule:
    """Returns an epoch's schedule: a computed one if that is sure to match the samplers."""
    outer, sampler = samplers.outer, samplers.rows
    if outer is not sampler and type(outer) not in (BatchSampler, GroupedBatchSampler):
        return SamplerSchedule(samplers, seeds, start, known_ahead=False)
    size, drop = (1, False) if outer is sampler else (outer.batch_size, outer.drop_last)
    batching = size, drop
    if isinstance(sampler, OrderSampler) and (sampler.batch_size, sampler.drop_last) == batching:
        share = sampler.share(epoch, start)
        return ComputedSchedule(share, lambda: sampler.order(epoch, start), start)
    if type(sampler) is DistributedSampler:
        return _distributed_schedule(sampler, size, drop, start)
    if type(sampler) is SequentialSampler or (is_permutation(sampler) and len(sampler)):
        share = RankShare(start.position, len(sampler), size, tail="drop" if drop else "exact")
        if type(sampler) is SequentialSampler:
            return ComputedSchedule(share, lambda: orders.sequential, start)
        return _random_schedule(share, samplers.generator, seeds, start)
    # A `RandomSampler` draws from a given generator as it goes, so reading further ahead would
    # change that generator's state. Torch's other samplers draw everything at their start.
    lazy = type(sampler) is RandomSampler and samplers.generator is not None
    return SamplerSchedule(
        samplers, seeds, start, known_ahead=is_torch_sampler(sampler) and not lazy
    )


def predict_seeds(
    samplers: Samplers,
    generator: torch.Generator | None,
    base: int | None,
    after: Schedule | None = None,
) -> SamplerSeeds:
    """Predicts what an epoch will draw, by drawing from copies of the generators.

    `generator` is the loader's. `base` is the epoch's base seed, or None if it will draw one.
    `after` is the schedule of the epoch before it, which may have a draw still to make.
    """
    sampler_generator, for_base = samplers.generator, _clone(generator)
    for_order = for_base if sampler_generator is generator else _clone(sampler_generator)
    if after is not None and after.final_shuffle:
        after.final_shuffle(for_order)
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


def _random_schedule(
    share: RankShare, generator: torch.Generator | None, seeds: SamplerSeeds, start: ResumePoint
) -> ComputedSchedule:
    """Returns the schedule of a `RandomSampler` that gives each row once.

    That sampler shuffles with its own generator, or else with one seeded from the global generator.
    """

    def make_order() -> orders.Order:
        if generator is not None:
            with seeds.first_draws(generator):
                return torch.randperm(share.stop, generator=generator).numpy().take
        if not isinstance(seeds.order, int):
            seeds.order = generators.draw_seed() if seeds.seed is None else seeds.seed
        seeded = torch.Generator().manual_seed(seeds.order)
        return torch.randperm(share.stop, generator=seeded).numpy().take

    schedule = ComputedSchedule(share, make_order, start)
    # `RandomSampler` calls `randperm` once more when it runs out, for a remainder that is empty.
    if generator is not None:
        schedule.final_shuffle = lambda copy: torch.randperm(
            share.stop, generator=copy or generator
        )
    return schedule


def _distributed_schedule(
    sampler: Any, size: int, drop: bool, start: ResumePoint
) -> ComputedSchedule:
    """Returns the schedule of a `DistributedSampler`.

    Its order is the same for any world size, so a saved position carries over to another.
    """
    length, rank, world = len(sampler.dataset), sampler.rank, sampler.num_replicas
    rest = max(length - start.position, 0)
    per_rank = rest // world if sampler.drop_last else -(-rest // world)
    stop = start.position + per_rank * world
    tail: Tail = "drop" if drop else "equal"
    share = RankShare(start.position, stop, size, rank, world, tail, strided=True)

    def make_order() -> orders.Order:
        if not sampler.shuffle:
            return lambda positions: positions % length
        generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
        rows = torch.randperm(length, generator=generator).numpy()
        return lambda positions: rows[positions % length]

    return ComputedSchedule(share, make_order, start)
