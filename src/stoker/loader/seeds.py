"""The seeds of a loader: one for its order, and one for the draws of its augmentations."""

import operator
from dataclasses import dataclass
from typing import Any

import torch

from stoker.batch import generators
from stoker.loader.config import LoaderConfig
from stoker.order.sampler import OrderSampler
from stoker.steps.mix.step import Mix
from stoker.table.chain import last_step
from stoker.table.table import Table


@dataclass(frozen=True)
class Seeds:
    order: int | None = None  # None if order and randomness are drawn as in PyTorch
    is_drawn: bool = False  # whether Stoker has drawn `order`, so that a state may bring another
    # Whether `order` is only there for the ranks to agree on, and the draws follow `manual_seed`.
    draws_follow_torch: bool = False
    draws: int | None = None  # once it is fixed, as by a loaded state

    def of_draws(self, generator: torch.Generator | None) -> int | None:
        """Reads torch's seed without drawing, so that ranks that seed alike save the same state."""
        if self.draws is not None:
            return self.draws
        if self.draws_follow_torch:
            return (generator or torch.default_generator).initial_seed()
        return self.order


def choose_seeds(config: LoaderConfig, given: int | None) -> Seeds:
    """Return the seeds for a loader's options, of which `given` is `seed`."""
    seed = None if given is None else operator.index(given)
    if isinstance(sampler := config.row_sampler, OrderSampler):  # Lightning has rebuilt the loader
        is_drawn = seed is None and config.shard is None
        return Seeds(sampler.seed, is_drawn, draws_follow_torch=seed is None)
    if seed is not None:
        return Seeds(seed)
    if config.shard:
        return Seeds(0, draws_follow_torch=True)
    if _needs_own_order(config):
        return Seeds(generators.draw_seed(config.generator), is_drawn=True)
    return Seeds()


def _needs_own_order(config: LoaderConfig) -> bool:
    if config.weights is not None or config.num_batches or config.shuffle == "block":
        return True
    if config.by_length is not None and not config.sampler_given:
        return True
    return bool(config.shuffle) and _is_vast_mixture(config.dataset)


def _is_vast_mixture(dataset: Any) -> bool:
    """Whether it is a mixture so long that PyTorch's stored permutation would fill the memory."""
    is_long = isinstance(dataset, Table) and len(dataset) > 1 << 24
    return is_long and any(isinstance(step, Mix) for step in last_step(dataset).walk())
