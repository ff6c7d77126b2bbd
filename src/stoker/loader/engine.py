"""Runs jobs: reads on the thread pool, runs the user's code on workers, and keeps the order."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from stoker.batch import buffers
from stoker.batch.values import Batch
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.loader.pinning import Pinner, rounded
from stoker.loader.read_ahead import StagedJob, Staging, stage
from stoker.loader.workers import Workers, attempt
from stoker.query.plan import Plan, Route
from stoker.query.step import Request, Step, bytes_per_row, can_read_batches_together
from stoker.runtime import budget
from stoker.runtime.threads import Task, ThreadPool
from stoker.sources.segments import HIDDEN
from stoker.steps.cache.step import Cache
from stoker.steps.stored import without_data

_JOB_BYTES = 32 << 20  # bytes: enough to outweigh a thread switch and the planning of a read
_MOST_BATCHES = 256
_MAX_PINNED_BYTES = (
    1 << 30
)  # bytes in flight. torch caches pinned blocks, which cannot be paged out.
_ROW_OVERHEAD = 32  # bytes, for a row's number, key and offsets


class BatchResult(NamedTuple):
    """A batch or a `Failure`, with the job that made it if that job may be retried."""

    job: Job | None
    value: Any


@dataclass(frozen=True)
class _Handover:
    """A job on its way to a worker.

    A thread gets the paused plan. A process gets only the batches that the plan has read so far.
    """

    job: Job
    progress: Plan | dict[Route, Batch]


@dataclass
class Engine:
    """Runs the jobs of one epoch. `stack` holds all that must be stopped when the epoch ends."""

    pool: ThreadPool
    workers: Workers
    stack: ExitStack
    pinner: Pinner | None = None
    warned: set[Any] = field(default_factory=set)
    whole_jobs: Callable[[Job | None], Any] | None = None  # for workers that do their own reading

    def batches_per_job(self, recipe: Recipe, batch_size: int) -> int:
        """Returns the most batches that one job may have."""
        schema = recipe.step.schema
        # Images that must have one size within a batch may have another in the next.
        sizes_vary = any(
            schema.fields[n].stacked and schema.fields[n].ragged for n in recipe.wanted
        )
        if recipe.needs_single_batches:
            joins = self.whole_jobs is None and can_read_batches_together(recipe.step)
        else:
            joins = not sizes_vary and not (recipe.output and recipe.output.axes)
        if not joins:
            return 1
        # Each thread has a few jobs under way, and together they must take a part of the budget.
        size = min(_JOB_BYTES, budget.free() // (16 * self.pool.size))
        batch_cost = batch_size * (_row_size(recipe) + recipe.step.schema.effort)
        return max(min(size // batch_cost, _MOST_BATCHES), 1)

    def depth(self, recipe: Recipe, batch_size: int) -> int:
        """Returns how many jobs to prefetch, as the threads and the memory budget allow."""
        size = self.batches_per_job(recipe, batch_size) * batch_size * _row_size(recipe)
        if self.pinner is None:
            return min(self.pool.size + 1, budget.free() // (4 * size))
        most = max(_MAX_PINNED_BYTES // rounded(size), 1)
        return min(self.pool.size + 1, budget.free() // (4 * rounded(size)), most)

    def job_lengths(self, recipe: Recipe, batch_size: int) -> Iterator[int]:
        """Yields the number of batches for each job, from 1 up, so the first batch comes soon.

        The batches of a job share a buffer, which one kept batch keeps alive. If buffers pile up,
        the user is keeping batches, and from then on each job is one batch.
        """
        longest, length = self.batches_per_job(recipe, batch_size), 1
        size = longest * batch_size * _row_size(recipe)
        limit = buffers.in_use() + (self.pool.size + 5) * size
        while longest > 1 and buffers.in_use() <= limit:
            yield length
            length = min(2 * length, longest)
        yield from repeat(1)

    def run(
        self,
        recipe: Recipe,
        jobs: Iterator[Any],
        depth: int,
        staging: Staging | None = None,
        purpose: Any = None,
    ) -> Iterator[BatchResult]:
        """Runs the jobs, and returns the result of each batch in order.

        An item of `jobs` that is not a `Job` is passed on as a result. `depth` jobs are prefetched
        on the thread pool. Persistent workers are cached under the key `purpose`.
        """
        if self.whole_jobs is not None:
            pairs = (
                (BatchResult(j, None), j) if isinstance(j, Job) else (BatchResult(None, j), None)
                for j in jobs
            )
            return self._on_workers(self.whole_jobs, pairs, "dataset jobs")
        if not recipe.python:
            return self._read(recipe, jobs, depth, staging)

        def handovers() -> Iterator[tuple[BatchResult, _Handover | None]]:
            # A generator, so that worker processes fork before the pool's threads start.
            for result in self._read(recipe, jobs, depth, staging):
                yield self._hand_over(result)

        finish = partial(_finish, self._recipe_for_workers(recipe))
        if self.pinner is not None and not self.workers.count and depth:
            return self._pin_in_background(self.pinner, finish, handovers())
        return self._on_workers(finish, handovers(), purpose)

    def _on_workers(
        self, finish: Callable[[Any], Any], items: Iterator[tuple[BatchResult, Any]], purpose: Any
    ) -> Iterator[BatchResult]:
        done = replace(self.workers, pinner=self.pinner).complete(
            finish, items, self.stack, purpose
        )
        return (_combine_result(waiting, value) for waiting, value in done)

    def _read(
        self, recipe: Recipe, jobs: Iterator[Any], depth: int, staging: Staging | None
    ) -> Iterator[BatchResult]:
        if staging:
            jobs = stage(jobs, recipe, self.pool, staging, self.warned)
        work = (partial(self._prepare, recipe, item) for item in jobs)
        return chain.from_iterable(self.pool.prefetch(work, depth))

    def _hand_over(self, result: BatchResult) -> tuple[BatchResult, _Handover | None]:
        """Splits a result into what waits here and what goes to a worker, which may be None."""
        job, plan = result
        if job is None or not isinstance(plan, Plan):
            return result, None
        if not self.workers.processes:
            return BatchResult(job, None), _Handover(job, plan)
        # Of a stream's block, a process needs only what locates a row for an error message.
        locations = job.given and {name: job.given[name] for name in job.given.keys() & HIDDEN}
        return BatchResult(job, None), _Handover(replace(job, given=locations), plan.known())

    def _recipe_for_workers(self, recipe: Recipe) -> Recipe:
        if self.workers.processes:  # all reading is done here, and a spawned worker gets a copy
            return replace(recipe, step=without_data(recipe.step))
        # Threads share the global generators, so those cannot be seeded for each batch.
        return replace(recipe, reseed=False) if self.workers.threads else recipe

    def _pin_in_background(
        self,
        pinner: Pinner,
        finish: Callable[[Any], Any],
        handovers: Iterator[tuple[BatchResult, _Handover | None]],
    ) -> Iterator[BatchResult]:
        """Runs the user's code on this thread, and copies what it makes on another.

        Each copy is over before that code runs again, since it may fill one buffer every time.
        """
        copying: Task[BatchResult] | None = None
        for waiting, handover in handovers:
            before = [] if copying is None else [copying.result()]
            with pinner.filling():
                result = _combine_result(waiting, attempt(finish, handover))
            copying = self.pool.submit(partial(_pin, pinner, result))
            yield from before
        if copying is not None:
            yield copying.result()

    def fill_caches(self, step: Step) -> None:
        """Fills the caches under `step` through this engine, so that filling uses the workers."""
        if isinstance(step, Cache):
            step.fill(self._read_for_cache)
            return
        for inner in step.inputs:
            self.fill_caches(inner)

    def _read_for_cache(
        self, step: Step, requests: Iterator[Request]
    ) -> Iterator[Batch | BaseException]:
        """Yields the batch or the error for each request of a cache that is being filled."""
        self.fill_caches(step)
        if (first := next(requests, None)) is None:
            return
        jobs = (Job(request.rows, [0, len(request.rows)]) for request in chain([first], requests))
        with ExitStack() as stack:
            # The warning about repeated decoding recommends a cache, so it is silenced here.
            engine = replace(self, stack=stack, pinner=None, warned={"staging"})
            for _, result in engine.run(Recipe(step, first.wanted), jobs, self.pool.size, "runs"):
                yield result.error if isinstance(result, Failure) else result

    def _prepare(self, recipe: Recipe, item: Any) -> list[BatchResult]:
        """Runs a job up to the user's code. If there is such code, the result is a `Plan`."""
        item = StagedJob(item) if isinstance(item, Job) else item
        if not isinstance(item, StagedJob):
            return [BatchResult(None, item)]
        job = item.job
        try:
            plan = item.plan or recipe.plan(job)
            # What goes to the user's code is not the batch, and is not worth pinning.
            pinner = None if recipe.python else self.pinner
            with nullcontext() if pinner is None else pinner.filling():
                while item.fills:
                    leaf, fill = item.fills.pop()
                    leaf.batch = fill()
                pieces = recipe.split(job, plan)
                if recipe.python:
                    for _, paused in pieces:
                        paused.advance(python=False, bulky=not self.workers.processes)
                    return [BatchResult(*piece) for piece in pieces]
                results = [r for part, own in pieces for r in recipe.results(part, own.finish())]
            return [
                BatchResult(None, result) for result in (pinner.pin(results) if pinner else results)
            ]
        except Exception as error:
            if len(job.cuts) == 2:
                return [BatchResult(job, Failure(error))]
        # One bad row must not cost the other batches of its job.
        return [result for single in job.batches() for result in self._prepare(recipe, single)]


def _pin(pinner: Pinner, result: BatchResult) -> BatchResult:
    return BatchResult(result.job, attempt(pinner.pin, result.value))


def _combine_result(waiting: BatchResult, from_worker: Any) -> BatchResult:
    return BatchResult(waiting.job, from_worker) if waiting.value is None else waiting


def _finish(recipe: Recipe, handover: _Handover | None) -> Any:
    """Runs the rest of a plan, with the user's code. A worker process first rebuilds the plan."""
    if handover is None:
        return None
    job, progress = handover.job, handover.progress
    plan = (
        progress if isinstance(progress, Plan) else Plan(recipe.step, recipe.request(job), progress)
    )
    return recipe.finish(job, plan)


def _row_size(recipe: Recipe) -> int:
    return bytes_per_row(recipe.step, recipe.wanted) + _ROW_OVERHEAD
