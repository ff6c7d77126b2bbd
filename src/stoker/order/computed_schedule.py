"""The schedule of an order that is known in advance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from stoker.arrays import Ints
from stoker.batch import keys
from stoker.order import orders
from stoker.order.jobs import Job, RowJob
from stoker.order.position import Position
from stoker.order.share import BatchShare, ResizedShare, Share

_ROWS_AT_ONCE = 4096  # whose order is computed in one call, to spread its cost


@dataclass(eq=False)
class ComputedSchedule:
    """Computes batches from a known order, without iterating over a sampler.

    The order is made when the first batch is taken, which is when a sampler would shuffle.
    """

    share: Share
    make_order: Callable[[], orders.Order]
    start: Position
    batched: bool
    batch_sampler: Any = None  # PyTorch's, whose `batch_size` the training loop may change
    # A `RandomSampler`'s generator. It shuffles once more on running out, for an empty remainder.
    final_generator: torch.Generator | None = None
    outdated_from: int | None = None  # the first batch that was taken with a size that has changed
    _taken: int = 0
    _requested: int = 0

    is_known_ahead = True  # whether it may be read further ahead than PyTorch would

    @cached_property
    def order(self) -> orders.Order:
        return self.make_order()

    @property
    def length(self) -> int | None:
        return self.share.steps

    @property
    def batch_size(self) -> int:
        return self.share.size

    def restart(self) -> None:
        """Forget the batches that were taken with the wrong size."""
        if self.outdated_from is not None:
            self._taken, self.outdated_from = self.outdated_from, None

    def advance_sampler(self, count: int) -> None:
        """Do what the samplers would, now that they have been asked for `count` batches in all."""
        sampler = self.batch_sampler
        if sampler is not None and sampler.batch_size != self.share.size:
            # `BatchSampler` reads its size for each batch, but with `drop_last` only once.
            if self._requested < len(self.share) and not (sampler.drop_last and self._requested):
                self.share = ResizedShare(self.share, self._requested, sampler.batch_size)
                if self._taken > self._requested and self.outdated_from is None:
                    self.outdated_from = self._requested
        self._requested = count
        if self.final_generator is not None and count > self.share.full_batches:
            _ = self.order  # the real shuffle comes first
            self.shuffle_once_more(self.final_generator)
            self.final_generator = None

    def shuffle_once_more(self, generator: torch.Generator) -> None:
        torch.randperm(self.share.stop, generator=generator)

    def single_jobs(self, key: np.uint64 | None) -> Iterator[Job]:
        """Yield a job for each batch."""
        count = 1
        while (joined := self._job(count, key)) is not None:
            share = self.share
            for job in joined.split():
                self._taken += 1
                yield job
                if self.share is not share:
                    break
            count = min(2 * count, _ROWS_AT_ONCE // share.size + 1)

    def joined_jobs(self, counts: Iterator[int], key: np.uint64 | None) -> Iterator[Job]:
        """Yield jobs of as many batches as `counts` say."""
        while (job := self._job(next(counts), key)) is not None:
            self._taken += job.batch_count
            yield job

    def ends_after(self, delivered: int) -> bool:
        return delivered == self.length

    def progress(self, delivered: int) -> dict[str, Any]:
        """Return the fields of the `Position` that change from batch to batch."""
        return {"batch": self.start.batch + delivered, "position": self.share.after(delivered)}

    def rows(self, delivered: int) -> int:
        """Return the number of rows in the first `delivered` batches."""
        return self.share.rows_in(delivered)

    def pick_replacements(self, draws: Any) -> Ints | None:
        """Return a row of this epoch for each number in [0, 1), to stand in for a bad row."""
        if isinstance(self.share, BatchShare):  # a row of another batch may be too long
            return None
        return self.order((draws * self.share.stop).astype(np.int64))

    def _job(self, count: int, key: np.uint64 | None) -> RowJob | None:
        order = self.order  # even an empty epoch shuffles
        if not len(positions := self.share.positions(self._taken, count)):
            return None
        row_keys = None if key is None else keys.derive(key, positions)
        cuts = self.share.cuts(self._taken, count)
        return RowJob(order(positions), cuts, row_keys, single=not self.batched)
