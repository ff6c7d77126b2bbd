"""Reads the rows of many jobs at once, when the data's decoded chunks do not all fit in memory.

A shuffled batch takes a few rows from each of many chunks. Reading for many batches together
decodes each chunk once for all of them.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, Literal

import numpy as np

from stoker.arrays import Ints, groups, ints, offsets_of, ranges
from stoker.batch.box import LOOSE
from stoker.batch.values import Batch, as_array, merge, private, size_of, take
from stoker.errors import DataError
from stoker.order.jobs import Job
from stoker.order.orders import chunks_per_window
from stoker.query.plan import Plan, read
from stoker.query.step import Request, Step
from stoker.runtime import budget, settings
from stoker.runtime.notices import Notices, log
from stoker.runtime.threads import ThreadPool
from stoker.steps.stored import Stored

_BUDGET_SHARE = 0.8  # of the free budget. The rest is for the batches in flight.
_ROW_OVERHEAD = 64  # bytes of bookkeeping for each row
_PLAN_BYTES = 2000  # bytes of Python objects for a job, and for each step of its plan

# The rows of many jobs are read at once, or the chunks that a block shuffle is in are kept.
Staging = Literal["many jobs", "chunk window"]
Fill = tuple[Plan, Callable[[], Batch]]


@dataclass
class StagedJob:
    """A job with its plan, if one could be made, and the data that was read ahead for it.

    Each of `fills` is a leaf of the plan and a function that returns that leaf's batch.
    """

    job: Job
    plan: Plan | None = None
    fills: list[Fill] = field(default_factory=list)

    def filled_plan(self) -> Plan:
        assert self.plan is not None
        while self.fills:
            leaf, fill = self.fills.pop()
            leaf.batch = fill()
        return self.plan

    def pending_plans(self) -> list[Plan]:
        return [] if self.plan is None else list(self.plan.walk())


def choose(step: Step, shuffles_blocks: bool) -> Staging | None:
    """Return how to stage the reads of a step, or None if its data can be kept or read in place."""
    sources = [each.source for each in step.walk() if isinstance(each, Stored)]
    if not budget.fits(sum(source.room_to_keep() for source in sources)):
        return "chunk window" if shuffles_blocks else "many jobs"
    if shuffles_blocks and any(source.is_downloaded_again for source in sources):
        return "chunk window"
    return None


def _wasteful_leaves(item: StagedJob) -> list[Plan]:
    """The reads that would decode whole chunks for a few of their rows."""
    return list(filter(_wasted_bytes, item.pending_plans()))


def _remote_leaves(item: StagedJob) -> list[Plan]:
    """The reads that would take a request for each row."""
    return [
        leaf
        for leaf in item.pending_plans()
        if isinstance(leaf.step, Stored)
        and leaf.step.stored(leaf.request.wanted)
        and leaf.step.source.is_downloaded_again
    ]


def _wasted_bytes(leaf: Plan) -> int:
    if not isinstance(leaf.step, Stored):
        return 0
    return sum(map(leaf.step.source.wasted_bytes, leaf.step.stored(leaf.request.wanted)))


def stage(
    jobs: Iterator[Job],
    plan: Callable[[Job], Plan],
    pool: ThreadPool,
    how: Staging,
    notices: Notices,
) -> Iterator[StagedJob]:
    """Yields the jobs, with their wasteful reads done ahead."""
    limit = int(budget.free() * _BUDGET_SHARE)
    planned = map(partial(_plan_job, plan), jobs)
    blocks = _ChunkWindow(limit)
    for first in planned:
        leaves = _wasteful_leaves(first)
        in_blocks = dict.fromkeys(leaves + _remote_leaves(first)) if how == "chunk window" else {}
        if in_blocks and all(map(blocks.can_hold, in_blocks)):
            with suppress(DataError):  # the job that needs the bad chunk will say so
                first.fills = [(leaf, pool.run(partial(blocks.serve, leaf))) for leaf in in_blocks]
        if not leaves or first.fills:
            yield first
            continue
        run, size = list[StagedJob](), 0
        for item in chain([first], planned):
            run.append(item)
            own = _size(item)
            size += own
            if size + own > limit:  # another like it would not fit
                _warn_of_repeated_decoding(sum(map(_wasted_bytes, leaves)), limit, notices)
                break
        with suppress(DataError):
            pool.run(partial(_read_together, run))
        del first, item
        # Each job is dropped as it is yielded, so that the run's memory is freed with the last.
        run.reverse()
        while run:
            yield run.pop()


def _plan_job(plan: Callable[[Job], Plan], job: Job) -> StagedJob:
    try:
        return StagedJob(job, plan(job))
    except Exception:  # it will fail again where errors are dealt with
        return StagedJob(job)


def _size(item: StagedJob) -> int:
    """The bytes that it takes to hold a job's plan, and what its wasteful leaves read."""
    size = _PLAN_BYTES * (1 + len(item.pending_plans()))
    for leaf in _wasteful_leaves(item):
        assert isinstance(leaf.step, Stored)
        row = _ROW_OVERHEAD
        for name, box in leaf.request.wanted.items():
            whole = leaf.step.schema.fields[name]
            row += replace(whole, shape=box.shape(whole.shape)).size * (box.span or 1)
        size += len(leaf.request.rows) * row * leaf.step.source.copies
    return size


