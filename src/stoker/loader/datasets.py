"""One epoch over a dataset that Stoker does not know, on PyTorch's own machinery or on threads."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat, takewhile
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from stoker.batch import generators, keys
from stoker.batch.collation import collate, collate_to_send
from stoker.loader import repeats, sending
from stoker.loader.bad_rows import BadRowReplacer
from stoker.loader.config import LoaderConfig
from stoker.loader.jobs import Failure
from stoker.loader.workers import IndexFeed, Workers, attempt
from stoker.order.schedules import ComputedSchedule, Schedule, stateful

_AHEAD = 4096  # rows whose order is computed at a time


@dataclass(frozen=True)
class DatasetEpoch:
    """Starts the batches. With a `key`, the global generators are seeded anew for each batch."""

    config: LoaderConfig
    workers: Workers
    stack: ExitStack
    generator: torch.Generator | None
    key: np.uint64 | None = None

    def mapped(self, schedule: Schedule, replacer: BadRowReplacer | None) -> Iterator[Any]:
        """The batches of a dataset that takes indices."""
        workers, batched = self.workers, self.config.batched
        key = self.key  # persistent workers keep `indices`, which must not keep the loader alive
        seeds = key is not None and not workers.threads  # threads share their generators
        in_flight: deque[_Seeded] = deque()

        def indices() -> Iterator[Any]:
            for index, position in _indices(schedule, batched):
                seed = position if key is None else _seed_at(key, position)
                if replacer:
                    in_flight.append(_Seeded(seed, index))
                if workers.processes and not isinstance(schedule, ComputedSchedule):
                    sending.check_index(index)
                yield _Seeded(seed, index) if seeds else index

        if workers.processes or not (workers.threads or seeds):
            in_order = self.config.in_order or replacer is not None  # `in_flight` relies on it
            results = self._fetched_by_torch(schedule, indices, in_order)
        else:
            results = self._fetched_here(schedule, indices())
        if replacer is None:
            return results
        return (self._replaced(result, in_flight, replacer) for result in results)

    def iterable(self, warned: set[Any]) -> Iterator[Any]:
        """The batches of an `IterableDataset`."""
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

    def _fetched_by_torch(
        self, schedule: Schedule, indices: Callable[[], Iterator[Any]], in_order: bool
    ) -> Iterator[Any]:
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

    def _fetched_here(self, schedule: Schedule, indices: Iterator[Any]) -> Iterator[Any]:
        """On worker threads, or seeded on this one. It starts the sampler as PyTorch would."""
        schedule.restart()
        if self.key is None:
            generators.draw_seed(self.generator)
        if self.workers.threads:
            schedule.restart()
        fetch = partial(fetch_batch if self.workers.threads else _fetch_seeded, self.config)
        return self.workers.map(fetch, indices, self.stack)

    def _torch_loader(self, **options: Any) -> DataLoader[Any]:
        how = self.config.collate_fn
        if how in (collate, default_collate) and self.config.batched:
            how = collate_to_send if self.workers.processes else collate
        if self.workers.pinner is not None and not self.workers.processes:
            how = partial(self.workers.pinner.call, how)
        options |= {"collate_fn": how, "generator": self.generator}
        return self.workers.loader("dataset", self.config.dataset, **options)

    def _pinned(self, batch: Any) -> Any:
        return batch if self.workers.pinner is None else self.workers.pinner.pin(batch)

    def _replaced(self, result: Any, in_flight: deque["_Seeded"], replacer: BadRowReplacer) -> Any:
        if not in_flight:  # the sampler itself has failed
            return result
        seeded = in_flight.popleft()
        if not isinstance(result, Failure):
            return result
        batched = self.config.batched

        def check(place: int, row: int) -> Exception | None:
            try:
                self.config.dataset[row]
            except Exception as error:
                return error
            return None

        def mend(rows: Any) -> Any:
            with generators.untouched(seeded.seed):
                replaced = replacer.rows(np.atleast_1d(rows), np.uint64(seeded.seed), check)
                if replaced is None:
                    return result
                return fetch_batch(self.config, replaced.tolist() if batched else int(replaced[0]))

        return self._pinned(attempt(mend, seeded.index))


def fetch_batch(config: LoaderConfig, index: Any) -> Any:
    dataset = config.dataset
    if not config.batched:
        return config.collate_fn(dataset[index])
    many = getattr(dataset, "__getitems__", None)
    return config.collate_fn(many(index) if many else [dataset[row] for row in index])


def _fetch_seeded(config: LoaderConfig, seeded: "_Seeded") -> Any:
    with generators.untouched(seeded.seed):
        return fetch_batch(config, seeded.index)


def _seed_at(key: np.uint64, position: int) -> int:
    return int(keys.derive(key, np.array([position]))[0])


def _indices(schedule: Schedule, batched: bool) -> Iterator[tuple[Any, int]]:
    """Each batch's index as a sampler would give it, and its position."""
    count = _AHEAD // schedule.share.size + 1 if isinstance(schedule, ComputedSchedule) else 1
    while (draw := schedule.take(count)) is not None:
        if draw.size is None:
            yield draw.rows[0], int(draw.positions[0])
            continue
        rows, starts = draw.rows.tolist(), range(0, len(draw.rows), draw.size)
        for start, position in zip(starts, draw.positions[:: draw.size].tolist(), strict=True):
            yield rows[start : start + draw.size] if batched else rows[start], position


@dataclass(frozen=True)
class _Seeded:
    """An index and its seed. Unpickling it seeds a worker, so the dataset needs no wrapper."""

    seed: int
    index: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_give, (self.seed, self.index)


def _seed_and_give(seed: int, index: Any) -> Any:
    generators.seed_all(seed)
    return index


def _next_in(results: Iterator[Any], _: int) -> list[Any]:
    """The next result in a list, which is empty at the end."""
    return list(islice(results, 1))


def _until_end(results: Iterator[Any]) -> Iterator[Any]:
    for found in takewhile(bool, results):
        yield found if isinstance(found, Failure) else found[0]
