"""Jobs, which are runs of consecutive batches, and the recipe that turns them into batches."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from torch.utils.data import default_convert

from stoker.arrays import Ints, Keys
from stoker.batch import generators
from stoker.batch.box import Wanted
from stoker.batch.keys import key_of
from stoker.batch.tensors import to_torch
from stoker.batch.values import Batch
from stoker.query.plan import Plan
from stoker.query.randomness import generators_of
from stoker.query.step import Request, Step
from stoker.runtime.once import Once
from stoker.table.output import Output, Rows
from stoker.usercode import local_generators


@dataclass(frozen=True)
class Failure:
    """An error that is passed on instead of a batch, so that iteration can go on after it."""

    error: BaseException


@dataclass(frozen=True, eq=False)
class Job:
    """The rows of one or more consecutive batches, which are read together."""

    rows: Ints
    cuts: list[int]  # where each batch starts, and the end
    keys: Keys | None = None  # each row's random key, if anything needs one
    single: bool = False  # each batch is one row, without a batch axis
    given: Batch | None = None  # for a stream, the values that `rows` index

    def batches(self) -> list["Job"]:
        """Splits the job into one job for each batch."""
        jobs = []
        for start, stop in pairwise(self.cuts):
            rows = self.rows[start:stop]
            keys = None if self.keys is None else self.keys[start:stop]
            jobs.append(replace(self, rows=rows, cuts=[0, stop - start], keys=keys))
        return jobs


@dataclass(frozen=True)
class Recipe:
    """Says which fields to read from a step, and how to turn them into the user's batches.

    Without an `output`, the fields are returned as they were read.
    """

    step: Step
    wanted: Wanted
    output: Output | None = None
    collate_fn: Callable[[Any], Any] | None = None
    batched: bool = True  # False for `batch_size=None`, where a sampler may still give many rows
    reseed: bool = False  # whether the user's code gets global generators seeded for its batch
    needs_workers: bool = False  # whether a dataset's `worker_init_fn` must run before its batches
    seeds_own_generators: bool = False  # whether those that the code keeps are seeded by batch
    # They are looked for where the code runs, since a worker has copies of its own.
    _own_generators: Once[list[generators.AnyGenerator]] = field(default_factory=Once)

    @property
    def python(self) -> bool:
        """Whether making a batch runs any of the user's code."""
        return self.step.schema.python or self.collate_fn is not None or self.needs_workers

    @property
    def needs_single_batches(self) -> bool:
        return self.python or self.step.schema.per_batch

    def request(self, job: Job) -> Request:
        cuts = job.cuts if len(job.cuts) > 2 else None
        return Request(job.rows, self.wanted, job.keys, given=job.given, cuts=cuts)

    def plan(self, job: Job) -> Plan:
        length = self.step.schema.length
        if len(job.rows) and job.given is None and job.rows.max() >= length:
            raise IndexError(f"index {job.rows.max()} is out of range for length {length}")
        return Plan(self.step, self.request(job))

    def split(self, job: Job, plan: Plan) -> list[tuple[Job, Plan]]:
        """Splits a job of several batches where its steps begin to need one batch at a time."""
        if len(job.cuts) == 2 or not self.needs_single_batches:
            return [(job, plan)]
        if plan.advance_shared() is not None and not self.python and not job.single:
            return [(job, plan)]
        known, pieces = plan.known(), []
        for single, (start, stop) in zip(job.batches(), pairwise(job.cuts), strict=True):
            own = {
                route: {name: values[start:stop] for name, values in batch.items()}
                for route, batch in known.items()
            }
            pieces.append((single, Plan(self.step, self.request(single), own)))
        return pieces

    def finish(self, job: Job, plan: Plan) -> Any:
        """Runs the rest of a one-batch job's plan, with the user's code, and returns the batch."""
        with ExitStack() as stack:
            if job.keys is not None and len(job.keys):
                key = int(job.keys[0])
                if self.reseed:
                    stack.enter_context(generators.preserve_rng_state(key))
                if self.seeds_own_generators and (own := self._find_own_generators()):
                    # The stages of a stream see the same keys.
                    key = int(key_of(key, self.step.schema.depth))
                    stack.enter_context(local_generators.seeded(own, key))
            return self.results(job, plan.finish())[0]

    def _find_own_generators(self) -> list[generators.AnyGenerator]:
        return self._own_generators.get(partial(generators_of, self.step, self.collate_fn))

    def results(self, job: Job, batch: Batch) -> list[Any]:
        """Cuts what a job has read into its batches, each converted or collated for the user."""
        output, schema = self.output, self.step.schema
        if output is None:
            return [batch]
        if job.single:
            convert: Callable[[Any], Any] = self.collate_fn or _convert_row
            return [convert(row) for row in output.rows(schema, batch, len(job.rows))]
        if self.collate_fn is None:
            return output.tensors(schema, batch, job.cuts)
        if not self.batched:
            return [self.collate_fn(output.arrays(schema, batch))]
        rows = Rows(output, schema, lambda _: batch, len(job.rows))
        return [self.collate_fn(rows if output.axes else list(rows))]  # `collate` places the axes


def _convert_row(row: Any) -> Any:
    """`default_convert`, but a tuple stays one, and each tensor has memory of its own."""
    if isinstance(row, dict):
        return {name: _convert_row(value) for name, value in row.items()}
    if type(row) is tuple:
        return tuple(map(_convert_row, row))
    numeric = isinstance(row, np.ndarray | np.generic)
    return to_torch(np.array(row)) if numeric else default_convert(row)  # type: ignore[no-untyped-call]
