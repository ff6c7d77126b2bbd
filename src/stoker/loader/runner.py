"""Runs the jobs of any fetcher: reads ahead, finishes on workers, replaces bad rows and pins."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat

from stoker.datasets.fetcher import Failure, Fetcher, Finished, Read, Unfinished, attempt
from stoker.loader.bad_rows import BadRowReplacer
from stoker.loader.pinning import Pinner
from stoker.loader.workers.threads import Threads
from stoker.loader.workers.workers import WorkerOptions, Workers
from stoker.order.jobs import Job
from stoker.runtime.notices import Notices
from stoker.runtime.threads import ThreadPool


@dataclass(slots=True)
class Runner:
    """`stack` holds all that must be stopped when the epoch ends."""

    pool: ThreadPool
    workers: Workers
    stack: ExitStack
    notices: Notices
    replacer: BadRowReplacer | None = None

    @property
    def pinner(self) -> Pinner | None:
        return self.workers.options.pinner

    def for_inner_step(self, stack: ExitStack) -> "Runner":
        """Return a runner for results that the user does not get, with workers of its own."""
        # The notice about repeated decoding recommends a cache, which may be what is being filled.
        return Runner(self.pool, self.workers.with_options(pinner=None), stack, Notices("staging"))

    def run(
        self, fetcher: Fetcher, jobs: Iterator[Job], jobs_ahead: int, *, knows_order: bool = False
    ) -> Iterator[Finished]:
        """Return each batch of the jobs in order, with `jobs_ahead` read on the pool.

        If `jobs` raises, the error follows the batches before it, as a `Failure` without a job.
        """
        errors: list[Finished] = []
        jobs, workers = _until_error(jobs, errors), self.workers
        if knows_order and not workers.options.number and fetcher.traits.read_cost is None:
            jobs = fetcher.preview(jobs, self.pinner.filling if self.pinner else nullcontext)
        items = self._read(fetcher, jobs, jobs_ahead)
        if workers.options.number and not fetcher.traits.runs_users_code:
            workers = Threads(WorkerOptions(pinner=self.pinner))
        results = workers.finish(fetcher, items, self.stack)
        if not workers.options.number:
            # Each `next` runs on this thread, but with the pool at hand for `parallel_map`.
            results = map(self.pool.run, repeat(results.__next__))
        if self.replacer is not None:
            results = map(partial(self._replace_bad_rows, self.replacer, fetcher), results)
        return chain(results, errors)

    def _read(
        self, fetcher: Fetcher, jobs: Iterator[Job], jobs_ahead: int
    ) -> Iterator[Finished | Unfinished]:
        if fetcher.traits.read_cost is None:
            return map(Unfinished, jobs)
        reads = fetcher.reads(jobs, self.pool, self.notices)
        # What goes to the user's code is not the batch, and is not worth pinning.
        if self.pinner is not None and not fetcher.traits.runs_users_code:
            reads = (partial(_read_pinned, self.pinner, read) for read in reads)
        if self.workers.options.number and not fetcher.traits.runs_users_code:
            # The reads begin at `iter()`, as PyTorch's workers would.
            return chain.from_iterable(self.pool.prefetch(reads, jobs_ahead))
        return self._read_when_asked(reads, jobs_ahead)

    def _read_when_asked(
        self, reads: Iterator[Read], jobs_ahead: int
    ) -> Iterator[Finished | Unfinished]:
        # The first job is read by itself. So `next(iter(loader))` pays for no more, and worker
        # processes have been forked before a thread starts.
        for read in islice(reads, 1):
            yield from self.pool.run(read)
        yield from chain.from_iterable(self.pool.prefetch(reads, jobs_ahead))

    def _replace_bad_rows(
        self, replacer: BadRowReplacer, fetcher: Fetcher, result: Finished
    ) -> Finished:
        failure, job = result
        if job is None or not isinstance(failure, Failure):
            return result
        batch = self.pool.run(partial(attempt, replacer.fetch_again, fetcher, job, failure))
        return Finished(batch if self.pinner is None else self.pinner.pin(batch), job)


def _until_error(jobs: Iterator[Job], errors: list[Finished]) -> Iterator[Job]:
    try:
        yield from jobs
    except Exception as error:
        errors.append(Finished(Failure(error, is_batch=False)))


def _read_pinned(pinner: Pinner, read: Read) -> list[Finished | Unfinished]:
    with pinner.filling():
        return [
            Finished(attempt(pinner.pin, item.value), item.job)
            if isinstance(item, Finished)
            else item
            for item in read()
        ]
