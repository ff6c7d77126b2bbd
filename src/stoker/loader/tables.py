"""Runs an epoch over a table: turns a schedule into jobs, and runs them through the engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from stoker.arrays import offsets_of
from stoker.batch import keys
from stoker.batch.box import positions
from stoker.errors import DataError
from stoker.loader.bad_rows import BadRowReplacer
from stoker.loader.engine import BatchResult, Engine
from stoker.loader.jobs import Failure, Job, Recipe
from stoker.loader.live_datasets import LiveDataset
from stoker.loader.read_ahead import Staging
from stoker.loader.workers import attempt
from stoker.order.schedules import IndexBatches, Schedule
from stoker.runtime import budget
from stoker.steps.stored import Stored


@dataclass(frozen=True)
class TableEpoch:
    """Produces one epoch's batches from a table.

    `fallback` fetches a batch whose index only the user's own dataset understands, and with
    `falls_back_on_bad_rows` one with a bad row, which that dataset has its own way with.
    """

    engine: Engine
    recipe: Recipe
    schedule: Schedule
    key: np.uint64
    batch_size: int
    by_block: bool = False
    replaces_bad_rows: bool = False
    fallback: Callable[[Any], Any] | None = None
    falls_back_on_bad_rows: bool = False
    live: LiveDataset | None = None  # a known dataset whose changes must show at once

    def batches(self) -> Iterator[Any]:
        engine, recipe = self.engine, self.recipe
        engine.fill_caches(recipe.step)
        if self.schedule.known_ahead:
            sources = [step.source for step in recipe.step.walk() if isinstance(step, Stored)]
            beyond_budget = not budget.fits(sum(source.room_to_keep() for source in sources))
            staging: Staging | None = None
            if beyond_budget:  # then chunks would be decoded again for each batch
                staging = "blocks" if self.by_block else "runs"
            elif self.by_block and any(source.is_downloaded_again for source in sources):
                staging = "blocks"
            lengths = (
                repeat(1) if staging == "runs" else engine.job_lengths(recipe, self.batch_size)
            )
            depth = engine.depth(recipe, self.batch_size)
        else:  # the sampler may depend on the training, so it runs no further ahead than in PyTorch
            staging, lengths = None, repeat(1)
            depth = 0 if recipe.python else engine.workers.depth
        run = partial(engine.run, recipe, depth=depth, staging=staging, purpose="table")
        jobs = self._jobs(lengths)
        results = run(jobs) if self.live is None else self.live.results(jobs, run)
        return map(self._replace_bad_rows, results)

    def _replace_bad_rows(self, batch: BatchResult) -> Any:
        job, result = batch
        if job is None or not isinstance(result, Failure):
            return result
        # In a dataset any error marks a bad row, since its code does not raise `DataError`.
        bad = Exception if self.fallback else DataError
        if self.fallback and self.falls_back_on_bad_rows and isinstance(result.error, DataError):
            result = attempt(self.fallback, job.rows.tolist())
        elif self.replaces_bad_rows and isinstance(result.error, bad):
            replacer = BadRowReplacer(self.schedule.pick_replacements, self.engine.warned)
            result = self.engine.pool.run(lambda: replacer.batch(self.recipe, job, result, bad))
        return result if self.engine.pinner is None else self.engine.pinner.pin(result)

    def _jobs(self, lengths: Iterator[int]) -> Iterator[Any]:
        for count in lengths:
            taken = attempt(self.schedule.take, count)
            if taken is None:
                return
            if isinstance(taken, Failure):
                yield taken
                return
            if taken.cuts is None:
                yield from self._sampled_jobs(taken)
            else:
                yield self._job(taken.rows, taken.cuts, taken.positions, not self.recipe.batched)

    def _sampled_jobs(self, taken: IndexBatches) -> Iterator[Any]:
        """Yields a sampler's batches as one job, or a job each if any is invalid or irregular."""
        position = int(taken.positions[0])
        found = [attempt(self._rows, index) for index in taken.rows]
        regular = all(isinstance(rows, np.ndarray) and rows.ndim == found[0].ndim for rows in found)
        groups = [found] if regular else [[rows] for rows in found]
        for number, group in enumerate(groups):
            if isinstance(first := group[0], Failure):
                yield attempt(self.fallback, taken.rows[number]) if self.fallback else first
                continue
            cuts = offsets_of([batch.size for batch in group]).tolist()
            rows = np.concatenate([batch.reshape(-1) for batch in group])
            yield self._job(rows, cuts, position + np.arange(len(rows)), single=not first.ndim)
            position += len(rows)

    def _rows(self, index: Any) -> Any:
        as_given = isinstance(index, list | slice) or not self.recipe.batched
        listed = index if as_given else list(index)
        rows = positions(listed, self.recipe.step.schema.length)
        if rows.ndim > 1 or (self.fallback and (not rows.size or np.asarray(listed).dtype == bool)):
            raise IndexError(f"expected ints from the sampler, found {index!r:.80}")
        return rows

    def _job(self, rows: Any, cuts: list[int], epoch_positions: Any, single: bool) -> Job:
        recipe = self.recipe
        seeds_code = recipe.python and (recipe.reseed or recipe.seeds_own_generators)
        needs_keys = recipe.step.schema.random or seeds_code or self.replaces_bad_rows
        return Job(
            rows, cuts, keys.derive(self.key, epoch_positions) if needs_keys else None, single
        )
