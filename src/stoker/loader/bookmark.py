"""Where a loader is: its next epoch, how far the present one has got, and what to resume."""

import copy
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler

from stoker.batch import generators
from stoker.loader import dice, state
from stoker.loader.dice import Dice
from stoker.loader.sampler_epochs import epoch_of
from stoker.loader.schedules import (
    Computed,
    Pulled,
    Schedule,
    is_permutation,
    own_generator,
    stateful,
)
from stoker.order.sampler import Clock, OrderSampler, Place
from stoker.storage.once import Once
from stoker.table.chain import Chain
from stoker.table.table import Table

if TYPE_CHECKING:
    from stoker.loader.loader import DataLoader

State = dict[str, Any]


@dataclass
class Progress:
    """How far one pass has got. It refers to no thread, so a loader may keep it."""

    epoch: int
    dice: Dice
    place: Place  # where the pass began
    resumed: bool = False
    seeds_sampler: bool = True  # False in an epoch that a state from before seeded samplers resumes
    schedule: Schedule | None = None  # None for what has no rows to schedule
    length: int | None = None  # the batches that are to come on the rank with the most, if known
    start: int | None = None  # with `num_batches`, if it is not where the sampler would say
    handed: int = 0  # the batches that the user has had
    ended: bool = False
    steady: State = field(default_factory=dict)  # a state of it, if only the place can change


@dataclass
class Bookmark:
    """Begins a loader's passes, and saves and loads its state."""

    clock: Clock
    saved: State | None = None  # loaded, and not yet resumed
    draws: Dice = field(default_factory=Dice)  # the draws in `saved` that are to be replayed
    base: int | None = None  # persistent workers draw their base seed once
    _data: Once[State] = field(default_factory=Once)

    def begin(self, loader: "DataLoader[Any]") -> Progress:
        """Start the clock's epoch, from the loaded state if there is one."""
        saved = self._pending(loader)
        epoch = self.clock.epoch
        self.saved = None
        self.clock.epoch += 1
        if saved is None:
            progress = Progress(epoch, Dice(self.base), Place())
        else:
            draws = self._to_replay(loader, saved, self.draws)
            place = Place(saved["batch"], saved["position"], saved.get("lanes"))
            draws.sampler = saved.get("sampler_draws")
            # Commit 42be0f5 seeded only torch's samplers, and its states do not have this key.
            seeds = saved.get("seeds_sampler", not saved["batch"])
            progress = Progress(epoch, draws, place, resumed=True, seeds_sampler=seeds)
        self.clock.current = progress
        return progress

    def save(self, loader: "DataLoader[Any]") -> State:
        if (saved := self._pending(loader)) is not None:
            return copy.deepcopy(saved)
        running: Progress | None = self.clock.current
        if running is not None and (running.ended or running.handed == running.length):
            running = None
        if running is not None and running.steady:
            return running.steady | _place_in(running, loader)
        result = self._state(loader, running)
        if running is not None and _is_steady(result, running, loader):
            running.steady = dict(result)
        return result

    def _state(self, loader: "DataLoader[Any]", running: Progress | None) -> State:
        sampler = loader._row_sampler
        result = {"version": state.VERSION, **self._identity(loader, sampler)}
        result |= self._next_epoch(loader) if running is None else _place_in(running, loader)
        if isinstance(sampler, OrderSampler):
            if sampler.shuffle == "block" and running is not None:
                result["lanes"] = running.place.lanes or sampler.lanes
            if sampler.num_batches is not None:
                start = None if running is None else running.start
                result["start"] = sampler.start(result["epoch"]) if start is None else start
        elif loader._seed is not None and not isinstance(loader.dataset, IterableDataset):
            result["seeds_sampler"] = running is None or running.seeds_sampler
        for name, part in given_samplers(loader).items():
            if (epoch := epoch_of(part)) is not None:
                result[name] = epoch
        if loader._seed is None:
            draws = self._to_save(loader, running)
            result["draws"] = {"base": draws.base, "order": draws.order}
        elif own_generator(sampler) is not None:  # which the seed does not set
            result["draws"] = {"base": None, "order": self._to_save(loader, running).order}
        if (holder := stateful(loader.dataset)) is not None:
            result["dataset"] = copy.deepcopy(holder.state_dict())
        return result

    def load(self, loader: "DataLoader[Any]", saved: State) -> None:
        identity = self._identity(loader, loader._row_sampler)
        state.check(saved, identity, any_seed=loader._seed_is_drawn)

        saved = copy.deepcopy(dict(saved))
        self.clock.set_epoch(saved["epoch"])
        if loader._seed_is_drawn:
            loader._seed = saved["seed"]
        _restore_sampler(loader, saved)
        if "dataset" in saved and (holder := stateful(loader.dataset)) is not None:
            holder.load_state_dict(copy.deepcopy(saved["dataset"]))
        if loader.persistent_workers and saved["epoch"] and "draws" in saved:
            self.base = saved["draws"]["base"] or 0
        self.draws = self._to_replay(loader, saved, Dice(**saved.get("draws", {})))
        self.saved = saved

    def _pending(self, loader: "DataLoader[Any]") -> State | None:
        """The loaded state, unless the loader or its sampler has been set to another epoch."""
        saved = self.saved
        if saved is None or saved["epoch"] != self.clock.epoch:
            return None
        for name, sampler in given_samplers(loader).items():
            if saved["batch"] and name in saved and saved[name] != epoch_of(sampler):
                return None
        return saved

    def _identity(self, loader: "DataLoader[Any]", sampler: Any) -> State:
        """What a state must share with the loader."""
        dataset, order = loader.dataset, state.describe_order(loader, sampler)
        if isinstance(dataset, Chain):
            return self._data.get(partial(state.describe_data, dataset)) | order
        return state.describe_data(dataset) | order

    def _next_epoch(self, loader: "DataLoader[Any]") -> State:
        """The place between two passes."""
        place: State = {"epoch": self.clock.epoch, "batch": 0, "position": 0}
        last = self.clock.current
        if last is not None and isinstance(last.schedule, Pulled):
            last.schedule.finish()
        if (holder := stateful(loader.batch_sampler, loader._row_sampler)) is not None:
            place["sampler"] = copy.deepcopy(holder.state_dict())
        return place

    def _to_save(self, loader: "DataLoader[Any]", running: Progress | None) -> Dice:
        """What the running pass has drawn or will draw, or else what the next one will."""
        if running is None:
            last = self.clock.current
            return _foresee(loader, self.base, after=None if last is None else last.schedule)
        if running.handed or running.dice.order is not None:
            return running.dice
        return _foresee(loader, running.dice.base or 0)

    def _to_replay(self, loader: "DataLoader[Any]", saved: State, draws: Dice) -> Dice:
        """The saved draws, less those that the generators are about to give anyway.

        That happens between epochs if the user has restored them too, and then they must move on.
        """
        if saved["batch"] or draws.base is None:
            return draws
        coming = _foresee(loader, self.base)
        if coming.base != draws.base:
            return draws
        return Dice(self.base, None if coming.order == draws.order else draws.order)


