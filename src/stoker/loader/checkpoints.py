"""Saves and loads a loader's state, and carries the epoch number from one epoch to the next."""

import copy
from dataclasses import dataclass, field
from functools import partial

from stoker.loader import identity
from stoker.loader.config import LoaderConfig
from stoker.loader.epoch import EpochState, State, given_samplers, saves_draws
from stoker.order.sampler import EpochCounter, OrderSampler, ResumePoint
from stoker.order.sampler_epochs import epoch_of
from stoker.order.schedules import SamplerSchedule, stateful
from stoker.order.seeds import SamplerSeeds
from stoker.order.torch_samplers import predict_seeds
from stoker.runtime.once import Once
from stoker.table.chain import Chain


@dataclass
class Checkpointer:
    """Begins a loader's epochs, from a loaded state if there is one."""

    counter: EpochCounter
    loaded: State | None = None  # until an epoch begins
    base_seed: int | None = None  # persistent workers draw theirs once
    _loaded_seeds: SamplerSeeds = field(default_factory=SamplerSeeds)
    _data: Once[State] = field(default_factory=Once)

    @property
    def running(self) -> EpochState | None:
        """The epoch whose state is the loader's. None between epochs, and after loading."""
        epoch: EpochState | None = self.counter.running
        resuming = self.loaded is not None and self.loaded["epoch"] == self.counter.epoch
        return None if epoch is None or epoch.over or resuming else epoch

    def begin(self, config: LoaderConfig) -> EpochState:
        """Begins the next epoch, at the point of the loaded state if that is for this epoch."""
        saved, self.loaded = self._state_to_resume(config), None
        epoch = self._next_epoch(config, SamplerSeeds(self.base_seed))
        if saved is not None:
            epoch.seeds = self._seeds_to_replay(config, saved, self._loaded_seeds)
            epoch.seeds.private_state = saved.get("sampler_draws")
            epoch.start = ResumePoint(saved["batch"], saved["position"], saved.get("lanes"))
            # An epoch that was saved midway without this key had only torch's samplers seeded.
            epoch.seeds_sampler = saved.get("seeds_sampler", not saved["batch"])
        self.counter.epoch, self.counter.running = epoch.number + 1, epoch
        epoch.begin()
        return epoch

    def make_current(self, epoch: EpochState) -> None:
        """Makes this the epoch that `state_dict` saves, since it has just delivered a batch.

        `set_epoch` or another iterator may have displaced it.
        """
        self.counter.running = epoch
        if self.counter.epoch == epoch.number:
            self.counter.epoch += 1

    def between_epochs(self, config: LoaderConfig) -> State:
        """Returns the loaded state if it still applies, or else that of the next epoch's start."""
        if (saved := self._state_to_resume(config)) is not None:
            return copy.deepcopy(saved)
        before = None if self.counter.running is None else self.counter.running.schedule
        if isinstance(before, SamplerSchedule):
            before.finish()
        seeds = SamplerSeeds()
        if saves_draws(config):
            base = self.base_seed if config.seed is None else 0  # with a seed, none is drawn
            seeds = predict_seeds(config.samplers, config.generator, base, after=before)
        return self._next_epoch(config, seeds).state_dict()

    def load(self, config: LoaderConfig, saved: State) -> None:
        """Checks a saved state, restores the samplers and dataset, and keeps it for `begin`."""
        current = _describe_data(self._data, config.dataset) | identity.describe_order(config)
        identity.check(saved, current, any_seed=config.seed_is_drawn)
        saved = copy.deepcopy(dict(saved))
        self.counter.set_epoch(saved["epoch"])
        _restore_samplers(config, saved)
        if "dataset" in saved and (holder := stateful(config.dataset)) is not None:
            holder.load_state_dict(copy.deepcopy(saved["dataset"]))
        if config.persistent_workers and saved["epoch"] and "draws" in saved:
            self.base_seed = saved["draws"]["base"] or 0
        self._loaded_seeds = self._seeds_to_replay(
            config, saved, SamplerSeeds(**saved.get("draws", {}))
        )
        self.loaded = saved

    def _next_epoch(self, config: LoaderConfig, seeds: SamplerSeeds) -> EpochState:
        describe = partial(_describe_data, self._data, config.dataset)
        return EpochState(config, describe, self.counter.epoch, seeds)

    def _state_to_resume(self, config: LoaderConfig) -> State | None:
        """Returns the loaded state, unless the loader or its sampler was set to another epoch."""
        saved = self.loaded
        if saved is None or saved["epoch"] != self.counter.epoch:
            return None
        for key, sampler in given_samplers(config).items():
            if saved["batch"] and key in saved and saved[key] != epoch_of(sampler):
                return None
        return saved

    def _seeds_to_replay(
        self, config: LoaderConfig, saved: State, seeds: SamplerSeeds
    ) -> SamplerSeeds:
        """Returns the saved draws, without those that the generators are about to repeat anyway.

        That happens between epochs if the user has restored the generators too. They must then
        really be drawn from, so that they advance as in the original run.
        """
        if saved["batch"] or seeds.base is None:
            return seeds
        coming = predict_seeds(config.samplers, config.generator, self.base_seed)
        if coming.base != seeds.base:
            return seeds
        return SamplerSeeds(self.base_seed, None if coming.order == seeds.order else seeds.order)


def _describe_data(known: Once[State], dataset: object) -> State:
    """Describes the dataset, and caches the description of a table or a stream.

    Those cannot change, and describing them reads files. Any other dataset may grow.
    """
    describe = partial(identity.describe_data, dataset)
    return known.get(describe) if isinstance(dataset, Chain) else describe()


def _restore_samplers(config: LoaderConfig, saved: State) -> None:
    if isinstance(sampler := config.row_sampler, OrderSampler):
        sampler.seed, sampler.shift = saved["seed"], 0
        if "start" in saved:
            sampler.shift = saved["start"] - sampler.start(saved["epoch"])
    for key, part in given_samplers(config).items():
        if key in saved and hasattr(part, "set_epoch"):
            part.set_epoch(saved[key])
    if "sampler" in saved and (holder := config.samplers.stateful) is not None:
        holder.load_state_dict(copy.deepcopy(saved["sampler"]))
