"""All mimicry of PyTorch's samplers: the same rows and the same draws, without Python per row.

Only exact types are mimicked, since a subclass may do anything. Tests compare each with torch.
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
from stoker.order.sampler import OrderSampler, ResumePoint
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


def is_torchs(sampler: Any) -> bool:
    return type(sampler) in _TORCH_SAMPLERS


def is_permutation(sampler: Any) -> bool:
    """Whether it is a `RandomSampler` that gives each row once."""
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )


def name_of_order(sampler: Any) -> str | None:
    """For a saved state, if a position in its order holds for any batch size and ranks."""
    if type(sampler) is DistributedSampler:
        return f"DistributedSampler {sampler.seed if sampler.shuffle else 'sequential'}"
    if type(sampler) is SequentialSampler or is_permutation(sampler):
        return type(sampler).__name__
    return None


def schedule_for(
    samplers: Samplers, epoch: int, seeds: SamplerSeeds, start: ResumePoint
) -> Schedule:
    """Computes the order where that is sure to give what the samplers would."""
    outer, sampler = samplers.outer, samplers.rows
    if outer is not sampler and type(outer) is not BatchSampler:
        return SamplerSchedule(samplers, seeds, start, known_ahead=False)
    size, drop = (1, False) if outer is sampler else (outer.batch_size, outer.drop_last)
    if isinstance(sampler, OrderSampler) and (sampler.batch_size, sampler.drop_last) == (
        size,
        drop,
    ):
        share = sampler.share(epoch, start)
        return ComputedSchedule(share, lambda: sampler.order(epoch, start), start)
    if type(sampler) is DistributedSampler:
        return _distributed(sampler, size, drop, start)
    if type(sampler) is SequentialSampler or (is_permutation(sampler) and len(sampler)):
        share = RankShare(start.position, len(sampler), size, tail="drop" if drop else "exact")
        if type(sampler) is SequentialSampler:
            return ComputedSchedule(share, lambda: orders.sequential, start)
        return _random(share, samplers.generator, seeds, start)
    # Torch's samplers draw all at their start, except this one, which draws as it goes.
    lazy = type(sampler) is RandomSampler and samplers.generator is not None
    return SamplerSchedule(samplers, seeds, start, known_ahead=is_torchs(sampler) and not lazy)


def foresee(
    samplers: Samplers,
    generator: torch.Generator | None,
    base: int | None,
    after: Schedule | None = None,
) -> SamplerSeeds:
    """What an epoch will draw, found on copies of the generators.

    `generator` is the loader's. `base` is the epoch's base seed if it needs to draw none, and
    `after` the schedule of the epoch before it.
    """
    own, for_base = samplers.generator, _clone(generator)
    for_order = for_base if own is generator else _clone(own)
    if after is not None and after.last_draw:
        after.last_draw(for_order)
    if base is None:
        base = generators.draw_seed(for_base)
    if samplers.rows is None or type(samplers.rows) in (SequentialSampler, DistributedSampler):
        return SamplerSeeds(base)
    if is_permutation(samplers.rows) and own is None:
        return SamplerSeeds(base, generators.draw_seed(for_order))
    return SamplerSeeds(base, to_text(for_order.get_state()))


def _clone(generator: torch.Generator | None) -> torch.Generator:
    source = generator or torch.default_generator
    return torch.Generator(source.device).set_state(source.get_state())


def _random(
    share: RankShare, generator: torch.Generator | None, seeds: SamplerSeeds, start: ResumePoint
) -> ComputedSchedule:
    """`RandomSampler` shuffles with its own generator, or else seeds one from the global."""

    def make_order() -> orders.Order:
        if generator is not None:
            with seeds.first_draws(generator):
                return torch.randperm(share.stop, generator=generator).numpy().take
        if not isinstance(seeds.order, int):
            seeds.order = generators.draw_seed() if seeds.seed is None else seeds.seed
        seeded = torch.Generator().manual_seed(seeds.order)
        return torch.randperm(share.stop, generator=seeded).numpy().take

    schedule = ComputedSchedule(share, make_order, start)
    if generator is not None:  # it shuffles once more when it runs out
        schedule.last_draw = lambda copy: torch.randperm(share.stop, generator=copy or generator)
    return schedule


def _distributed(sampler: Any, size: int, drop: bool, place: ResumePoint) -> ComputedSchedule:
    """Its order is the same for any number of ranks, so a position carries over to another."""
    length, rank, world = len(sampler.dataset), sampler.rank, sampler.num_replicas
    rest = max(length - place.position, 0)
    each = rest // world if sampler.drop_last else -(-rest // world)
    stop = place.position + each * world
    tail: Tail = "drop" if drop else "equal"
    share = RankShare(place.position, stop, size, rank, world, tail, strided=True)

    def make_order() -> orders.Order:
        if not sampler.shuffle:
            return lambda positions: positions % length
        generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
        rows = torch.randperm(length, generator=generator).numpy()
        return lambda positions: rows[positions % length]

    return ComputedSchedule(share, make_order, place)
