"""Fetches the batches of a table or a stream, by running the plans of its steps.

A plan can stop halfway. `read` runs it up to the first step that calls the user's code, and
`finish` runs the rest. A worker process gets the batches read so far, and unfolds the plan again.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, pairwise
from operator import methodcaller
from typing import Any

import numpy as np
from torch.utils.data import default_convert

from stoker.batch import generators, keys
from stoker.batch.box import Wanted, positions
from stoker.batch.tensors import to_torch
from stoker.batch.values import Batch
from stoker.datasets import staging
from stoker.datasets.fetcher import (
    Failure,
    Fetcher,
    FetchOptions,
    Finished,
    Read,
    ReadCost,
    Traits,
    Unfinished,
)
from stoker.datasets.scaling import defer_scaling
from stoker.errors import DataError
from stoker.order.jobs import IndexJob, Job, RowJob
from stoker.query.plan import Plan, read
from stoker.query.randomness import generators_of
from stoker.query.step import (
    Request,
    Step,
    bytes_per_row,
    can_read_batches_together,
    has_items,
    rewritten,
    with_item_cache,
)
from stoker.runtime.notices import Notices
from stoker.runtime.once import Once
from stoker.runtime.threads import ThreadPool
from stoker.sources.segments import HIDDEN
from stoker.steps.stored import without_data
from stoker.table.chain import Chain, last_step, output_of
from stoker.table.output import Output, Rows
from stoker.usercode import local_generators

_ROW_OVERHEAD = 32  # bytes, for a row's number, key and offsets


@dataclass(eq=False)
class TableFetcher(Fetcher):
    """Reads the `wanted` fields of a step.

    One that fills a cache or runs a stream's stage has no `output`, and gives its batches as read.
    """

    step: Step
    wanted: Wanted
    options: FetchOptions
    output: Output | None = None
    scalings: Any = None
    # They are looked for where the code runs, since a worker has copies of its own.
    _own_generators: Once[list[generators.AnyGenerator]] = field(default_factory=Once)

    dataset = None  # a worker gets no data but that of its jobs

    @classmethod
    def of(cls, table: Chain, options: FetchOptions) -> "TableFetcher":
        step = rewritten(last_step(table), methodcaller("for_epoch", options.optimize))
        if options.items is not None:
            step = with_item_cache(step, options.items)
        output, has_collate = output_of(table), options.users_collate is not None
        wanted = output.wanted(step.schema, as_rows=has_collate and options.batched)
        if not options.scales_on_device or has_collate or not options.batched:
            return cls(step, wanted, options, output)
        wanted, scalings = defer_scaling(step, wanted, output)
        return cls(step, wanted, options, output, scalings)

    @cached_property
    def traits(self) -> Traits:  # type: ignore[override]
        schema, options = self.step.schema, self.options
        fields = [schema.fields[name] for name in self.wanted]
        if self._needs_single_batches:
            joins = can_read_batches_together(self.step)
        else:  # images that must have one size within a batch may have another in the next
            sizes_vary = any(each.stacked and each.ragged for each in fields)
            joins = not sizes_vary and not (self.output and self.output.axes)
        row_bytes = bytes_per_row(self.step, self.wanted) + _ROW_OVERHEAD
        seeds_code = options.seeds_global_generators or options.seeds_own_generators
        return Traits(
            ReadCost(row_bytes, schema.effort, joins, self._staging == "many jobs"),
            keeps_items=any(map(has_items, self.step.walk())),
            takes_rows=True,
            runs_users_code=self.runs_users_code,
            needs_keys=bool(schema.random) or (self.runs_users_code and seeds_code),
            hides_tensors=self.collate_fn is not None or any(x.kind == "object" for x in fields),
            replaceable_error=DataError,
            scalings=self.scalings,
        )

    @cached_property
    def collate_fn(self) -> Any:
        return None if self.output is None else self.options.users_collate

    @cached_property
    def runs_users_code(self) -> bool:
        return self.step.schema.python or self.collate_fn is not None

    @property
    def _needs_single_batches(self) -> bool:
        return self.runs_users_code or self.step.schema.per_batch

    @cached_property
    def _staging(self) -> staging.Staging | None:
        if not self.options.knows_order:
            return None
        if self.output is None:  # a cache is being filled, which reads each chunk once
            return "many jobs"
        return staging.choose(self.step, self.options.shuffles_blocks)

    def reads(self, jobs: Iterator[Job], pool: ThreadPool, notices: Notices) -> Iterator[Read]:
        if self._staging is None:
            return (partial(self._read, job) for job in jobs)
        staged = staging.stage(jobs, self._plan, pool, self._staging, notices)
        return (partial(self._read, item.job, item) for item in staged)

    def finish(self, job: Job, so_far: Any) -> Any:
        job = self._to_row_job(job)
        plan = so_far if isinstance(so_far, Plan) else self._plan(job, so_far)
        with self.options.seeded(job), ExitStack() as stack:
            if self.options.seeds_own_generators and job.key is not None:
                find = partial(generators_of, self.step, self.collate_fn)
                if found := self._own_generators.get(find):
                    # The stages of a stream see the same keys.
                    key = keys.key_of(int(job.key), self.step.schema.depth)
                    stack.enter_context(local_generators.seeded(found, int(key)))
            return self._batches(job, plan.finish())[0]

    def check_row(self, job: Job, slot: int, row: int) -> None:
        request = self._request(self._to_row_job(job))
        read(self.step, request.subset(np.array([slot])).at(np.array([row])))

    def for_processes(self) -> "TableFetcher":
        return replace(self, step=without_data(self.step))

    def _read(
        self, job: Job, staged: staging.StagedJob | None = None
    ) -> list[Finished | Unfinished]:
        try:
            job = self._to_row_job(job)
            plan = staged.filled_plan() if staged and staged.plan else self._plan(job)
            pieces = self._split(job, plan)
            if self.runs_users_code:
                return [self._pause(*piece) for piece in pieces]
            batches = (self._batches(piece, plan.finish()) for piece, plan in pieces)
            return [Finished(batch) for group in batches for batch in group]
        except Exception as error:
            if isinstance(job, IndexJob) or job.batch_count == 1:
                return [Finished(Failure(error), job)]
        # One bad row must not cost the other batches of its job.
        # A comprehension's frame would hold the failure, whose traceback holds that frame.
        return list(chain.from_iterable(map(self._read, job.split())))

    def _pause(self, job: RowJob, plan: Plan) -> Unfinished:
        """Run a plan up to the user's code."""
        # What is cheaper to make than to send, such as decoded pixels, is left to the process.
        plan.advance(python=False, bulky=not self.options.processes)
        if not self.options.processes:
            return Unfinished(job, plan)
        # Of a stream's rows, a process needs only what locates one in an error message.
        locations = job.given and {name: job.given[name] for name in job.given.keys() & HIDDEN}
        return Unfinished(replace(job, given=locations), plan.known())

    def _to_row_job(self, job: Job) -> RowJob:
        """Resolve a slice, a mask or negative ints."""
        if isinstance(job, RowJob):
            return job
        is_as_given = isinstance(job.index, list | slice) or not self.options.batched
        rows = positions(job.index if is_as_given else list(job.index), self.step.schema.length)
        if rows.ndim > 1:
            raise IndexError(f"expected ints from the sampler, found {job.index!r:.80}")
        row_keys = None if job.key is None else keys.derive(job.key, np.arange(rows.size))
        return RowJob(rows.reshape(-1), [0, rows.size], row_keys, single=not rows.ndim)

    def _request(self, job: RowJob) -> Request:
        cuts = job.cuts if job.batch_count > 1 else None
        return Request(job.rows, self.wanted, job.keys, given=job.given, cuts=cuts)

    def _plan(self, job: Job, known: Any = None) -> Plan:
        job, length = self._to_row_job(job), self.step.schema.length
        if len(job.rows) and job.given is None and job.rows.max() >= length:
            raise IndexError(f"index {job.rows.max()} is out of range for length {length}")
        return Plan(self.step, self._request(job), known)

    def _split(self, job: RowJob, plan: Plan) -> list[tuple[RowJob, Plan]]:
        """Split a job of several batches where its steps begin to need one batch at a time."""
        if job.batch_count == 1 or not self._needs_single_batches:
            return [(job, plan)]
        if plan.advance_shared() is not None and not self.runs_users_code and not job.single:
            return [(job, plan)]
        known, pieces = plan.known(), []
        for single, (start, stop) in zip(job.split(), pairwise(job.cuts), strict=True):
            sliced = {
                route: {name: values[start:stop] for name, values in batch.items()}
                for route, batch in known.items()
            }
            pieces.append((single, Plan(self.step, self._request(single), sliced)))
        return pieces

    def _batches(self, job: RowJob, batch: Batch) -> list[Any]:
        """Cut what a job has read into its batches, each converted or collated for the user."""
        output, schema = self.output, self.step.schema
        if output is None:
            return [batch]
        if job.single:
            convert = self.collate_fn or _convert_row
            return [convert(row) for row in output.rows(schema, batch, len(job.rows))]
        if self.collate_fn is None:
            return output.tensors(schema, batch, job.cuts)
        if not self.options.batched:
            return [self.collate_fn(output.arrays(schema, batch))]
        rows = Rows(output, schema, lambda _: batch, len(job.rows))
        return [self.collate_fn(rows if output.axes else list(rows))]  # `collate` places the axes


def _convert_row(row: Any) -> Any:
    """`default_convert`, but a tuple stays one, and each tensor has memory of its own."""
    if isinstance(row, dict):
        return {name: _convert_row(value) for name, value in row.items()}
    if type(row) is tuple:
        return tuple(map(_convert_row, row))
    is_numeric = isinstance(row, np.ndarray | np.generic)
    return to_torch(np.array(row)) if is_numeric else default_convert(row)  # type: ignore[no-untyped-call]
