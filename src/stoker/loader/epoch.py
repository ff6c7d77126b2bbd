"""The state of one epoch: its seeds, its order and how far it has got. It can save itself."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.batch.keys import key_of
from stoker.loader import identity
from stoker.loader.config import LoaderConfig
from stoker.order.sampler import OrderSampler, ResumePoint
from stoker.order.sampler_epochs import epoch_of
from stoker.order.schedules import ComputedSchedule, SamplerSchedule, Schedule, stateful
from stoker.order.seeds import SamplerSeeds
from stoker.order.torch_samplers import is_torch_sampler, predict_seeds, schedule_for
from stoker.streams.stream import Stream
from stoker.table.table import Table

State = dict[str, Any]  # what `state_dict` returns


@dataclass
class EpochState:
    """Tracks one epoch, and builds its `state_dict`.

    It refers to no thread and no worker, so a loader may keep it after the epoch.
    """

    config: LoaderConfig
    describe_data: Callable[[], State]
    number: int
    seeds: SamplerSeeds
    start: ResumePoint = field(default_factory=ResumePoint)
    seeds_sampler: bool = True  # whether an int seed covers samplers of the user's too
    schedule: Schedule | None = None  # None before it begins, and for an iterable dataset
    length: int | None = None  # the batches to come on the rank with the most, if that is known
    delivered: int = 0  # the batches that the user has had since `start`
    ended: bool = False
    _order_start: int | None = None  # with `num_batches`, if not where the sampler would say
    _cached_state: State | None = None  # a saved state, if nothing but the progress can change

    @property
    def over(self) -> bool:
        """Whether the epoch has ended or delivered its last batch.

        Lightning stops after the last batch, and so never reaches the `StopIteration`.
        """
        return self.ended or self.delivered == self.length

    def begin(self) -> None:
        """Chooses the epoch's schedule and finds its length. Nothing is drawn yet."""
        config, sampler = self.config, self.config.row_sampler
        if config.iterable:
            if config.num_batches is not None:
                self.length = config.num_batches - self.start.batch
            return
        if config.seed is not None and (self.seeds_sampler or is_torch_sampler(sampler)):
            self.seeds.seed = int(key_of("sampler", config.seed, self.number))
        self.schedule = schedule = schedule_for(
            config.samplers, self.number, self.seeds, self.start
        )
        self.length = schedule.length
        endless = isinstance(sampler, OrderSampler) and sampler.num_batches
        if endless and self.start.batch and isinstance(schedule, ComputedSchedule):
            # With other ranks this epoch has another length, and the next starts after it.
            self._order_start = sampler.start(self.number)
            schedule.order = sampler.order(self.number, self.start)
            sampler.shift += schedule.share.stop - (sampler.start(1) - sampler.start(0))

    def rows_key(self) -> np.uint64:
        """Returns the epoch's random key, from which each row's key is derived by its position."""
        return self.order_key() ^ self.salt()

    def workers_seed(self) -> int:
        """Returns the seed from which the workers' seeds are drawn. Shards get different ones."""
        rank = self.config.ranks[0] if self.config.shard else 0
        return int(key_of("workers", int(self.rows_key()), rank) if rank else self.rows_key())

    def salt(self) -> np.uint64:
        """Returns what sets apart the draws of two runs that have the same order."""
        seed = self.config.draw_seed
        return np.uint64(0) if seed is None or seed == self.config.seed else key_of("draws", seed)

    def order_key(self) -> np.uint64:
        """Returns the key that shuffles a stream. Ranks that share its files must agree on it."""
        config = self.config
        # The positions of a sampler that is iterated over are not global, but this rank's.
        rank = config.ranks[0] if isinstance(self.schedule, SamplerSchedule) else 0
        if config.seed is not None:
            return key_of("rows", config.seed, self.number, rank)
        # Persistent workers draw one base seed for all epochs.
        return key_of("rows", self.seeds.base or 0, self.number * config.persistent_workers, rank)

    def rows_delivered(self) -> int:
        if self.schedule is None:
            return self.delivered * (self.config.batch_size or 1)
        return self.schedule.rows(self.delivered)

    def state_dict(self) -> State:
        """Returns the state from which to resume after the batches delivered so far."""
        if self._cached_state is not None:  # many loops save at every step
            return self._cached_state | self._progress()
        config = self.config
        state = (
            {"version": identity.VERSION} | self.describe_data() | identity.describe_order(config)
        )
        state |= self._progress() | self._sampler_state() | self._draws()
        if config.draw_seed != config.seed:
            state["draw_seed"] = config.draw_seed
        if isinstance(config.dataset, Stream):
            state["evens_shards"] = config.evens_shards
        if (holder := stateful(config.dataset)) is not None:
            state["dataset"] = copy.deepcopy(holder.state_dict())
        ours = isinstance(config.dataset, Table) and isinstance(config.row_sampler, OrderSampler)
        flat = "lanes" not in state and "dataset" not in state  # so that copies share nothing
        if ours and flat and isinstance(self.schedule, ComputedSchedule):
            self._cached_state = dict(state)
        return state

    def _progress(self) -> State:
        if self.schedule is not None:
            return {"epoch": self.number, **self.schedule.progress(self.delivered)}
        batch = self.start.batch + self.delivered
        position = batch * (self.config.batch_size or 1)
        progress: State = {"epoch": self.number, "batch": batch, "position": position}
        if (holder := self.config.samplers.stateful) is not None:
            progress["sampler"] = copy.deepcopy(holder.state_dict())
        return progress

    def _sampler_state(self) -> State:
        sampler = self.config.row_sampler
        epochs = {key: epoch_of(part) for key, part in given_samplers(self.config).items()}
        state: State = {key: epoch for key, epoch in epochs.items() if epoch is not None}
        if isinstance(sampler, OrderSampler):
            if (sampler.shuffle == "block" or sampler.grouping) and self.schedule is not None:
                state["lanes"] = self.start.lanes or sampler.lanes
            if sampler.num_batches is not None:
                own = self._order_start
                state["start"] = sampler.start(self.number) if own is None else own
        elif self.config.seed is not None and not self.config.iterable:
            state["seeds_sampler"] = self.seeds_sampler
        return state

    def _draws(self) -> State:
        """Returns the epoch's draws from unseeded generators, predicted if not yet made."""
        config, seeds = self.config, self.seeds
        if not saves_draws(config):
            return {}
        if not self.delivered and seeds.order is None:
            seeds = predict_seeds(config.samplers, config.generator, seeds.base or 0)
        return {
            "draws": {"base": seeds.base if config.seed is None else None, "order": seeds.order}
        }


def saves_draws(config: LoaderConfig) -> bool:
    """Whether a saved state must hold random draws, since `seed` does not decide them all."""
    return config.seed is None or config.samplers.generator is not None


def given_samplers(config: LoaderConfig) -> dict[str, Any]:
    """Returns the samplers that may keep their own epoch, by their keys in a saved state."""
    rows, outer = config.samplers.rows, config.samplers.outer
    if isinstance(rows, OrderSampler):
        return {}
    return {"sampler_epoch": rows} | ({} if outer is rows else {"batch_sampler_epoch": outer})
