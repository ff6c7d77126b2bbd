"""The sampler behind `seed`, `shard`, `weights`, `num_batches`, `by_length` and block shuffles."""

import operator
import os
import weakref
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch.distributed
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DistributedSampler, Sampler

from stoker.arrays import Ints
from stoker.batch.keys import key_of
from stoker.order import orders
from stoker.order.by_length import EpochLayout, LengthGrouping
from stoker.order.position import Position
from stoker.order.share import BatchShare, RankShare, Share

_DEFAULT_CHUNK_ROWS = 256  # rows that stand for a chunk, in a dataset that has none


@dataclass
class EpochCounter:
    """The number of the next epoch.

    The loader and its sampler share one, since Lightning sets the epoch on the sampler alone. A
    loader that Lightning has rebuilt shares it too, so both can save the epoch that is `running`.
    """

    epoch: int = 0
    running: "weakref.ref[Any] | None" = None  # weak, since an epoch refers to its sampler
    # Set when another loader is about to finish this epoch by iterating over the sampler. The
    # sampler then moves on to the next epoch, which is otherwise the loader's task.
    advance_on_iter: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochCounter, (self.epoch,)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = operator.index(epoch)
        self.running = None


def find_rank(rank: int | None, world: int | None) -> tuple[int, int]:
    """Returns the rank and the world size.

    One that is None is taken from `torch.distributed`, or else from `RANK` or `WORLD_SIZE`.
    """
    if rank is None or world is None:
        found = _detect_rank()
        rank = found[0] if rank is None else rank
        world = found[1] if world is None else world
    if not 0 <= rank < world:
        raise ValueError(f"rank must be in range(world_size), but it is {rank} of {world}")
    return rank, world


def _detect_rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@dataclass(eq=False, repr=False)
class OrderSampler(Sampler[int]):
    """Yields this rank's rows for the current epoch, in an order computed from the seed.

    As with `DistributedSampler`, iterating does not advance the epoch. The loader does that.
    """

    dataset: Sized
    shuffle: bool | str
    seed: int
    batch_size: int
    drop_last: bool
    shard: str | None = None
    given_rank: tuple[int | None, int | None] = (None, None)
    sums: NDArray[np.float64] | None = None  # the running sum of the weights
    num_batches: int | None = None
    edges: Callable[[], Ints] | None = None  # returns the boundaries of the dataset's chunks
    counter: EpochCounter = field(default_factory=EpochCounter)
    shift: int = 0  # added to `start()` after resuming on another number of ranks
    grouping: LengthGrouping | None = None

    @property
    def ranks(self) -> tuple[int, int]:
        """This process's rank and the world size, or (0, 1) if the rows are not sharded."""
        return find_rank(*self.given_rank) if self.shard else (0, 1)

    @property
    def epoch(self) -> int:
        return self.counter.epoch

    def set_epoch(self, epoch: int) -> None:
        self.counter.set_epoch(epoch)

    def __len__(self) -> int:
        return self.share(Position(self.epoch)).rows

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[int]]:
        share, order = self.share(Position(self.epoch)), self.order(Position(self.epoch))
        if self.counter.advance_on_iter:
            self.counter.advance_on_iter = False
            self.counter.set_epoch(self.epoch + 1)
        # The order is computed for about 4096 rows at a time, to spread the cost of each call.
        count = 4096 // share.size + 1
        for first in range(0, len(share), count):
            rows = order(share.positions(first, count)).tolist()
            yield from (rows[start:stop] for start, stop in pairwise(share.cuts(first, count)))

    def share(self, resume: Position) -> Share:
        """Returns the positions that this rank reads, from `resume` to the end of the epoch."""
        rank, world = self.ranks
        # Under `max_tokens` no batch is shorter than it should be, so none is dropped.
        drops = self.drop_last and not (self.grouping and self.grouping.max_tokens)
        tail: Any = "drop" if drops else self.shard or "exact"
        if self.grouping:
            return BatchShare(self._layout(resume).cuts, resume.position, rank, world, tail)
        stop = len(self.dataset)
        if self.num_batches is not None and stop:
            stop = (
                resume.position + max(self.num_batches - resume.batch, 0) * self.batch_size * world
            )
        return RankShare(resume.position, stop, self.batch_size, rank, world, tail)

    def start(self, epoch: int) -> int:
        """Returns the position in the endless order at which an epoch of `num_batches` starts."""
        return epoch * (self.num_batches or 0) * self.batch_size * self.ranks[1] + self.shift

    def order(self, resume: Position) -> orders.Order:
        """Returns the function that maps the epoch's positions to rows."""
        if self.grouping:
            return self.grouping.order(self._layout(resume))
        length = len(self.dataset)

        def order_of_cycle(cycle: int) -> orders.Order:
            key = key_of("order", self.seed, cycle)
            if self.sums is not None:
                return orders.weighted(key, self.sums)
            if self.shuffle == "block" and length:
                lanes, batch_size = resume.lanes or self.lanes
                return orders.blocked(key, self._chunk_edges(length), lanes, batch_size)
            return orders.shuffled(key, length) if self.shuffle else orders.sequential

        if self.num_batches is None:
            order = order_of_cycle(resume.epoch)
            # With shard="equal", positions past the end wrap round to pad the last batch.
            return lambda positions: order(positions % length)
        endless_order, start = orders.endless(order_of_cycle, length), self.start(resume.epoch)
        return lambda positions: endless_order(positions + start)

    @property
    def lanes(self) -> list[int]:
        """The world size and batch size that block shuffles and groups are laid out for."""
        return [self.ranks[1], self.batch_size]

    def _layout(self, resume: Position) -> EpochLayout:
        assert self.grouping is not None
        key = key_of("order", self.seed, resume.epoch) if self.shuffle else None
        return self.grouping.layout(key, (resume.lanes or self.lanes)[0], self.drop_last)

    def _chunk_edges(self, length: int) -> Ints:
        if self.edges is None:
            return np.append(np.arange(0, length, _DEFAULT_CHUNK_ROWS), length)
        return np.unique(self.edges())


class ShardSampler(OrderSampler, DistributedSampler[int]):  # type: ignore[misc, override]
    """An `OrderSampler` that is a `DistributedSampler` too, so that no framework reshards it."""

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.ranks[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.ranks[1]


class GroupedBatchSampler(BatchSampler):
    """Yields the batches of an `OrderSampler` that groups rows by length."""

    sampler: OrderSampler

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler.batches()

    def __len__(self) -> int:
        return len(self.sampler.share(Position(self.sampler.epoch)))

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
