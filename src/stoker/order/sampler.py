"""The sampler behind `seed`, `shard`, `weights`, `num_batches` and `shuffle="block"`."""

import operator
import os
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch.distributed
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, Sampler

from stoker.arrays import Ints
from stoker.batch.keys import key_of
from stoker.order import orders
from stoker.order.share import RankShare

_BLOCK = 256  # rows that stand for a chunk, in a dataset that has none


@dataclass
class EpochCounter:
    """The epoch that the next `iter()` begins, and the state of the one under way, if any.

    The loader and its sampler share it, since Lightning sets the epoch on the sampler alone.
    """

    epoch: int = 0
    running: Any = None
    lent: bool = False  # whether another loader is about to finish this epoch over the sampler

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochCounter, (self.epoch,)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = operator.index(epoch)
        self.running = None


@dataclass(frozen=True)
class ResumePoint:
    """Where in an epoch to go on from."""

    batch: int = 0
    position: int = 0
    lanes: list[int] | None = None  # the ranks and batch size that a block shuffle was dealt for


def find_rank(rank: int | None, world: int | None) -> tuple[int, int]:
    """The rank and world size: as given, or else torch.distributed's, or else the launcher's."""
    if rank is None or world is None:
        found = _own_rank()
        rank = found[0] if rank is None else rank
        world = found[1] if world is None else world
    if not 0 <= rank < world:
        raise ValueError(f"rank must be in range(world_size), but it is {rank} of {world}")
    return rank, world


def _own_rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@dataclass(eq=False, repr=False)
class OrderSampler(Sampler[int]):
    """Gives this rank's rows of the counter's epoch. Iterating does not move the counter."""

    dataset: Sized
    shuffle: bool | str
    seed: int
    batch_size: int
    drop_last: bool
    shard: str | None = None
    given_rank: tuple[int | None, int | None] = (None, None)
    sums: NDArray[np.float64] | None = None  # the running sum of the weights
    num_batches: int | None = None
    edges: Callable[[], Ints] | None = None  # of the dataset's chunks
    counter: EpochCounter = field(default_factory=EpochCounter)
    shift: int = 0  # of `start`, after resuming on another number of ranks

    @property
    def ranks(self) -> tuple[int, int]:
        return find_rank(*self.given_rank) if self.shard else (0, 1)

    @property
    def epoch(self) -> int:
        return self.counter.epoch

    def set_epoch(self, epoch: int) -> None:
        self.counter.set_epoch(epoch)

    def __len__(self) -> int:
        return self.share(self.epoch, ResumePoint()).rows

    def __iter__(self) -> Iterator[int]:
        share, order = self.share(self.epoch, ResumePoint()), self.order(self.epoch, ResumePoint())
        if self.counter.lent:
            self.counter.lent = False
            self.counter.set_epoch(self.epoch + 1)
        count = 4096 // self.batch_size + 1
        for first in range(0, len(share), count):
            yield from order(share.positions(first, count)).tolist()

    def share(self, epoch: int, place: ResumePoint) -> RankShare:
        rank, world = self.ranks
        stop = len(self.dataset)
        if self.num_batches is not None and stop:
            stop = place.position + max(self.num_batches - place.batch, 0) * self.batch_size * world
        tail: Any = "drop" if self.drop_last else self.shard or "exact"
        return RankShare(place.position, stop, self.batch_size, rank, world, tail)

    def start(self, epoch: int) -> int:
        """With `num_batches`, how far the order has run on before an epoch."""
        return epoch * (self.num_batches or 0) * self.batch_size * self.ranks[1] + self.shift

    def order(self, epoch: int, place: ResumePoint) -> orders.Order:
        length = len(self.dataset)

        def one_pass(number: int) -> orders.Order:
            key = key_of("order", self.seed, number)
            if self.sums is not None:
                return orders.weighted(key, self.sums)
            if self.shuffle == "block" and length:
                lanes, batch_size = place.lanes or self.lanes
                return orders.blocked(key, self._chunk_edges(length), lanes, batch_size)
            return orders.shuffled(key, length) if self.shuffle else orders.sequential

        if self.num_batches is None:
            order = one_pass(epoch)
            return lambda positions: order(positions % length)
        passes, start = orders.endless(one_pass, length), self.start(epoch)
        return lambda positions: passes(positions + start)

    @property
    def lanes(self) -> list[int]:
        return [self.ranks[1], self.batch_size]

    def _chunk_edges(self, length: int) -> Ints:
        if self.edges is None:
            return np.append(np.arange(0, length, _BLOCK), length)
        return np.unique(self.edges())


class ShardSampler(OrderSampler, DistributedSampler[int]):  # type: ignore[misc, override]
    """By its type, it tells frameworks that the rows are split already."""

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.ranks[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self.ranks[1]
