"""Runs an epoch over an ordinary Dataset, sample by sample, with PyTorch's loader or threads."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise, repeat, takewhile
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from stoker.batch import generators, keys
from stoker.batch.collation import collate, collate_to_send
from stoker.datasets.lifting.fetcher import Fetcher
from stoker.loader import repeats, sending
from stoker.loader.bad_rows import BadRowReplacer
from stoker.loader.config import LoaderConfig
from stoker.loader.fetching import FetchedDataset
from stoker.loader.jobs import Failure
from stoker.loader.workers import IndexFeed, Workers, attempt
from stoker.order.schedules import ComputedSchedule, Schedule, stateful
from stoker.runtime.threads import ThreadPool

_ROWS_AT_ONCE = 4096  # rows whose order is computed at a time


@dataclass(frozen=True)
class DatasetEpoch:
    """Produces one epoch's batches from a map-style or an iterable dataset.

    With a `key`, the global generators are seeded for each batch of a map-style dataset, except on
    worker threads.
    """

    config: LoaderConfig
    workers: Workers
    stack: ExitStack
    generator: torch.Generator | None
    key: np.uint64 | None = None
    fetcher: Fetcher | None = None

    @property
    def _seeds_batches(self) -> bool:
        return self.key is not None and not self.workers.threads  # threads share their generators

    def mapped(self, schedule: Schedule, replacer: BadRowReplacer | None) -> Iterator[Any]:
        """Returns the batches of a map-style dataset."""
        workers, batched = self.workers, self.config.batched
        key = self.key  # persistent workers keep `indices`, which must not keep the loader alive
        seeds_batches = self._seeds_batches
        in_flight: deque[_SeededIndex] = deque()

        def indices() -> Iterator[Any]:
            for index, position in _indices(schedule, batched):
                seed = position if key is None else _seed_at(key, position)
                if replacer:
                    in_flight.append(_SeededIndex(seed, index))
                if workers.processes and not isinstance(schedule, ComputedSchedule):
                    sending.check_index(index)
                yield _SeededIndex(seed, index) if seeds_batches else index

        # A fetcher's batches are so quick that the overhead of PyTorch's iterator would show.
        if workers.processes or not (workers.threads or seeds_batches or self.fetcher):
            in_order = self.config.in_order or replacer is not None  # `in_flight` relies on it
            results = self._fetch_with_torch(schedule, indices, in_order)
        else:
            results = self._fetch_in_process(schedule, indices())
        if replacer is None:
            return results
        return (self._replace_bad_rows(result, in_flight, replacer) for result in results)

    def iterable(self, warned: set[Any]) -> Iterator[Any]:
        """Returns the batches of an `IterableDataset`."""
        config, workers = self.config, self.workers
        inner = self._torch_loader(
            batch_size=config.batch_size, drop_last=config.drop_last, in_order=config.in_order
        )
        # With this, torch warns if the dataset gives more rows than its `__len__` reported.
        vars(inner)["_IterableDataset_len_called"] = config.reported_length
        results = workers.results(inner)
        if workers.processes:
            suspect = "repeats" not in warned and repeats.may_repeat(config)
            return repeats.watched(results, workers.count, warned) if suspect else results
        # A thread that read ahead would take the dataset's state beyond the batches handed out.
        if not workers.count or stateful(config.dataset) is not None:
            return results
        # Threads share one dataset, which cannot tell them apart, so one thread reads it.
        reader = replace(workers, count=1, prefetch=workers.depth, pinner=None)
        return _until_end(reader.map(partial(_next_in, results), repeat(0), self.stack))

    def _fetch_with_torch(
        self, schedule: Schedule, indices: Callable[[], Iterator[Any]], in_order: bool
    ) -> Iterator[Any]:
        """Fetches the batches with a PyTorch loader, whose sampler is fed from the schedule."""

        def restarted() -> Iterator[Any]:
            schedule.restart()
            return indices()

        if not self.config.batched:
            inner = self._torch_loader(sampler=IndexFeed(), batch_size=None, in_order=in_order)
        else:
            inner = self._torch_loader(batch_sampler=IndexFeed(), in_order=in_order)
        feed: Any = inner.batch_sampler or inner.sampler  # a persistent loader keeps its first
        feed.source = restarted
        return self.workers.results(inner)

    def _fetch_in_process(self, schedule: Schedule, indices: Iterator[Any]) -> Iterator[Any]:
        """Fetches the batches in this process: on worker threads, or on this thread.

        It starts the sampler and draws a base seed in the same sequence as PyTorch's loader.
        """
        schedule.restart()
        if self.key is None:
            generators.draw_seed(self.generator)
        if self.workers.threads:
            schedule.restart()
        fetch = partial(_fetch_seeded if self._seeds_batches else fetch_batch, self._with_fetcher())
        return self.workers.map(fetch, indices, self.stack)

    def _torch_loader(self, **options: Any) -> DataLoader[Any]:
        config = self._with_fetcher()
        collate_fn = config.collate_fn
        if collate_fn in (collate, default_collate) and self.config.batched:
            collate_fn = collate_to_send if self.workers.processes else collate
            collate_fn = collate_fn if self.config.optimizes else default_collate
        if self.workers.pinner is not None and not self.workers.processes:
            collate_fn = partial(self.workers.pinner.call, collate_fn)
        options |= {"collate_fn": collate_fn, "generator": self.generator}
        workers = replace(self.workers, init=config.worker_init_fn)
        return workers.loader("dataset", config.dataset, **options)

    def _with_fetcher(self) -> LoaderConfig:
        """Returns the config, with the fetcher in place of the dataset if there is one."""
        config, workers = self.config, self.workers
        if self.fetcher is None or self.fetcher.is_of_no_use:
            return config
        self.fetcher.begin_epoch()
        if workers.count:
            self.fetcher.warm_up()
        pool = None if workers.count else self.stack.enter_context(ThreadPool(config.threads))
        slots = workers.new_slots() if workers.count else None
        fetched = FetchedDataset(
            self.fetcher, config.collate_fn, config.worker_init_fn, pool, slots
        )
        return replace(
            config, dataset=fetched, collate_fn=fetched.collate, worker_init_fn=fetched.start
        )

    def _pin(self, batch: Any) -> Any:
        return batch if self.workers.pinner is None else self.workers.pinner.pin(batch)

    def _replace_bad_rows(
        self, result: Any, in_flight: deque["_SeededIndex"], replacer: BadRowReplacer
    ) -> Any:
        """Returns the result, or if it is a failure, its batch fetched with bad rows replaced."""
        if not in_flight:  # the sampler itself has failed
            return result
        seeded = in_flight.popleft()
        if not isinstance(result, Failure):
            return result
        batched = self.config.batched

        def check(slot: int, row: int) -> Exception | None:
            try:
                self.config.dataset[row]
            except Exception as error:
                return error
            return None

        def refetch(rows: Any) -> Any:
            with generators.preserve_rng_state(seeded.seed):
                replaced = replacer.rows(np.atleast_1d(rows), np.uint64(seeded.seed), check)
                if replaced is None:
                    return result
                return fetch_batch(self.config, replaced.tolist() if batched else int(replaced[0]))

        return self._pin(attempt(refetch, seeded.index))


def fetch_batch(config: LoaderConfig, index: Any) -> Any:
    """Fetches and collates one batch of a map-style dataset, as PyTorch's fetcher does."""
    dataset = config.dataset
    if not config.batched:
        return config.collate_fn(dataset[index])
    getitems = getattr(dataset, "__getitems__", None)
    return config.collate_fn(getitems(index) if getitems else [dataset[row] for row in index])


