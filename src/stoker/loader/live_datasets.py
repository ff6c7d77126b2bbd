"""Gives a known dataset's batches as it is when each is due, like PyTorch without workers."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, tee
from typing import Any

from stoker.batch import generators
from stoker.datasets.known import changes
from stoker.datasets.known.tensor_datasets import gather, holds_only_tensors
from stoker.loader.config import LoaderConfig
from stoker.loader.datasets import fetch_batch
from stoker.loader.engine import BatchResult
from stoker.loader.jobs import Failure, Job
from stoker.loader.pinning import Pinner
from stoker.loader.workers import attempt


@dataclass(frozen=True)
class LiveDataset:
    """Tensors are gathered when they are due. Any other dataset is read ahead until it changes."""

    config: LoaderConfig
    pinner: Pinner | None
    is_unchanged: changes.Check | None  # None for tensors

    @classmethod
    def watching(cls, config: LoaderConfig, pinner: Pinner | None) -> "LiveDataset":
        is_gathered = holds_only_tensors(config.dataset)
        return cls(config, pinner, None if is_gathered else changes.watch(config.dataset))

    def results(
        self, jobs: Iterator[Any], read_ahead: Callable[[Iterator[Any]], Iterator[BatchResult]]
    ) -> Iterator[BatchResult]:
        ahead, is_unchanged = None, self.is_unchanged
        if is_unchanged is not None:
            jobs, early = tee(jobs)
            ahead = read_ahead(early)
            del early  # it would keep all jobs that come after a change
        fetch = self._fetch if self.pinner is None else partial(self.pinner.call, self._fetch)
        for job in jobs:
            if not isinstance(job, Job):
                yield BatchResult(None, job) if ahead is None else next(ahead)
                continue
            for start, stop in pairwise(job.cuts):
                rows = job.rows[start:stop]
                if ahead is not None and is_unchanged is not None and is_unchanged(rows):
                    yield next(ahead)
                    continue
                keys = None if job.keys is None else job.keys[start:stop]
                ahead, single = None, Job(rows, [0, stop - start], keys)
                batch = attempt(fetch, single)
                yield BatchResult(single if isinstance(batch, Failure) else None, batch)
                del batch

    def _fetch(self, job: Job) -> Any:
        if self.is_unchanged is None:
            with suppress(Exception):  # the samples give the batch, or PyTorch's own error
                return gather(self.config.dataset, job.rows)
        if self.config.seed is None or job.keys is None:
            return fetch_batch(self.config, job.rows.tolist())
        with generators.preserve_rng_state(int(job.keys[0])):
            return fetch_batch(self.config, job.rows.tolist())
