"""DataLoader: PyTorch's signature, with a few more keywords."""

import operator
import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data

from stoker.batch import generators
from stoker.batch.collation import collate
from stoker.loader import frameworks, routing
from stoker.loader.bookmark import Bookmark
from stoker.loader.passes import Pass
from stoker.loader.stats import Meter, Stats
from stoker.loader.workers import Workers
from stoker.order import orders
from stoker.order.sampler import Clock, OrderSampler, ShardSampler, find_rank
from stoker.table.stream import Stream
from stoker.table.table import Table

Row = TypeVar("Row", covariant=True)


class DataLoader(data.DataLoader[Row]):
    """PyTorch's DataLoader, and a far faster one for tables, streams and well-known datasets.

    Args:
        shuffle: As in PyTorch, or `"block"`: a weaker shuffle that reads each chunk once.
        seed: With an int, order and randomness depend on it, the epoch and the position alone.
        threads: A cap on Stoker's threads.
        worker_method: `"thread"` runs `num_workers` as threads, for code that is thread-safe.
        device: Where batches arrive.
        shard: Split the rows over ranks: `"equal"` for training, `"exact"` for evaluation.
        rank: This process's data-parallel rank; by default that of `torch.distributed`.
        world_size: The number of those ranks.
        weights: One for each row, to draw rows with replacement.
        num_batches: A fixed length for an epoch. The order runs on from one to the next.
        on_error: `"replace"` logs a bad row, and puts another in its place.
    """

    use_stateful_dataloader = True  # has Accelerate save and load the state

    def __init__(
        self,
        dataset: data.Dataset[Row],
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
    ) -> None:
        if isinstance(dataset, Stream) and shuffle:
            raise ValueError(
                "a stream has no index to shuffle. Use stoker.open for a true shuffle, or "
                "stream.shuffle(buffer) for one within a buffer."
            )
        sampler = frameworks.adopt(sampler, batch_sampler, seed)
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),  # type: ignore[arg-type]
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if collate_fn is None and self.batch_sampler is not None:
            self.collate_fn = collate
        # Lightning rebuilds a loader from plain attributes that are named like its parameters.
        self.seed, self.threads, self.worker_method, self.device = (
            seed,
            threads,
            worker_method,
            device,
        )
        self.shard, self.rank, self.world_size = shard, rank, world_size
        self.weights, self.num_batches, self.on_error = weights, num_batches, on_error
        self._shuffle = shuffle if isinstance(shuffle, str) else bool(shuffle)
        self._supplied = sampler is not None or batch_sampler is not None
        self._check()
        self._seed = 0 if seed is None and shard else None if seed is None else operator.index(seed)
        self._accelerated = False
        self._meter, self._told, self._kept = Meter(), set[Any](), dict[Any, Any]()
        if isinstance(self._heart, OrderSampler):
            self._seed = self._heart.seed
        elif self._seed is None and (
            weights is not None or num_batches or self._shuffle == "block"
        ):
            self._seed = generators.draw_seed(generator)
        self._bookmark = Bookmark(
            self._heart.clock if isinstance(self._heart, OrderSampler) else Clock()
        )
        if self._seed is not None and not self._supplied:
            self._use_own_order()

    def __iter__(self) -> Pass:  # type: ignore[override]
        self._warn_if_unsplit()
        earlier = self._kept.pop("pass", lambda: None)()
        if earlier is not None:  # persistent workers serve one iterator, as in PyTorch
            earlier.close()
        iterator = Pass(self)
        if self.persistent_workers:
            self._kept["pass"] = weakref.ref(iterator)
        if earlier is not None:
            earlier.successor = iterator
        return iterator

    def __len__(self) -> int:
        streamed = isinstance(self.dataset, Stream) and self.num_batches is not None
        return self.num_batches or 0 if streamed else super().__len__()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts at the next epoch, with no workers."""
        return vars(self) | {"_kept": {}}

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. Without it, each pass is the next one."""
        self._bookmark.clock.set_epoch(epoch)
        for part in (self.sampler, self.batch_sampler, self._heart, self.dataset):
            if callable(method := getattr(part, "set_epoch", None)):
                method(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the batches handed out so far, as plain JSON values."""
        return self._bookmark.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Have the next pass go on from a saved place."""
        self._bookmark.load(self, state_dict)

    def stats(self) -> Stats:
        """Rows a second so far, and the share of the loop that was spent waiting for data."""
        return self._meter.read()

    def explain(self) -> str:
        """Which path each field takes, and why."""
        return routing.explain(self)

    @property
    def _heart(self) -> Any:
        """The sampler of single rows, also if a batch sampler was given."""
        if self.batch_sampler is None or self.batch_size is not None:
            return self.sampler
        return getattr(self.batch_sampler, "sampler", self.batch_sampler)

    def _workers(self) -> Workers:
        return Workers(
            *(self.num_workers, self.worker_method, self.prefetch_factor or 2),
            *(self.worker_init_fn, self.multiprocessing_context, self.timeout),
            kept=self._kept if self.persistent_workers else None,
        )

    def _use_own_order(self) -> None:
        dataset: Any = self.dataset
        if isinstance(dataset, data.IterableDataset):
            return
        assert self._seed is not None
        sampler = (ShardSampler if self.shard else OrderSampler)(
            *(dataset, self._shuffle, self._seed, self.batch_size or 1, self.drop_last),
            shard=self.shard,
            given_rank=(self.rank, self.world_size),
            sums=None if self.weights is None else orders.cumulative(self.weights, len(dataset)),
            num_batches=self.num_batches,
            edges=partial(dataset._step.edges, "chunks") if isinstance(dataset, Table) else None,
            clock=self._bookmark.clock,
        )
        vars(self)["sampler"] = sampler  # PyTorch forbids assigning it
        if self.batch_sampler is not None:
            # The Hugging Face Trainer sets the epoch of a resumed run on the batch sampler.
            vars(self.batch_sampler).update(sampler=sampler, set_epoch=sampler.set_epoch)

    def _check(self) -> None:
        choices = {"worker_method": ("process", "thread"), "shard": (None, "equal", "exact")}
        choices |= {"on_error": ("raise", "replace"), "_shuffle": (True, False, "block")}  # type: ignore[dict-item]
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"{name.strip('_')} must be one of {allowed}, not {getattr(self, name)!r}"
                )
        for name in ("threads", "num_batches", "world_size"):
            if (value := getattr(self, name)) is not None and operator.index(value) < 1:
                raise ValueError(f"{name} must be positive, not {value}")
        if self.rank is not None and self.world_size is not None:
            find_rank(self.rank, self.world_size)
        stream, iterable = (
            isinstance(self.dataset, Stream),
            isinstance(self.dataset, data.IterableDataset),
        )
        theirs = self._supplied and not isinstance(self._heart, OrderSampler)
        rules = {
            "on_error='replace' would give some rows twice, but shard='exact' promises each once":
                self.on_error == "replace" and self.shard == "exact",
            "weights draw rows at random, so they exclude shuffle='block'":
                self.weights is not None and self._shuffle == "block",
            "weights and on_error='replace' need rows that can be picked: use stoker.open":
                iterable and (self.weights is not None or self.on_error == "replace"),
            "shard and num_batches cannot steer an IterableDataset: use stoker.stream":
                iterable and not stream and (self.shard or self.num_batches),
            "a stream's length is unknown, so shard='equal' needs num_batches":
                stream and self.shard == "equal" and not self.num_batches,
            "weights and num_batches choose the order, so they exclude sampler and batch_sampler":
                theirs and (self.weights is not None or self.num_batches),
            "a given sampler is obeyed and never split again: leave out either it or shard":
                theirs and self.shard and not isinstance(self._heart, data.DistributedSampler),
        }  # fmt: skip
        for message, broken in rules.items():
            if broken:
                raise ValueError(message)

    def _warn_if_unsplit(self) -> None:
        ours = isinstance(self.dataset, Stream) or not isinstance(
            self.dataset, data.IterableDataset
        )
        unsplit = ours and not self.shard and not self._supplied and "unsplit" not in self._told
        if unsplit and (world := find_rank(self.rank, self.world_size)[1]) > 1:
            self._told.add("unsplit")
            warnings.warn(
                f"each of the {world} ranks will get all rows. To split them, pass shard='equal' "
                "for training or shard='exact' for evaluation.",
                stacklevel=3,
            )

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate keeps a loader that says yes. It splits any other in its own way."""
        heart = self._heart
        if isinstance(self.dataset, data.IterableDataset):
            return isinstance(self.dataset, Stream)
        return not self._supplied or isinstance(heart, OrderSampler | data.DistributedSampler)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """`prepare` assigns this, and then the loader must do what Accelerate's own would."""
        rank, world, device = frameworks.accelerate_place()
        self._accelerated = True
        self.device = device if self.device is None and device.type != "cpu" else self.device
        if self.shard is None and not self._supplied:
            endless = isinstance(self.dataset, Stream) and not self.num_batches and world == 1
            self.shard, self._seed = "exact" if endless else "equal", self.seed or 0
            self.rank = rank if self.rank is None else self.rank
            self.world_size = self.world_size or world
            self._check()
            self._use_own_order()
