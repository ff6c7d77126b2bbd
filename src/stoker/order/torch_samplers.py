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
from stoker.order.given_samplers import Samplers
from stoker.order.position import Position
from stoker.order.seeds import SamplerSeeds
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


def are_torchs(samplers: Samplers) -> bool:
    """Whether the row sampler and any batch sampler round it are PyTorch's own."""
    outer, rows = samplers.outer, samplers.rows
    return is_torch_sampler(rows) and (outer is rows or type(outer) is BatchSampler)


def is_permutation(sampler: Any) -> bool:
    """Whether it is a `RandomSampler` that gives each row once."""
    return (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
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


def random_order(
    length: int, generator: torch.Generator | None, seeds: SamplerSeeds
) -> orders.Order:
    """Return the order of a `RandomSampler` that gives each row once.

    That sampler shuffles with its own generator, or else with one seeded from the global generator.
    """
    if generator is not None:
        with seeds.first_draws(generator):
            return torch.randperm(length, generator=generator).numpy().take
    if not isinstance(seeds.order, int):
        seeds.order = generators.draw_seed() if seeds.seed is None else seeds.seed
    seeded = torch.Generator().manual_seed(seeds.order)
    return torch.randperm(length, generator=seeded).numpy().take


def distributed_order(sampler: Any) -> orders.Order:
    """Return the order of a `DistributedSampler`, over all ranks.

    It is the same for any world size, so a saved position carries over to another.
    """
    length = len(sampler.dataset)
    if not sampler.shuffle:
        return lambda positions: positions % length
    generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
    rows = torch.randperm(length, generator=generator).numpy()
    return lambda positions: rows[positions % length]


def distributed_share(sampler: Any, size: int, drop_last: bool, start: Position) -> RankShare:
    world = sampler.num_replicas
    rest = max(len(sampler.dataset) - start.position, 0)
    per_rank = rest // world if sampler.drop_last else -(-rest // world)
    stop = start.position + per_rank * world
    tail: Tail = "drop" if drop_last else "equal"
    return RankShare(start.position, stop, size, sampler.rank, world, tail, strided=True)
