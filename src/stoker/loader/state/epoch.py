"""One epoch of a loader: its random keys, its schedule, and the position that it has reached."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.batch.keys import key_of
from stoker.loader.config import LoaderConfig
from stoker.order.computed_schedule import ComputedSchedule
from stoker.order.given_samplers import stateful
from stoker.order.position import Position
from stoker.order.sampler import OrderSampler
from stoker.order.sampler_epochs import epoch_of
from stoker.order.sampler_schedule import SamplerSchedule
from stoker.order.schedules import Schedule, predict_seeds, schedule_for
from stoker.order.seeds import SamplerSeeds
from stoker.order.torch_samplers import is_torch_sampler


@dataclass(eq=False)
class Epoch:
    """It refers to no thread and no worker, so a loader may keep it after it has ended."""

    config: LoaderConfig
    start: Position
    seeds: SamplerSeeds
    schedule: Schedule | None = None  # None before it begins, and for an iterable dataset
    delivered: int = 0  # the batches that the user has had since `start`
    has_ended: bool = False
    saved: dict[str, Any] | None = None  # the first state that was saved in it, to be reused

    def is_over(self) -> bool:
        """Whether the epoch has ended or delivered its last batch.

        Lightning stops after the last batch, and so never reaches the `StopIteration`.
        """
        if self.schedule is not None:
            return self.has_ended or self.schedule.ends_after(self.delivered)
        return self.has_ended or self.start.batch + self.delivered == self.config.num_batches

    def begin(self) -> None:
        """Choose the epoch's schedule. Nothing is drawn yet."""
        config, start, sampler = self.config, self.start, self.config.row_sampler
        if config.iterable:
            return
        if config.seed is not None and (start.seeds_sampler or is_torch_sampler(sampler)):
            self.seeds.seed = int(key_of("sampler", config.seed, start.epoch))
        self.schedule = schedule = schedule_for(config.samplers, self.seeds, start)
        is_endless = isinstance(sampler, OrderSampler) and sampler.num_batches
        if is_endless and start.batch and isinstance(schedule, ComputedSchedule):
            # With other ranks this epoch has another length, and the next starts after it.
            self.start = start._replace(start=sampler.start(start.epoch))
            schedule.order = sampler.order(start)
            sampler.shift += schedule.share.stop - (sampler.start(1) - sampler.start(0))

    def draws_key(self) -> np.uint64:
        """Return the epoch's random key, from which each row's key is derived by its position."""
        return self.order_key() ^ self.salt()

    def workers_seed(self) -> int:
        """Return the seed from which the workers' seeds are drawn. Shards get different ones."""
        rank = self.config.ranks[0] if self.config.shard else 0
        return int(key_of("workers", int(self.draws_key()), rank) if rank else self.draws_key())

    def salt(self) -> np.uint64:
        """Return what sets apart the draws of two runs that have the same order."""
        seed = self.config.draw_seed
        return np.uint64(0) if seed is None or seed == self.config.seed else key_of("draws", seed)

    def order_key(self) -> np.uint64:
        """Return the key that shuffles a stream. Ranks that share its files must agree on it."""
        config, number = self.config, self.start.epoch
        # The positions of a sampler that is iterated over are not global, but this rank's.
        rank = config.ranks[0] if isinstance(self.schedule, SamplerSchedule) else 0
        if config.seed is not None:
            return key_of("rows", config.seed, number, rank)
        # Persistent workers draw one base seed for all epochs.
        return key_of("rows", self.seeds.base or 0, number * config.persistent_workers, rank)

    def rows_delivered(self) -> int:
        if self.schedule is None:
            return self.delivered * (self.config.batch_size or 1)
        return self.schedule.rows(self.delivered)

    def position(self) -> Position:
        """Return the position after the batches delivered so far."""
        config, start, sampler = self.config, self.start, self.config.row_sampler
        found: dict[str, Any] = self._progress() | {"draws": self._draws()}
        found |= {key: epoch_of(each) for key, each in samplers_with_epochs(config).items()}
        if isinstance(sampler, OrderSampler):
            if (sampler.shuffle == "block" or sampler.grouping) and self.schedule is not None:
                found["lanes"] = list(start.lanes or sampler.lanes)
            if sampler.num_batches is not None:
                found["start"] = sampler.start(start.epoch) if start.start is None else start.start
        if (dataset := stateful(config.dataset)) is not None:
            found["dataset"] = copy.deepcopy(dataset.state_dict())
        found |= {"seeds_sampler": start.seeds_sampler, "evens_shards": start.evens_shards}
        return Position(start.epoch, **found)

    def _progress(self) -> dict[str, Any]:
        if self.schedule is not None:
            return self.schedule.progress(self.delivered)
        batch, sampler = self.start.batch + self.delivered, self.config.samplers.stateful
        state = None if sampler is None else copy.deepcopy(sampler.state_dict())
        return {"batch": batch, "position": batch * (self.config.batch_size or 1), "sampler": state}

    def _draws(self) -> dict[str, Any] | None:
        """Return the epoch's draws from unseeded generators, predicted if not yet made."""
        config, seeds = self.config, self.seeds
        if not saves_draws(config):
            return None
        if not self.delivered and seeds.order is None:
            seeds = predict_seeds(config.samplers, config.generator, seeds.base or 0)
        return {"base": seeds.base if config.seed is None else None, "order": seeds.order}


def saves_draws(config: LoaderConfig) -> bool:
    """Whether a saved state must hold random draws, since `seed` does not decide them all."""
    return config.seed is None or config.samplers.generator is not None


def samplers_with_epochs(config: LoaderConfig) -> dict[str, Any]:
    """Return the samplers that may keep their own epoch, by their fields in a `Position`."""
    samplers = config.samplers
    if isinstance(samplers.rows, OrderSampler):
        return {}
    if samplers.outer is samplers.rows:
        return {"sampler_epoch": samplers.rows}
    return {"sampler_epoch": samplers.rows, "batch_sampler_epoch": samplers.outer}
