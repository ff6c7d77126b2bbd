"""Begins a loader's epochs, each at its start or at a loaded position, and saves where it stands.

A saved state is a `Position`, beside a description of the data and the order that it is valid for.
"""

import copy
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.loader.config import LoaderConfig
from stoker.loader.state import identity
from stoker.loader.state.epoch import Epoch, samplers_with_epochs, saves_draws
from stoker.loader.state.upgrade import VERSION, State
from stoker.order.computed_schedule import ComputedSchedule
from stoker.order.given_samplers import stateful
from stoker.order.position import Position
from stoker.order.sampler import EpochCounter, OrderSampler
from stoker.order.sampler_epochs import epoch_of
from stoker.order.schedules import predict_seeds
from stoker.order.seeds import SamplerSeeds
from stoker.table.chain import Chain
from stoker.table.table import Table


@dataclass
class Checkpointer:
    counter: EpochCounter
    loaded: Position | None = None  # until an epoch begins
    _base_seed: int | None = None  # persistent workers draw theirs once
    _evens_shards: bool = True  # see `Position`. It holds for the whole run.
    _loaded_seeds: SamplerSeeds = field(default_factory=SamplerSeeds)
    _latest: Epoch | None = None  # kept alive for `counter.running`
    _described: tuple[Chain, State] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def begin(self, config: LoaderConfig) -> Epoch:
        """Begin the next epoch, at the loaded position if that is in this epoch."""
        loaded, self.loaded = self._position_to_resume(config), None
        if loaded is None:
            epoch = Epoch(config, self._next_start(), SamplerSeeds(self._kept_base(config)))
        else:
            seeds = self._seeds_to_replay(config, loaded, self._loaded_seeds)
            epoch = Epoch(config, loaded, replace(seeds, private_state=loaded.sampler_draws))
        self.make_current(epoch)
        epoch.begin()
        return epoch

    def make_current(self, epoch: Epoch) -> None:
        """Make this the epoch that is saved. `set_epoch` or another iterator may displace it."""
        self._latest, self.counter.running = epoch, weakref.ref(epoch)
        if self.counter.epoch == epoch.start.epoch:
            self.counter.epoch += 1

    def keep_base(self, epoch: Epoch) -> None:
        """Note the base seed of the workers that an epoch has started, if they are to persist."""
        if epoch.config.num_workers:
            self._base_seed = epoch.seeds.base if epoch.config.persistent_workers else None

    def save(self, config: LoaderConfig) -> State:
        """Return the state after the batches delivered so far, as plain JSON values."""
        epoch: Epoch | None = None if self.counter.running is None else self.counter.running()
        is_resuming = self.loaded is not None and self.loaded.epoch == self.counter.epoch
        if epoch is None or is_resuming or epoch.is_over():
            return self._state(config, self._position_between_epochs(config, epoch))
        if not isinstance(epoch.schedule, ComputedSchedule) or not _only_counts_change(epoch):
            return self._state(epoch.config, epoch.position())
        if epoch.saved is None:
            epoch.saved = self._state(epoch.config, epoch.position())
        return epoch.saved | epoch.schedule.progress(epoch.delivered)

    def load(self, config: LoaderConfig, saved: State) -> None:
        """Check an upgraded state, restore the samplers and dataset, and keep it for `begin`."""
        identity.check(saved, self._describe(config), any_seed=config.seed_is_drawn)
        position = Position.load(saved)
        self.counter.set_epoch(position.epoch)
        _restore(config, position, saved["seed"])
        if config.persistent_workers and position.epoch and position.draws is not None:
            self._base_seed = position.draws["base"] or 0
        # The user may restore the generators before this or after it, so `begin` looks again.
        seeds = SamplerSeeds(**position.draws or {})
        self._loaded_seeds = self._seeds_to_replay(config, position, seeds)
        self.loaded, self._evens_shards = position, position.evens_shards

    def _state(self, config: LoaderConfig, position: Position) -> State:
        seeds = {"version": VERSION, "draw_seed": config.draw_seed}
        return seeds | self._describe(config) | position.save()

    def _kept_base(self, config: LoaderConfig) -> int | None:
        """An epoch without workers draws its own base seed, even while persistent ones wait."""
        return self._base_seed if config.num_workers else None

    def _next_start(self) -> Position:
        return Position(self.counter.epoch, evens_shards=self._evens_shards)

    def _position_between_epochs(self, config: LoaderConfig, last: Epoch | None) -> Position:
        """Return the loaded position if it still applies, or else the next epoch's start."""
        if (loaded := self._position_to_resume(config)) is not None:
            return copy.deepcopy(loaded)
        before = None if last is None else last.schedule
        seeds = SamplerSeeds()
        if saves_draws(config):
            base = self._kept_base(config) if config.seed is None else 0  # a seed draws none
            seeds = predict_seeds(config.samplers, config.generator, base, after=before)
        return Epoch(config, self._next_start(), seeds).position()

    def _position_to_resume(self, config: LoaderConfig) -> Position | None:
        """Return the loaded position, unless the loader or its sampler was set to another epoch."""
        loaded = self.loaded
        if loaded is None or loaded.epoch != self.counter.epoch:
            return None
        for name, sampler in samplers_with_epochs(config).items():
            if loaded.batch and getattr(loaded, name) not in (None, epoch_of(sampler)):
                return None
        return loaded

    def _seeds_to_replay(
        self, config: LoaderConfig, position: Position, seeds: SamplerSeeds
    ) -> SamplerSeeds:
        """Return the saved draws, without those that the generators are about to repeat anyway.

        That happens between epochs if the user has restored the generators too. They must then
        really be drawn from, so that they advance as in the original run.
        """
        if position.batch or seeds.base is None:
            return seeds
        base = self._kept_base(config)
        coming = predict_seeds(config.samplers, config.generator, base)
        if coming.base != seeds.base:
            return seeds
        return SamplerSeeds(base, None if coming.order == seeds.order else seeds.order)

    def _describe(self, config: LoaderConfig) -> State:
        """Describing a table or a stream reads files, but it cannot change. A Dataset may grow."""
        dataset = config.dataset
        if not isinstance(dataset, Chain):
            return identity.describe_data(dataset) | identity.describe_order(config)
        if self._described is None or self._described[0] is not dataset:
            self._described = dataset, identity.describe_data(dataset)
        return self._described[1] | identity.describe_order(config)


def _only_counts_change(epoch: Epoch) -> bool:
    """Whether an epoch's states are otherwise alike, which makes saving at each step cheap."""
    config = epoch.config
    return type(config.dataset) is Table and isinstance(config.row_sampler, OrderSampler)


def _restore(config: LoaderConfig, position: Position, seed: int) -> None:
    """Bring the samplers and the dataset to a position."""
    if isinstance(sampler := config.row_sampler, OrderSampler):
        sampler.seed, sampler.shift = seed, 0
        if position.start is not None:
            sampler.shift = position.start - sampler.start(position.epoch)
    for name, sampler in samplers_with_epochs(config).items():
        if (epoch := getattr(position, name)) is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
    holders = config.samplers.stateful, stateful(config.dataset)
    for holder, state in zip(holders, (position.sampler, position.dataset), strict=True):
        if holder is not None and state is not None:
            holder.load_state_dict(copy.deepcopy(state))