def _fetch_seeded(config: LoaderConfig, seeded: "_SeededIndex") -> Any:
    with generators.preserve_rng_state(seeded.seed):
        return fetch_batch(config, seeded.index)


def _seed_at(key: np.uint64, position: int) -> int:
    return int(keys.derive(key, np.array([position]))[0])


def _indices(schedule: Schedule, batched: bool) -> Iterator[tuple[Any, int]]:
    """Yields each batch's index as a sampler would give it, and its position in the epoch."""
    count = (
        _ROWS_AT_ONCE // schedule.share.size + 1 if isinstance(schedule, ComputedSchedule) else 1
    )
    while (taken := schedule.take(count)) is not None:
        if taken.cuts is None:
            yield taken.rows[0], int(taken.positions[0])
            continue
        rows, positions = taken.rows.tolist(), taken.positions[taken.cuts[:-1]].tolist()
        for (start, stop), position in zip(pairwise(taken.cuts), positions, strict=True):
            yield rows[start:stop] if batched else rows[start], position


@dataclass(frozen=True)
class _SeededIndex:
    """An index and its seed. Unpickling it seeds a worker, so the dataset needs no wrapper."""

    seed: int
    index: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self.seed, self.index)


def _seed_and_return(seed: int, index: Any) -> Any:
    generators.seed_all(seed)
    return index


def _next_in(results: Iterator[Any], _: int) -> list[Any]:
    """The next result in a list, which is empty at the end."""
    return list(islice(results, 1))


def _until_end(results: Iterator[Any]) -> Iterator[Any]:
    for found in takewhile(bool, results):
        yield found if isinstance(found, Failure) else found[0]
