"""A loader's options, frozen as they stand when an epoch starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stoker.order.given_samplers import Samplers
from stoker.order.sampler import find_rank
from stoker.runtime import settings


class LoaderConfig(NamedTuple):
    """A snapshot of a loader's options.

    Those of the first group are the `DataLoader` attributes of the same names.
    """

    dataset: Any
    batch_size: int | None
    collate_fn: Callable[[Any], Any]
    drop_last: bool
    generator: torch.Generator | None
    pin_memory: bool
    in_order: bool
    num_workers: int
    prefetch_factor: int | None
    persistent_workers: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    worker_method: str
    threads: int | None
    device: torch.device | str | int | None
    shard: str | None
    rank: int | None
    world_size: int | None
    weights: Any
    num_batches: int | None
    on_error: str
    optimize: bool
    by_length: Any
    max_tokens: int | None

    shuffle: bool | str
    samplers: Samplers
    seed: int | None  # the one in effect. None if order and randomness are drawn as in PyTorch.
    seed_is_drawn: bool  # so that a saved state may bring another
    draw_seed: int | None  # that of augmentations, where `seed` was not the user's choice for them
    sampler_given: bool
    reported_length: int | None  # what `len()` has said of an IterableDataset, for torch's warning

    @property
    def batched(self) -> bool:
        return self.samplers.batched

    @property
    def optimizes(self) -> bool:
        return self.optimize and settings.may_optimize()

    @property
    def iterable(self) -> bool:
        return self.samplers.outer is None

    @property
    def has_processes(self) -> bool:
        return self.num_workers > 0 and self.worker_method == "process"

    @property
    def batches_ahead(self) -> int:
        """How far PyTorch's loader would run its sampler ahead of the user."""
        return self.num_workers * (self.prefetch_factor or 2)

    @property
    def row_sampler(self) -> Any:
        return self.samplers.rows

    @property
    def ranks(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        return find_rank(self.rank, self.world_size)