class _HeldRows:
    """A batch that counts against the budget."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.size = batch, sum(map(size_of, batch.values()))
        budget.hold(self, self.size)

    def take(self, rows: Ints) -> Batch:
        """Copies some rows, so that holding a batch does not keep the whole run alive."""
        return {name: take(values, rows) for name, values in self.batch.items()}


def _read_together(run: list[StagedJob]) -> None:
    """Makes one read for all leaves that differ only in rows and origins, and fills them."""
    alike: dict[Any, list[tuple[StagedJob, Plan]]] = defaultdict(list)
    for item in run:
        for leaf in _wasteful_leaves(item):
            boxes = tuple(
                (name, box.axes, box.span, box.form, box.origins is None)
                for name, box in leaf.request.wanted.items()
            )
            alike[leaf.step, boxes].append((item, leaf))
    for (step, _), pairs in alike.items():
        requests = [leaf.request for _, leaf in pairs]
        # In stored order, the parts that a source decodes need only be joined, and not sorted too.
        order = np.argsort((joined := _join_requests(requests)).rows, kind="stable")
        held, slots = _HeldRows(read(step, joined.subset(order))), np.empty_like(order)
        slots[order] = np.arange(len(order))
        bounds = offsets_of([len(request.rows) for request in requests]).tolist()
        for (item, leaf), (start, stop) in zip(pairs, pairwise(bounds), strict=True):
            item.fills.append((leaf, partial(held.take, slots[start:stop])))


def _join_requests(requests: list[Request]) -> Request:
    wanted = {}
    for name, box in requests[0].wanted.items():
        origins = None
        if box.origins is not None:
            origins = np.concatenate([request.wanted[name].origins for request in requests])
        wanted[name] = replace(box, origins=origins, batch_axis=0)
    return Request(np.concatenate([request.rows for request in requests]), wanted)


def _warn_of_repeated_decoding(size: int, limit: int, notices: Notices) -> None:
    if notices.is_new("staging"):
        log.warning(
            "The data is %s decoded, and the memory budget has room for %s. To keep the shuffle "
            "exact, its chunks are decoded up to %d times an epoch. To decode them once, use "
            'cache(disk=True) or shuffle="block", or raise stoker.configure(memory=...).',
            settings.size_text(size),
            settings.size_text(limit),
            -(-size // max(limit, 1)),
        )


class _ChunkWindow:
    """An LRU cache of the decoded chunks that a block shuffle is drawing from."""

    def __init__(self, limit: int) -> None:
        self._limit, self._size = limit, 0
        self._edges: dict[Any, Ints] = {}
        self._cache: OrderedDict[Any, _HeldRows] = OrderedDict()

    def can_hold(self, leaf: Plan) -> bool:
        """Whether the leaf can be served from here, with a whole window of its chunks in memory."""
        if leaf.step not in self._edges:
            self._edges[leaf.step] = np.unique(leaf.step.edges("chunks"))
        edges, fields = self._edges[leaf.step], leaf.step.schema.fields
        size = sum(fields[name].size for name in leaf.request.wanted) * edges[-1] / (len(edges) - 1)
        fixed = all(not fields[n].ragged or box.whole for n, box in leaf.request.wanted.items())
        return fixed and size * chunks_per_window(len(edges) - 1) <= self._limit

    def serve(self, leaf: Plan) -> Callable[[], Batch]:
        """Loads the chunks that a leaf needs, and returns a function that gathers its batch."""
        edges, request = self._edges[leaf.step], leaf.request
        found = {}
        for name, box in request.wanted.items():
            rows = (request.rows[:, None] + np.arange(box.span or 1)).ravel()
            shares = list(groups(np.searchsorted(edges, rows, "right") - 1))
            # Cached chunks come first, so that loading the others does not evict them.
            shares.sort(key=lambda share: (leaf.step, name, share[0]) not in self._cache)
            if isinstance(leaf.step, Stored) and leaf.step.source.is_downloaded_again:
                self._load_together(leaf, name, [block for block, _ in shares])
            found[name] = [
                (self._load_chunk(leaf, name, block), rows[slots] - edges[block], slots)
                for block, slots in shares
            ]

        def gather() -> Batch:
            batch = {}
            for name, box in request.wanted.items():
                parts = [take(held.batch[name], rows) for held, rows, _ in found[name]]
                values = merge(parts, [slots for _, _, slots in found[name]])
                values = private(values, leaf.step.schema.fields[name])
                if box.span is not None:
                    values = as_array(values)
                    values = values.reshape(len(request.rows), box.span, *values.shape[1:])
                batch[name] = box.cut(values)
            return batch

        return gather

    def _load_together(self, leaf: Plan, name: str, numbers: list[int]) -> None:
        """Loads the missing chunks in one read, so that their requests are in flight together."""
        edges = self._edges[leaf.step]
        missing = ints([n for n in numbers if (leaf.step, name, n) not in self._cache])
        if len(missing) > 1:
            lengths = edges[missing + 1] - edges[missing]
            values = read(leaf.step, Request(ranges(edges[missing], lengths), {name: LOOSE}))[name]
            for number, rows in zip(missing.tolist(), pairwise(offsets_of(lengths)), strict=True):
                held = _HeldRows({name: take(values, np.arange(*rows))})
                self._cache[leaf.step, name, number] = held
                self._size += held.size

    def _load_chunk(self, leaf: Plan, name: str, number: int) -> _HeldRows:
        key = leaf.step, name, number
        if key not in self._cache:
            rows = np.arange(*self._edges[leaf.step][number : number + 2])
            self._cache[key] = _HeldRows(read(leaf.step, Request(rows, {name: LOOSE})))
            self._size += self._cache[key].size
        self._cache.move_to_end(key)
        held = self._cache[key]
        while self._size > self._limit and len(self._cache) > 1:
            self._size -= self._cache.popitem(last=False)[1].size
        return held
