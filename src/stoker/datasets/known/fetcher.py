"""Fetches the batches of a known dataset from its table, as long as that gives the same samples."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from stoker.datasets.fetcher import (
    Failure,
    Fetcher,
    FetchOptions,
    Finished,
    Read,
    Traits,
    Unfinished,
)
from stoker.datasets.known import changes
from stoker.datasets.known.known_datasets import as_table, skips_bad_rows
from stoker.datasets.known.tensor_datasets import gather, holds_only_tensors, snapshot
from stoker.datasets.plain import PlainFetcher
from stoker.datasets.tables import TableFetcher
from stoker.errors import DataError, NoFastPath
from stoker.order.jobs import IndexJob, Job
from stoker.runtime.notices import Notices
from stoker.runtime.threads import ThreadPool


def fetcher_for(dataset: Any, options: FetchOptions) -> "KnownFetcher":
    """Raises `NoFastPath` unless the dataset is a known one."""
    has_workers = options.processes or options.threads
    # What is read ahead comes from the dataset as it is at `iter()`, as for PyTorch's workers.
    is_gathered = not has_workers and holds_only_tensors(dataset)
    return KnownFetcher(dataset if is_gathered else snapshot(dataset), dataset, options)


class KnownFetcher(Fetcher):
    def __init__(self, at_start: Any, live: Any, options: FetchOptions) -> None:
        has_workers = options.processes or options.threads
        self.dataset, self._options = at_start if has_workers else live, options
        self._plain = PlainFetcher(self.dataset, options)
        self.table: TableFetcher | None = _table_fetcher(at_start, options)
        traits = self.table.traits
        needs_workers = traits.needs_workers or options.has_worker_init
        self._is_gathered = not has_workers and holds_only_tensors(live)
        self._is_watched = not has_workers and not self._is_gathered
        # Worker processes decode too, so that no pixels travel to them.
        reads_ahead = not self._is_gathered and not (options.processes and needs_workers)
        self._is_unchanged = changes.watch(live) if self._is_watched else None
        self._has_changed = False
        self.traits: Traits = traits._replace(
            read_cost=traits.read_cost if reads_ahead else None,
            needs_workers=needs_workers,
            bad_row=Exception,
        )

    def reads(self, jobs: Iterator[Job], pool: ThreadPool, notices: Notices) -> Iterator[Read]:
        return (partial(self._read, job, pool, notices) for job in jobs)

    def _read(self, job: Job, pool: ThreadPool, notices: Notices) -> list[Finished | Unfinished]:
        if isinstance(job, IndexJob):
            return [Unfinished(job)]
        assert self.table is not None
        if self._has_changed:
            return list(map(Unfinished, job.split()))
        [read] = self.table.reads(iter([job]), pool, notices)
        return [Unfinished(*pair) for pair in zip(job.split(), read(), strict=True)]

    def finish(self, job: Job, progress: Any) -> Any:
        if isinstance(job, IndexJob):
            return self._plain.finish(job, None)
        if self._is_gathered:
            with suppress(Exception):  # the samples give the batch, or PyTorch's own error
                return gather(self.dataset, job.rows)
            return self._plain.finish(job, None)
        if self._is_unchanged is not None and not self._has_changed:
            self._has_changed = not self._is_unchanged(job.rows)
        table = self.table or self._in_worker
        if self._has_changed or table is None or job.rows.max() >= table.step.schema.length:
            return self._plain.finish(job, None)
        try:
            if not isinstance(progress, Finished):
                return table.finish(job, progress and progress.progress)
            if isinstance(progress.value, Failure):
                raise progress.value.error
            return progress.value
        except DataError:
            if not skips_bad_rows(self.dataset):
                raise
        return self._plain.finish(job, None)

    def check_row(self, job: Job, slot: int, row: int) -> None:
        self._plain.check_row(job, slot, row)

    def for_processes(self) -> "KnownFetcher":
        clone = object.__new__(KnownFetcher)
        vars(clone).update(self.__getstate__() if self._options.has_worker_init else vars(self))
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the table, which would be a second copy of the data."""
        return vars(self) | {"table": None}

    @cached_property
    def _in_worker(self) -> TableFetcher | None:
        with suppress(NoFastPath):
            return _table_fetcher(self.dataset, self._options)
        return None


def _table_fetcher(dataset: Any, options: FetchOptions) -> TableFetcher:
    table = as_table(dataset, one_by_one=options.users_collate is not None)
    return TableFetcher.of(table, options._replace(seeds_own_generators=False, knows_order=False))