def given_samplers(loader: "DataLoader[Any]") -> dict[str, Any]:
    """Those that may have an epoch of their own, each under its key in a state."""
    sampler, batches = loader._row_sampler, loader.batch_sampler
    if isinstance(sampler, OrderSampler):
        return {}
    return {"sampler_epoch": sampler} | (
        {} if batches is sampler else {"batch_sampler_epoch": batches}
    )


def _is_steady(saved: State, progress: Progress, loader: "DataLoader[Any]") -> bool:
    """A table in an order of Stoker's own, with a state that a shallow copy does not share."""
    ours = isinstance(loader.dataset, Table) and isinstance(loader._row_sampler, OrderSampler)
    flat = "lanes" not in saved and "dataset" not in saved
    return ours and flat and isinstance(progress.schedule, Computed)


def _place_in(progress: Progress, loader: "DataLoader[Any]") -> State:
    """The place after the batches that a pass has handed out."""
    if progress.schedule is not None:
        return {"epoch": progress.epoch, **progress.schedule.place(progress.handed)}
    batch = progress.place.batch + progress.handed
    return {"epoch": progress.epoch, "batch": batch, "position": batch * (loader.batch_size or 1)}


def _restore_sampler(loader: "DataLoader[Any]", saved: State) -> None:
    sampler = loader._row_sampler
    if isinstance(sampler, OrderSampler):
        sampler.seed = saved["seed"]
        sampler.shift = 0
        if "start" in saved:
            sampler.shift = saved["start"] - sampler.start(saved["epoch"])
    for name, part in given_samplers(loader).items():
        if name in saved and hasattr(part, "set_epoch"):
            part.set_epoch(saved[name])
    if "sampler" in saved and (holder := stateful(loader.batch_sampler, sampler)) is not None:
        holder.load_state_dict(copy.deepcopy(saved["sampler"]))


def _foresee(loader: "DataLoader[Any]", base: int | None, after: Schedule | None = None) -> Dice:
    """What a pass will draw, found on copies of the generators.

    `base` is its base seed if it has one already. `after` is the schedule of the pass before it.
    """
    sampler = loader._row_sampler
    own = own_generator(sampler)
    for_base = dice.clone(loader.generator)
    for_order = for_base if own is loader.generator else dice.clone(own)
    if after is not None and after.last_draw:
        after.last_draw(for_order)
    if base is None and loader._seed is None:
        base = generators.draw_seed(for_base)
    draws_nothing = type(sampler) in (SequentialSampler, DistributedSampler)
    if draws_nothing or isinstance(loader.dataset, IterableDataset):
        return Dice(base)
    if is_permutation(sampler) and own is None:
        return Dice(base, generators.draw_seed(for_order))
    return Dice(base, dice.to_text(for_order.get_state()))
