"""Jobs go to Stoker's threads, the user's code to its workers, and results come in order."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

from stoker.batch import buffers
from stoker.batch.values import Batch
from stoker.columns.segments import HIDDEN
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.loader.pinning import Pinner, rounded
from stoker.loader.staging import Staged, stage
from stoker.loader.workers import Workers, attempt
from stoker.steps.cache import Cache
from stoker.steps.plan import Plan
from stoker.steps.step import Request, Step
from stoker.steps.stored import without_data
from stoker.storage import budget
from stoker.storage.crew import Crew, Task

_RUN = 32 << 20  # bytes: enough to hide a hand-over, and the Python that plans a read
_MOST_BATCHES = 64
_MOST_PINNED = 1 << 30  # bytes under way. torch keeps pinned blocks, and they cannot be paged out.
_ROW_OVERHEAD = 32  # bytes


@dataclass
class Engine:
    """Runs the jobs of one pass. `stack` holds all that must be stopped when the pass ends."""

    crew: Crew
    workers: Workers
    stack: ExitStack
    pinner: Pinner | None = None
    told: set[Any] = field(default_factory=set)

    def run_length(self, recipe: Recipe, batch_size: int) -> int:
        """How many batches make a job."""
        if recipe.step.schema.per_batch or recipe.python or (recipe.output and recipe.output.axes):
            return 1
        size = min(_RUN, budget.free() // (16 * self.crew.size))
        batch_cost = batch_size * (_row_size(recipe) + recipe.step.schema.effort)
        return max(min(size // batch_cost, _MOST_BATCHES), 1)

    def depth(self, recipe: Recipe, batch_size: int) -> int:
        """How many jobs are under way, beyond the one that is awaited."""
        size = self.run_length(recipe, batch_size) * batch_size * _row_size(recipe)
        if self.pinner is None:
            return min(self.crew.size + 1, budget.free() // (4 * size))
        most = max(_MOST_PINNED // rounded(size), 1)
        return min(self.crew.size + 1, budget.free() // (4 * rounded(size)), most)

    def lengths(self, recipe: Recipe, batch_size: int) -> Iterator[int]:
        """The batches in each job. Jobs start short, so that the first batch comes soon.

        The batches of a job share a buffer. If buffers pile up, the user is keeping some batches,
        and from then on each has its own.
        """
        longest, length = self.run_length(recipe, batch_size), 1
        size = longest * batch_size * _row_size(recipe)
        limit = buffers.in_use() + (self.crew.size + 5) * size
        while longest > 1 and buffers.in_use() <= limit:
            yield length
            length = min(2 * length, longest)
        yield from repeat(1)

    def run(
        self,
        recipe: Recipe,
        jobs: Iterator[Any],
        depth: int,
        staging: str | None = None,
        purpose: Any = None,
    ) -> Iterator[tuple[Job | None, Any]]:
        """Each batch's job, and its result or `Failure`. Among `jobs`, anything else is a result.

        `staging` is "runs" or "blocks" if the jobs may be read far ahead.
        """

        def prepared() -> Iterator[tuple[Job | None, Any]]:
            items = jobs
            if staging:
                items = stage(jobs, recipe, self.crew, staging == "blocks", self.told)
            work = (partial(self._prepare, recipe, item) for item in items)
            return chain.from_iterable(self.crew.ahead(work, depth))

        if not recipe.python:
            return prepared()

        def parcels() -> Iterator[tuple[Any, Any]]:
            """What stays here, and what goes to a worker.

            It is lazy, so that workers fork before threads start.
            """
            for job, outcome in prepared():
                if job is None or not isinstance(outcome, Plan):
                    yield (job, outcome), None
                elif self.workers.processes:
                    places = job.given and {n: job.given[n] for n in job.given.keys() & HIDDEN}
                    yield (job, None), (replace(job, given=places), outcome.known())
                else:
                    yield (job, None), (job, outcome)

        if (
            self.workers.processes
        ):  # all reading is done here, and a spawned worker copies its steps
            finish = partial(_finish, replace(recipe, step=without_data(recipe.step)))
        else:  # threads share the global generators, so they cannot be seeded for each batch
            finish = partial(
                _finish, replace(recipe, reseed=recipe.reseed and not self.workers.count)
            )
        if self.pinner is not None and not self.workers.count and depth:
            return self._pinned_behind(self.pinner, finish, parcels())
        done = replace(self.workers, pinner=self.pinner).complete(
            finish, parcels(), self.stack, purpose
        )
        return ((job, result if ready is None else ready) for (job, ready), result in done)

    def _pinned_behind(
        self, pinner: Pinner, finish: Callable[[Any], Any], parcels: Iterator[Any]
    ) -> Iterator[tuple[Job | None, Any]]:
        """Runs the user's code on this thread, and copies what it makes on another.

        Each copy is over before that code runs again, since it may fill one buffer every time.
        """
        copying: Task[tuple[Job | None, Any]] | None = None
        for (job, ready), parcel in parcels:
            before = [] if copying is None else [copying.result()]
            with pinner.filling():
                result = attempt(finish, parcel) if ready is None else ready
            copying = self.crew.submit(partial(_pinned, pinner, job, result))
            yield from before
        if copying is not None:
            yield copying.result()

    def fill_caches(self, step: Step) -> None:
        """Fill them through this engine, so that the steps before them use the workers too."""
        if isinstance(step, Cache):
            step.fill(self._answer)
            return
        for inner in step.inputs:
            self.fill_caches(inner)

    def _answer(self, step: Step, requests: Iterator[Request]) -> Iterator[Batch | BaseException]:
        self.fill_caches(step)
        if (first := next(requests, None)) is None:
            return
        jobs = (Job(request.rows, [0, len(request.rows)]) for request in chain([first], requests))
        with ExitStack() as stack:
            engine = replace(self, stack=stack, pinner=None, told={"staging"})
            for _, result in engine.run(Recipe(step, first.wanted), jobs, self.crew.size, "runs"):
                yield result.error if isinstance(result, Failure) else result

    def _prepare(self, recipe: Recipe, item: Any) -> list[tuple[Job | None, Any]]:
        """All that can be done without the user's code. What remains is a `Plan`."""
        item = Staged(item) if isinstance(item, Job) else item
        if not isinstance(item, Staged):
            return [(None, item)]
        job = item.job
        try:
            plan = item.plan or recipe.plan(job)
            # What goes to the user's code is not the batch, and is not worth pinning.
            pinner = None if recipe.python else self.pinner
            with nullcontext() if pinner is None else pinner.filling():
                while item.fills:
                    leaf, fill = item.fills.pop()
                    leaf.batch = fill()
                batch = plan.advance(python=False)
                if recipe.python:
                    return [(job, plan)]
                results = recipe.results(job, plan.finish() if batch is None else batch)
            return [(None, result) for result in (pinner.pin(results) if pinner else results)]
        except Exception as error:
            if len(job.cuts) == 2:
                return [(job, Failure(error))]
        return [pair for single in job.batches() for pair in self._prepare(recipe, single)]


def _pinned(pinner: Pinner, job: Job | None, result: Any) -> tuple[Job | None, Any]:
    return job, attempt(pinner.pin, result)


def _finish(recipe: Recipe, parcel: tuple[Job, Any] | None) -> Any:
    if parcel is None:
        return None
    job, begun = parcel
    plan = begun if isinstance(begun, Plan) else Plan(recipe.step, recipe.request(job), begun)
    return recipe.finish(job, plan)


def _row_size(recipe: Recipe) -> int:
    fields = recipe.step.schema.fields
    return sum(fields[name].size for name in recipe.wanted) + _ROW_OVERHEAD
