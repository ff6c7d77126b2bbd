"""Decides how many batches a job has, and how many jobs are read ahead, within the budget."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

from stoker.batch import buffers
from stoker.datasets.fetcher import ReadCost
from stoker.loader.pinning import rounded
from stoker.runtime import budget

_JOB_BYTES = 32 << 20  # enough to outweigh a thread switch and the planning of a read
_MOST_BATCHES = 256
_MOST_PINNED_BYTES = 1 << 30  # in flight. torch caches pinned blocks, which cannot be paged out.


@dataclass(frozen=True)
class ReadAhead:
    batches_per_job: int
    job_bytes: int
    depth: int  # jobs
    threads: int

    @classmethod
    def fitting(cls, cost: ReadCost, batch_size: int, threads: int, pins: bool) -> "ReadAhead":
        free, batches = budget.free(), 1
        if cost.joins_batches:
            # Each thread has a few jobs under way, and together they take a part of the budget.
            room = min(_JOB_BYTES, free // (16 * threads))
            batches = room // (batch_size * (cost.row_bytes + cost.row_effort))
            batches = max(min(batches, _MOST_BATCHES), 1)
        size = batches * batch_size * cost.row_bytes
        depth = min(threads + 1, free // (4 * (rounded(size) if pins else size)))
        if pins:
            depth = min(depth, max(_MOST_PINNED_BYTES // rounded(size), 1))
        return cls(1 if cost.reads_jobs_together else batches, size, depth, threads)

    def job_lengths(self) -> Iterator[int]:
        """Yield the number of batches for each job, from 1 up, so that the first batch comes soon.

        The batches of a job share a buffer, which one kept batch keeps alive. If buffers pile up,
        the user is keeping batches, and from then on each job is one batch.
        """
        length, limit = 1, buffers.in_use() + (self.threads + 5) * self.job_bytes
        while self.batches_per_job > 1 and buffers.in_use() <= limit:
            yield length
            length = min(2 * length, self.batches_per_job)
        yield from repeat(1)
