"""Where a loader is: its next epoch, how far the present one has got, and what to resume."""

import copy
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler

from stoker.batch import generators
from stoker.loader import dice, state
from stoker.loader.dice import Dice
from stoker.loader.schedules import Pulled, Schedule, is_permutation, own_generator, stateful
from stoker.order.sampler import Clock, OrderSampler, Place, find_rank
from stoker.storage.once import Once
from stoker.table.chain import Chain
from stoker.table.stream import Stream
from stoker.table.table import Table

if TYPE_CHECKING:
    from stoker.loader.loader import DataLoader


@dataclass
class Progress:
    """That of one pass. It refers to no thread, so a loader may keep it."""

    epoch: int
    dice: Dice
    place: Place
    resumed: bool = False
    schedule: Schedule | None = None  # None for what has no rows to schedule
    length: int | None = None  # the batches that are to come, if that is known
    start: int | None = None  # with `num_batches`, if it is not where the sampler would say
    handed: int = 0
    ended: bool = False


@dataclass
class Bookmark:
    clock: Clock
    saved: dict[str, Any] | None = None  # loaded, and not yet resumed
    draws: Dice = field(default_factory=Dice)  # those of it that are to be replayed
    base: int | None = None  # persistent workers draw their base seed once
    _data: Once[dict[str, Any]] = field(default_factory=Once)
    _identities: dict[Any, dict[str, Any]] = field(default_factory=dict)

    def begin(self, loader: "DataLoader[Any]") -> Progress:
        saved, epoch = self._pending(loader), self.clock.epoch
        self.saved, self.clock.epoch = None, epoch + 1
        if saved is None:
            progress = Progress(epoch, Dice(self.base), Place())
        else:
            draws = self._to_replay(loader, saved, self.draws)
            progress = Progress(
                epoch, draws, Place(saved["batch"], saved["position"], saved.get("lanes")), True
            )
        self.clock.current = progress
        return progress

    def save(self, loader: "DataLoader[Any]") -> dict[str, Any]:
        if (saved := self._pending(loader)) is not None:
            return copy.deepcopy(saved)
        progress, sampler = self.clock.current, loader._heart
        result = {"version": state.VERSION, **self._identity(loader)}
        over = progress is None or progress.ended or progress.handed == progress.length
        if over:
            result |= {"epoch": self.clock.epoch, "batch": 0, "position": 0}
            if progress is not None and isinstance(progress.schedule, Pulled):
                progress.schedule.finish()
            if (holder := stateful(loader.batch_sampler, sampler)) is not None:
                result["sampler"] = copy.deepcopy(holder.state_dict())
        elif progress.schedule is None:
            batch = progress.place.batch + progress.handed
            result |= {
                "epoch": progress.epoch,
                "batch": batch,
                "position": batch * (loader.batch_size or 1),
            }
        else:
            result |= {"epoch": progress.epoch, **progress.schedule.place(progress.handed)}
        if isinstance(sampler, OrderSampler):
            if sampler.shuffle == "block" and not over:
                result["lanes"] = progress.place.lanes or sampler.lanes
            if sampler.num_batches is not None:
                usual = over or progress.start is None
                result["start"] = sampler.start(result["epoch"]) if usual else progress.start
        elif type(getattr(sampler, "epoch", None)) is int:
            result["sampler_epoch"] = sampler.epoch
        if loader._seed is None:
            drawn = not over and (progress.handed or progress.dice.order is not None)
            result["draws"] = asdict(progress.dice if drawn else self._peek(loader, progress, over))
        if (holder := stateful(loader.dataset)) is not None:
            result["dataset"] = copy.deepcopy(holder.state_dict())
        return result

    def load(self, loader: "DataLoader[Any]", saved: dict[str, Any]) -> None:
        identity, sampler = self._identity(loader), loader._heart
        drawn = loader.seed is None and loader.shard is None and identity["seed"] is not None
        ignored = (
            {"seed"}
            if drawn and isinstance(saved, dict) and saved.get("seed") is not None
            else set()
        )
        if isinstance(saved, dict) and not saved.get("batch") and not identity.get("num_batches"):
            ignored |= {"batch_size", "world_size", "num_workers"}
        state.check(saved, {name: value for name, value in identity.items() if name not in ignored})
        saved = copy.deepcopy(dict(saved))
        self.clock.set_epoch(saved["epoch"])
        if drawn:
            loader._seed = saved["seed"]
        if isinstance(sampler, OrderSampler):
            sampler.seed, sampler.shift = saved["seed"], 0
            if "start" in saved:
                sampler.shift = saved["start"] - sampler.start(saved["epoch"])
        if "sampler_epoch" in saved and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(saved["sampler_epoch"])
        for name, things in {
            "sampler": (loader.batch_sampler, sampler),
            "dataset": (loader.dataset,),
        }.items():
            if name in saved and (holder := stateful(*things)) is not None:
                holder.load_state_dict(copy.deepcopy(saved[name]))
        if loader.persistent_workers and saved["epoch"] and "draws" in saved:
            self.base = saved["draws"]["base"] or 0
        self.saved, self.draws = (
            saved,
            self._to_replay(loader, saved, Dice(**saved.get("draws", {}))),
        )

    def _to_replay(self, loader: "DataLoader[Any]", saved: dict[str, Any], draws: Dice) -> Dice:
        """Between epochs, a restored generator gives these very draws, and must move on."""
        if saved["batch"] or draws.base is None:
            return draws
        coming = self._peek(loader, None)
        if coming.base != draws.base:
            return draws
        return Dice(self.base, None if coming.order == draws.order else draws.order)

    def _pending(self, loader: "DataLoader[Any]") -> dict[str, Any] | None:
        """A loaded state holds in its own epoch only."""
        saved = self.saved
        if saved is None or saved["epoch"] != self.clock.epoch:
            return None
        same = "sampler_epoch" not in saved or saved["sampler_epoch"] == getattr(
            loader._heart, "epoch", None
        )
        return saved if same or not saved["batch"] else None

    def _identity(self, loader: "DataLoader[Any]") -> dict[str, Any]:
        """What a state must share with the loader. That of a table is worked out once."""
        if not isinstance(loader.dataset, Table) or not isinstance(loader._heart, OrderSampler):
            return self._describe(loader)
        if (key := (loader._seed, type(loader._heart))) not in self._identities:
            self._identities[key] = self._describe(loader)
        return self._identities[key]

    def _describe(self, loader: "DataLoader[Any]") -> dict[str, Any]:
        sampler, dataset = loader._heart, loader.dataset
        data = (
            self._data.get(partial(state.describe_data, dataset))
            if isinstance(dataset, Chain)
            else state.describe_data(dataset)
        )
        order = type(sampler).__name__
        identity = {**data, "seed": loader._seed, "num_batches": loader.num_batches}
        if isinstance(sampler, OrderSampler):
            order = {False: "sequential", True: "shuffle", "block": "block"}[sampler.shuffle]
            if sampler.sums is not None:
                order = (
                    "weights "
                    f"{sampler.sums[:: len(sampler.sums) // 64 + 1].sum() / sampler.sums[-1]:.12g}"
                )
        elif type(sampler) is DistributedSampler:
            order += f" {sampler.seed if sampler.shuffle else 'sequential'}"
        elif type(sampler) is not SequentialSampler and not is_permutation(sampler):
            # Its place is a number of batches, which holds only while they are made alike.
            split = loader.shard or not isinstance(dataset, Stream)
            world = find_rank(loader.rank, loader.world_size)[1] if split else 1
            identity |= {"batch_size": loader.batch_size, "world_size": world}
            if isinstance(dataset, IterableDataset):
                order = "as it comes"
                identity |= (
                    {} if isinstance(dataset, Stream) else {"num_workers": loader.num_workers}
                )
        return identity | {"order": order}

    def _peek(
        self, loader: "DataLoader[Any]", progress: Progress | None, over: bool = True
    ) -> Dice:
        """What the coming pass will draw, found on copies of the generators."""
        sampler = loader._heart
        own = own_generator(sampler)
        copies = {id(generator): dice.clone(generator) for generator in (loader.generator, own)}
        source = copies[id(own)]
        if over and progress and progress.schedule and progress.schedule.last_draw:
            progress.schedule.last_draw(source)
        base = self.base if over or progress is None else progress.dice.base or 0
        base = generators.draw_seed(copies[id(loader.generator)]) if base is None else base
        if type(sampler) in (SequentialSampler, DistributedSampler) or isinstance(
            loader.dataset, IterableDataset
        ):
            return Dice(base)
        plain = is_permutation(sampler) and own is None
        return Dice(
            base, generators.draw_seed(source) if plain else dice.to_text(source.get_state())
        )
