"""Runs the user's code in this process: on worker threads, or on the training loop's own."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, repeat, takewhile
from typing import Any, TypeVar

from stoker.datasets.fetcher import Failure, Fetcher, Finished, Unfinished, attempt
from stoker.loader.pinning import Pinner
from stoker.loader.workers.workers import WorkerOptions, torch_loader
from stoker.runtime.threads import look_ahead

Item = TypeVar("Item")
_END = object()


@dataclass(slots=True)
class Threads:
    """With no workers, each batch is made by the thread that asks for it, when it asks."""

    options: WorkerOptions

    def with_options(self, **changes: Any) -> "Threads":
        return Threads(self.options._replace(**changes))

    def finish(
        self, fetcher: Fetcher, items: Iterator[Finished | Unfinished], stack: ExitStack
    ) -> Iterator[Finished]:
        return self._map(partial(_finish, fetcher, self.options.pinner), items, stack)

    def iterate(self, dataset: Any, stack: ExitStack, **batching: Any) -> Iterator[Any]:
        options = self.options
        if options.pinner is not None:
            batching["collate_fn"] = partial(options.pinner.call, batching["collate_fn"])
        batches = iter(torch_loader(dataset, generator=options.generator, **batching))
        # Threads share one dataset, which cannot tell them apart, so one thread reads it.
        reader = self.with_options(
            number=min(options.number, 1), prefetch=options.batches_in_flight
        )
        results = reader._map(_next_batch, repeat(batches), stack)
        return takewhile(lambda batch: batch is not _END, (result.value for result in results))

    def _map(
        self, function: Callable[[Item], Finished], items: Iterator[Item], stack: ExitStack
    ) -> Iterator[Finished]:
        if not self.options.number:
            return map(function, items)
        pool = ThreadPoolExecutor(self.options.number, "stoker-worker", self._init, (count(),))
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        futures = (pool.submit(function, item) for item in items)
        return chain.from_iterable(
            map(self._wait_for, look_ahead(futures, self.options.batches_in_flight))
        )

    def _init(self, numbers: Iterator[int]) -> None:
        if self.options.init is not None:
            self.options.init(next(numbers))

    def _wait_for(self, future: Future[Finished]) -> Iterator[Finished]:
        """Yield a failure for each timeout that passes, and then the result."""
        timeout = self.options.timeout
        while timeout and not wait([future], timeout).done:
            message = f"DataLoader timed out after {timeout} seconds"
            yield Finished(Failure(RuntimeError(message), is_batch=False))
        yield future.result()


def _next_batch(batches: Iterator[Any]) -> Finished:
    return Finished(attempt(next, batches, _END))


def _finish(fetcher: Fetcher, pinner: Pinner | None, item: Finished | Unfinished) -> Finished:
    if isinstance(item, Finished):
        return item
    if pinner is None:
        return Finished(attempt(fetcher.finish, *item), item.job)
    return Finished(attempt(pinner.call, fetcher.finish, *item), item.job)
