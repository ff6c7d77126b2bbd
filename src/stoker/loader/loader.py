"""DataLoader: PyTorch's signature, with a few more keywords."""

import copy
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data
from torch.utils.data import default_collate

from stoker.batch import generators
from stoker.batch.collation import collate
from stoker.loader import accelerate, explaining, lightning
from stoker.loader.checks import check, check_ranks
from stoker.loader.config import LoaderConfig
from stoker.loader.grouping import grouping_for
from stoker.loader.iterator import LoaderIterator
from stoker.loader.pipeline import start_batches
from stoker.loader.resources import Resources
from stoker.loader.seeds import Seeds, choose_seeds
from stoker.loader.state.checkpoints import Checkpointer
from stoker.loader.state.epoch import Epoch, samplers_with_epochs
from stoker.loader.state.upgrade import upgrade
from stoker.loader.stats import Meter, Stats
from stoker.media.item_cache import ItemCache
from stoker.order import orders, sampler_epochs
from stoker.order.by_length import LengthGrouping
from stoker.order.given_samplers import Samplers
from stoker.order.sampler import (
    EpochCounter,
    GroupedBatchSampler,
    OrderSampler,
    ShardSampler,
    find_rank,
)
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

    seed: int | None
    threads: int | None
    worker_method: Literal["process", "thread"]
    device: torch.device | str | int | None
    shard: Literal["equal", "exact"] | None
    rank: int | None
    world_size: int | None
    weights: Any
    num_batches: int | None
    on_error: Literal["raise", "replace"]
    optimize: bool
    by_length: str | int | None
    max_tokens: int | None
    _shuffle: bool | str
    _sampler_given: bool
    _seeds: Seeds
    _grouping: LengthGrouping | None
    _accelerated: bool
    _meter: Meter
    _resources: Resources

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
        sampler = lightning.unwrap_sampler(sampler, batch_sampler, seed)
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

        # Lightning rebuilds a loader from plain attributes that are named like its parameters.
        # They bypass PyTorch's `__setattr__`, which takes longer than the rest of this.
        is_default = collate_fn is None and self.collate_fn is default_collate  # and not patched
        vars(self).update(
            collate_fn=collate if is_default else self.collate_fn,
            seed=seed,
            threads=threads,
            worker_method=worker_method,
            device=device,
            shard=shard,
            rank=rank,
            world_size=world_size,
            weights=weights,
            num_batches=num_batches,
            on_error=on_error,
            optimize=optimize,
            by_length=by_length,
            max_tokens=max_tokens,
            _shuffle=shuffle if isinstance(shuffle, str) else bool(shuffle),
            _sampler_given=sampler is not None or batch_sampler is not None,
            _seeds=Seeds(),
            _grouping=None,
            _accelerated=False,
            _meter=Meter(),
            _resources=Resources(items=ItemCache.of(dataset)),
        )
        check(config := config_of(self))

        if by_length is not None and not self._sampler_given:
            self._grouping = grouping_for(config)
        self._seeds = choose_seeds(config, seed)
        for each in samplers_with_epochs(config).values():
            sampler_epochs.watch(each)
        given = config.row_sampler
        counter = given.counter if isinstance(given, OrderSampler) else EpochCounter()
        self._checkpointer = Checkpointer(counter)
        if self._seeds.order is not None and not self._sampler_given:
            self._use_own_order()

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        if self.rank is not None or self.world_size is not None:
            check_ranks(config_of(self))
        if not self._meter.batches:
            self._warn_if_unsplit()
        if (loaded := self._checkpointer.loaded) is not None:
            lightning.resume_fabric(self, loaded.epoch)
        iterator = LoaderIterator(self)
        if self.persistent_workers and self.num_workers:  # they serve one iterator, as in PyTorch
            earlier = None if self._resources.iterator is None else self._resources.iterator()
            if earlier is not None:
                earlier.close()
                earlier.successor = iterator
            self._resources.iterator = weakref.ref(iterator)
        # With a seed or a state the first batch fixes the epoch, since Lightning sets it late.
        if self._seeds.order is None and loaded is None:
            iterator.start_now()
        return iterator

    def __len__(self) -> int:
        if isinstance(self.dataset, Stream) and self.num_batches is not None:
            return self.num_batches
        return super().__len__()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the workers, so that a copy starts at the next epoch without any."""
        return vars(self) | {"_resources": copy.copy(self._resources)}

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch. Without this, each iteration advances it by one."""
        self._checkpointer.counter.set_epoch(epoch)
        for part in (self.sampler, self.batch_sampler, config_of(self).row_sampler, self.dataset):
            if callable(method := getattr(part, "set_epoch", None)):
                method(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the batches delivered so far, as plain JSON values."""
        return self._checkpointer.save(config_of(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iteration resume from a saved state."""
        state = upgrade(state_dict)
        self._checkpointer.load(config_of(self), state)
        order = state["seed"] if self._seeds.is_drawn else self._seeds.order
        self._seeds = replace(self._seeds, order=order, draws=state["draw_seed"])

    def stats(self) -> Stats:
        """Return the rows per second so far, and the share of the loop spent waiting for data."""
        return self._meter.read()

    def explain(self) -> str:
        """Return a description of how each field is read, and why."""
        return explaining.Explanation(explaining.explain(config_of(self), self._resources.fetcher))

    def _begin_epoch(self) -> Epoch:
        if self.timeout and not self.num_workers:  # PyTorch's own error
            raise AssertionError("_SingleProcessDataLoaderIter requires timeout == 0")
        epoch = self._checkpointer.begin(config_of(self))
        if self.num_batches and isinstance(self.dataset, Stream):  # it runs on across epochs
            self._seeds = replace(self._seeds, draws=epoch.config.draw_seed)
        return epoch

    def _start_batches(self, epoch: Epoch, stack: ExitStack) -> Iterator[Any]:
        batches = start_batches(epoch, self._resources, stack)
        self._checkpointer.keep_base(epoch)
        if self._accelerated:
            return stack.enter_context(closing(accelerate.announce(batches, self, epoch)))
        return batches

    def _use_own_order(self) -> None:
        """Replaces PyTorch's default sampler with an `OrderSampler`."""
        dataset: Any = self.dataset
        if isinstance(dataset, data.IterableDataset):
            return
        assert self._seeds.order is not None
        kind = ShardSampler if self.shard else OrderSampler
        sampler = kind(
            dataset,
            shuffle=self._shuffle,
            seed=self._seeds.order,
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
        if self.shard or self._sampler_given:
            return
        if (world := find_rank(self.rank, self.world_size)[1]) == 1:
            return
        if isinstance(self.dataset, data.IterableDataset) and not isinstance(self.dataset, Stream):
            return  # it may split itself
        if self._resources.notices.is_new("unsplit"):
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
        asked = accelerate.preparation(self)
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
            drawn = self._seeds.order
            if drawn is None:
                drawn = generators.draw_seed(self.generator)
            order = accelerate.broadcast_seed(drawn) if asked.seed is None else asked.seed
            self._seeds = Seeds(order, True, asked.seed is not None, self._seeds.draws)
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
            return accelerate.prepare_for_skipping(
                self, config_of(self), self._checkpointer.counter
            )
        return type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)


_public_options = operator.attrgetter(
    *LoaderConfig._fields[: LoaderConfig._fields.index("shuffle")]
)


def config_of(loader: DataLoader[Any]) -> LoaderConfig:
    """Return the loader's current options, which users and frameworks change between epochs."""
    return LoaderConfig(  # type: ignore[misc]
        *_public_options(loader),
        shuffle=loader._shuffle,
        samplers=_samplers_of(loader),
        seed=loader._seeds.order,
        seed_is_drawn=loader._seeds.is_drawn,
        draw_seed=loader._seeds.of_draws(loader.generator),
        sampler_given=loader._sampler_given,
        reported_length=loader._IterableDataset_len_called,
    )


def _samplers_of(loader: DataLoader[Any]) -> Samplers:
    """Return the samplers as PyTorch reaches them: that of rows only through the batch sampler."""
    outer, batched = loader._index_sampler, loader.batch_sampler is not None
    if loader._dataset_kind == data._DatasetKind.Iterable:
        return Samplers(None, None, batched)
    return Samplers(outer, getattr(outer, "sampler", outer) if batched else outer, batched)
