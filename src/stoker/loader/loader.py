"""DataLoader: PyTorch's signature, with a few more keywords."""

import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data

from stoker.batch import generators
from stoker.batch.collation import collate
from stoker.loader import explaining, frameworks
from stoker.loader.checkpoints import Checkpointer
from stoker.loader.config import LoaderConfig, check, check_ranks
from stoker.loader.epoch import EpochState, given_samplers
from stoker.loader.grouping import grouping_for
from stoker.loader.iterator import LoaderIterator
from stoker.loader.pipeline import Pipeline
from stoker.loader.stats import Meter, Stats
from stoker.order import orders, sampler_epochs
from stoker.order.by_length import LengthGrouping
from stoker.order.sampler import (
    EpochCounter,
    GroupedBatchSampler,
    OrderSampler,
    ShardSampler,
    find_rank,
)
from stoker.steps.mix.step import Mix
from stoker.streams.stream import Stream
from stoker.table.chain import last_step
from stoker.table.table import Table

Sample_co = TypeVar("Sample_co", covariant=True)


class DataLoader(data.DataLoader[Sample_co]):
    """PyTorch's DataLoader, and a far faster one for tables, streams and well-known datasets.

    Args:
        shuffle: As in PyTorch, or `"block"`: a weaker shuffle that reads each chunk once.
        seed: With an int, order and randomness depend on it, the epoch and the position alone.
        threads: A cap on Stoker's threads.
        worker_method: `"thread"` runs `num_workers` as threads, for code that is thread-safe.
        device: Where batches arrive.
        shard: Split the rows over ranks: `"equal"` for training, `"exact"` for evaluation.
        rank: With `shard`, the data-parallel rank; by default that of `torch.distributed`.
        world_size: The number of those ranks.
        weights: One for each row, to draw rows with replacement.
        num_batches: A fixed length for an epoch. Each continues the order of the one before.
        on_error: `"replace"` logs a bad row, and puts another in its place.
        optimize: `False` runs datasets and transforms just as they are, with PyTorch's draws.
        by_length: A ragged field, or one of lengths. Each batch then holds rows of like length.
        max_tokens: A limit on a batch's rows times its longest. `batch_size` counts only above 1.
    """

    use_stateful_dataloader = True  # has Accelerate save and load the state
    # For a loader that was pickled before it had these attributes.
    optimize = True
    by_length: str | int | None = None
    max_tokens: int | None = None
    _grouping: LengthGrouping | None = None
    _draws_follow_torch = False  # whether `_seed` is only there for the ranks to agree on an order
    _draw_seed: int | None = None  # once it is fixed, as by a loaded state
    _evens_shards = True

    def __init__(
        self,
        dataset: data.Dataset[Sample_co],
        batch_size: int | None = 1,
        shuffle: bool | Literal["block"] | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        threads: int | None = None,
        worker_method: Literal["process", "thread"] = "process",
        device: torch.device | str | int | None = None,
        shard: Literal["equal", "exact"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Any = None,
        num_batches: int | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        optimize: bool = True,
        by_length: str | int | None = None,
        max_tokens: int | None = None,
    ) -> None:
        if isinstance(dataset, Stream) and shuffle:
            raise ValueError(
                "a stream has no index to shuffle. Use stoker.open for a true shuffle, or "
                "stream.shuffle(buffer) for one within a buffer."
            )
        sampler = frameworks.unwrap_lightning_sampler(sampler, batch_sampler, seed)
        super().__init__(
            dataset,
            batch_size=1 if max_tokens and batch_size is None else batch_size,
            shuffle=shuffle,  # type: ignore[arg-type]
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if collate_fn is None and self.batch_sampler is not None:
            self.collate_fn = collate

        # Lightning rebuilds a loader from plain attributes that are named like its parameters.
        self.seed = seed
        self.threads = threads
        self.worker_method = worker_method
        self.device = device
        self.shard = shard
        self.rank = rank
        self.world_size = world_size
        self.weights = weights
        self.num_batches = num_batches
        self.on_error = on_error
        self.optimize = optimize
        self.by_length = by_length
        self.max_tokens = max_tokens
        self._shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        self._sampler_given = sampler is not None or batch_sampler is not None
        self._seed: int | None = None  # the one in effect
        self._seed_is_drawn = False
        check(config := config_of(self))

        if by_length is not None and not self._sampler_given:
            self._grouping = grouping_for(config)
        self._accelerated = False
        self._meter = Meter()
        self._warned: set[Any] = set()  # what the user has been warned of
        self._kept: dict[Any, Any] = {}  # what lives on from epoch to epoch, such as workers
        self._seed = self._choose_seed(given := config.row_sampler)
        self._seed_is_drawn = seed is None and shard is None and self._seed is not None
        self._draws_follow_torch = seed is None and bool(shard or isinstance(given, OrderSampler))
        for part in given_samplers(config).values():
            sampler_epochs.watch(part)
        counter = given.counter if isinstance(given, OrderSampler) else EpochCounter()
        self._checkpointer = Checkpointer(counter)
        if self._seed is not None and not self._sampler_given:
            self._use_own_order()

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        check_ranks(config_of(self))
        self._warn_if_unsplit()
        if self._checkpointer.loaded is not None:
            frameworks.resume_fabric(self, self._checkpointer.loaded["epoch"])
        earlier = self._kept.pop("iterator", lambda: None)()
        if earlier is not None:  # persistent workers serve one iterator, as in PyTorch
            earlier.close()
        iterator = LoaderIterator(self, self._start_epoch, self._checkpointer, self._meter)
        # With a seed or a state the first batch fixes the epoch, since Lightning sets it late.
        if self._seed is None and self._checkpointer.loaded is None:
            iterator.start_now()
        if self.persistent_workers:
            self._kept["iterator"] = weakref.ref(iterator)
        if earlier is not None:
            earlier.successor = iterator
        return iterator

    def __len__(self) -> int:
        if isinstance(self.dataset, Stream) and self.num_batches is not None:
            return self.num_batches
        return super().__len__()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the workers, so that a copy starts at the next epoch without any."""
        return vars(self) | {"_kept": {}}

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch. Without this, each iteration advances it by one."""
        self._checkpointer.counter.set_epoch(epoch)
        for part in (self.sampler, self.batch_sampler, config_of(self).row_sampler, self.dataset):
            if callable(method := getattr(part, "set_epoch", None)):
                method(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the batches delivered so far, as plain JSON values."""
        if (epoch := self._checkpointer.running) is not None:
            return epoch.state_dict()
        return self._checkpointer.between_epochs(config_of(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iteration resume from a saved state."""
        self._checkpointer.load(config_of(self), state_dict)
        if self._seed_is_drawn:
            self._seed = state_dict["seed"]
        self._draw_seed = state_dict.get("draw_seed", self._seed)
        self._evens_shards = state_dict.get("evens_shards", False)

    def stats(self) -> Stats:
        """Return the rows per second so far, and the share of the loop spent waiting for data."""
        return self._meter.read()

    def explain(self) -> str:
        """Return a description of how each field is read, and why."""
        return explaining.Explanation(explaining.explain(config_of(self), self._kept))

    def _start_epoch(self, stack: ExitStack) -> tuple[EpochState, Iterator[Any]]:
        if self.timeout and not self.num_workers:  # PyTorch's own error
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        epoch = self._checkpointer.begin(config_of(self))
        if isinstance(self.dataset, Stream) and self.num_batches:  # it runs on across epochs
            self._draw_seed = epoch.config.draw_seed
        batches = Pipeline(epoch, stack, self._kept, self._warned).batches()
        self._checkpointer.base_seed = epoch.seeds.base if self.persistent_workers else None
        if self._accelerated:
            announced = frameworks.for_accelerate(batches, self, epoch.schedule)
            batches = stack.enter_context(closing(announced))
        return epoch, batches

    def _choose_seed(self, sampler: Any) -> int | None:
        """The seed in effect, or None if order and randomness are drawn as in PyTorch."""
        seed = None if self.seed is None else operator.index(self.seed)
        if isinstance(sampler, OrderSampler):
            return sampler.seed
        if seed is not None:
            return seed
        if self.shard:
            return 0
        special = self.weights is not None or self.num_batches or self._shuffle == "block"
        if special or self._grouping or (self._shuffle and _is_vast_mixture(self.dataset)):
            return generators.draw_seed(self.generator)
        return None

    def _choose_draw_seed(self) -> int | None:
        """Reads torch's seed without drawing, so that ranks that seed alike save the same state."""
        if self._draw_seed is not None:
            return self._draw_seed
        if self._draws_follow_torch:
            return (self.generator or torch.default_generator).initial_seed()
        return self._seed

    def _use_own_order(self) -> None:
        """Replaces PyTorch's default sampler with an `OrderSampler`."""
        dataset: Any = self.dataset
        if isinstance(dataset, data.IterableDataset):
            return
        assert self._seed is not None
        kind = ShardSampler if self.shard else OrderSampler
        sampler = kind(
            dataset,
            shuffle=self._shuffle,
            seed=self._seed,
            batch_size=self.batch_size or 1,
            drop_last=self.drop_last,
            shard=self.shard,
            given_rank=(self.rank, self.world_size),
            sums=None
            if self.weights is None
            else orders.cumulative_weights(self.weights, len(dataset)),
            num_batches=self.num_batches,
            edges=partial(last_step(dataset).edges, "chunks")
            if isinstance(dataset, Table)
            else None,
            counter=self._checkpointer.counter,
            grouping=self._grouping,
        )
        vars(self)["sampler"] = sampler  # PyTorch forbids assigning it
        if self._grouping:
            batches = GroupedBatchSampler(sampler, sampler.batch_size, self.drop_last)
            vars(self)["batch_sampler"] = batches
        elif self.batch_sampler is not None:
            # The Hugging Face Trainer sets the epoch of a resumed run on the batch sampler.
            vars(self.batch_sampler).update(sampler=sampler, set_epoch=sampler.set_epoch)

    def _warn_if_unsplit(self) -> None:
        if self.shard or self._sampler_given or "unsplit" in self._warned:
            return
        if isinstance(self.dataset, data.IterableDataset) and not isinstance(self.dataset, Stream):
            return  # it may split itself
        if (world := find_rank(self.rank, self.world_size)[1]) > 1:
            self._warned.add("unsplit")
            warnings.warn(
                f"each of the {world} ranks will get all rows. To split them, pass shard='equal' "
                "for training or shard='exact' for evaluation.",
                stacklevel=3,
            )

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Whether the loader can shard itself.

        Accelerate keeps such a loader as it is, and shards any other in its own way.
        """
        if isinstance(self.dataset, data.IterableDataset):
            return isinstance(self.dataset, Stream)
        can_split = isinstance(config_of(self).row_sampler, OrderSampler | data.DistributedSampler)
        return can_split or not self._sampler_given

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """Takes on Accelerate's device, sharding and seed when `prepare` assigns this."""
        asked = frameworks.preparation(self)
        self._accelerated = True
        if self.device is None:
            self.device = asked.device
        if self.shard is not None or self._sampler_given:
            return
        self.rank = asked.rank if self.rank is None else self.rank
        self.world_size = self.world_size or asked.world_size
        lone_stream = (
            isinstance(self.dataset, Stream) and not self.num_batches and self.world_size == 1
        )
        uneven = not asked.even_batches and self.on_error == "raise"
        self.shard = "exact" if lone_stream or uneven else "equal"
        check(config_of(self))
        if asked.split_batches:
            self._split_batches(self.world_size)
        if self.seed is None:
            drawn = generators.draw_seed(self.generator) if self._seed is None else self._seed
            self._seed = frameworks.broadcast_seed(drawn) if asked.seed is None else asked.seed
            self._seed_is_drawn, self._draws_follow_torch = True, asked.seed is not None
        self._use_own_order()

    def _split_batches(self, ranks: int) -> None:
        """Makes `batch_size` the size of all ranks' batches together."""
        if self.batch_size is None or self.batch_size % ranks:
            raise ValueError(
                f"with split_batches=True, batch_size must be a multiple of the {ranks} ranks, "
                f"not {self.batch_size}"
            )
        size = self.batch_size // ranks
        self._grouping = self._grouping and replace(self._grouping, batch_size=size)
        vars(self)["batch_size"] = vars(self.batch_sampler)["batch_size"] = size

    @property
    def __class__(self) -> type:
        """The loader's class, except that it poses as Accelerate's to `skip_first_batches`.

        That function keeps the device only for a loader of Accelerate's own type.
        """
        if sys._getframe(1).f_code.co_name == "skip_first_batches" and self._accelerated:
            return frameworks.prepare_for_skipping(
                self, config_of(self), self._checkpointer.counter
            )
        return type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)


def _is_vast_mixture(dataset: Any) -> bool:
    """Whether it is a mixture so long that PyTorch's stored permutation would fill the memory."""
    is_long = isinstance(dataset, Table) and len(dataset) > 1 << 24
    return is_long and any(isinstance(step, Mix) for step in last_step(dataset).walk())


def config_of(loader: DataLoader[Any]) -> LoaderConfig:
    """Returns the loader's current options, which users and frameworks change between epochs."""
    private: dict[str, Any] = {
        "shuffle": loader._shuffle,
        "seed": loader._seed,
        "seed_is_drawn": loader._seed_is_drawn,
        "draw_seed": loader._choose_draw_seed(),
        "evens_shards": loader._evens_shards,
        "sampler_given": loader._sampler_given,
        "reported_length": loader._IterableDataset_len_called,
    }
    names = (each.name for each in fields(LoaderConfig))
    return LoaderConfig(**{n: private[n] if n in private else getattr(loader, n) for n in names})
