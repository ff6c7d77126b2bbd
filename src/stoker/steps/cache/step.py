"""`cache`: keeps the rows as they are at this point, in memory or on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from stoker.arrays import slices
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.serializing import SerializedField, Serializer, deserialize
from stoker.batch.values import Batch
from stoker.errors import DataError, listing
from stoker.query import plan
from stoker.query.shapes import decoded, fit
from stoker.query.step import Needs, Reading, Request, Step, bytes_per_row, rewritten
from stoker.runtime import settings
from stoker.runtime.notices import log
from stoker.runtime.once import Once
from stoker.runtime.progress import progress
from stoker.runtime.threads import current_pool
from stoker.sources.segments import HIDDEN
from stoker.steps.cache.fingerprint import fingerprint
from stoker.steps.stored import Stored
from stoker.storage import cache
from stoker.usercode.digest import UnknownValue

_SLICE = 1 << 24  # bytes that are read at a time while filling
_MAX_LEADING_BAD_ROWS = 100  # bad rows before any good one, after which filling gives up

# Answers requests in order, each with a batch or with the error that it raised.
Runner = Callable[[Step, Iterator[Request]], Iterator[Batch | BaseException]]


@dataclass(frozen=True)
class _CachedRows:
    """A filled cache. Bad rows are left out, and their errors are raised when they are read."""

    entry: cache.Entry
    columns: dict[str, SerializedField]
    errors: dict[int, list[Any]]


class Cache(Step):
    """Reads all rows of its input on first use, and answers later requests from the copy."""

    is_sealed = True

    def __init__(self, inner: Step, disk: bool | str) -> None:
        if inner.schema.random:
            raise ValueError(
                f"cache would freeze the draws of {inner.schema.random} for all epochs. "
                "Put .cache() before that step."
            )
        if inner.schema.pads_to_longest:
            raise ValueError("padding to the longest row depends on the batch: pad after .cache()")
        self.inputs = (rewritten(inner, methodcaller("for_one_pass")),)
        self._label = disk if isinstance(disk, str) else None
        schema = inner.schema
        self._names = [n for n in schema.fields if n not in schema.hidden or n not in HIDDEN]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._kept: Once[_CachedRows] = Once()
        self._key = self._find_key() if disk else None
        self.schema = schema.next(spans=frozenset(), effort=0, python=False, per_batch=False)

    def read(self, request: Request) -> Reading:
        ours = {name: box for name, box in request.wanted.items() if name in self._numbers}
        # Each of PyTorch's workers would fill a cache of its own, and lose it with the epoch.
        wasted = request.probe or (get_worker_info() is not None and self._key is None)
        if not ours or (wasted and self._kept.peek() is None):
            wanted = {name: decoded(box) for name, box in request.wanted.items()}
            [batch] = yield Needs([(self.inputs[0], request.of(wanted))])
            return batch
        others = {name: box for name, box in request.wanted.items() if name not in ours}
        [batch] = yield Needs([(self.inputs[0], request.of(others))])
        kept = self._kept
        try:
            return batch | self._read_kept(request, ours)
        except cache.DamagedEntry:
            if self._kept is kept:  # else another thread has begun to rebuild it
                self._kept = Once()
                log.warning(
                    "A cache in %s was damaged, and is being rebuilt.", settings.cache_dir()
                )
            return batch | self._read_kept(request, ours)

    def _read_kept(self, request: Request, wanted: Wanted) -> Batch:
        kept, rows, batch = (
            self._kept.get(partial(self._open_or_build, _run)),
            request.rows,
            Batch(),
        )
        if kept.errors:
            for row in kept.errors.keys() & rows.tolist():
                raise DataError(*kept.errors[row])
            # The errors are in row order, so this subtracts the bad rows before each row.
            rows = rows - np.searchsorted(list(kept.errors), rows)
        for name, box in wanted.items():
            column = kept.columns[name]
            if box.form == "shape" and (shapes := column.shapes_of(rows)) is not None:
                batch[name] = box.cut_shapes(shapes)
                continue
            with kept.entry.reading(3 * self._numbers[name], partial(column.extents, rows)):
                values = column.take(rows)
            batch[name] = fit(values, box, self, request, name)
        return batch

    def fill(self, runner: Runner) -> None:
        """Fill the cache now, unless it is filled already, with `runner` doing the reads."""
        self._kept.get(partial(self._open_or_build, runner))

    def describe(self, wanted: Wanted) -> str:
        if not wanted.keys() & self._names:
            return ""
        return f"cache in {settings.cache_dir()}" if self._key else "cache"

    def parameters(self) -> object:
        return self._label

    def _find_key(self) -> str | None:
        """Return the input's fingerprint, or warn and return None if it has none."""
        try:
            return fingerprint(self.inputs[0], self._label)
        except UnknownValue as unknown:
            log.warning(
                "cache(disk=True) cannot tell whether this has changed between runs: %s. So the "
                "cache lasts for this run only. To keep it, pass a label, as in cache(disk='v1'), "
                "and change the label whenever the results change.",
                unknown,
            )
            return None

    def _open_or_build(self, runner: Runner) -> _CachedRows:
        """Open the entry for the present key, or build a new one."""
        inner = self.inputs[0]
        leaf = next(step for step in inner.walk() if isinstance(step, Stored))
        origin = leaf.source.segments.paths[0] or "memory"
        about = f"The cache of {listing(self._names, 5)} from {origin}"
        # A function's globals may have changed since, as when a notebook's cell is run again.
        key = self._key and self._find_key()
        trusted = not key
        build = partial(self._build, _with_empty_caches(inner) if key else inner, runner, trusted)
        if key:
            entry = cache.get(key, about, build, lambda notes: not notes["errors"])
        else:
            entry = cache.unnamed(about, build)
        errors = {row: error for row, *error in entry.notes["errors"]}
        length = inner.schema.length - len(errors)
        columns = {}
        for number, (name, form) in enumerate(zip(self._names, entry.notes["forms"], strict=True)):
            # Each field is stored as three arrays.
            arrays = entry.arrays[3 * number : 3 * number + 3]
            columns[name] = deserialize(form, inner.schema.fields[name], arrays, length, trusted)
        return _CachedRows(entry, columns, errors)

    def _build(
        self, inner: Step, runner: Runner, trusted: bool, new_spool: cache.NewSpool
    ) -> dict[str, Any]:
        """Write all rows of `inner`, and return the entry's notes.

        A batch that fails is read again row by row, so that only its bad rows are left out.
        """
        schema = inner.schema
        writers = {
            name: Serializer(name, schema.fields[name], new_spool, trusted) for name in self._names
        }
        inner = rewritten(inner, methodcaller("for_cache"))
        size = max(bytes_per_row(inner, self._names), schema.effort, 1)
        height = min(_SLICE, settings.memory() // 32) // size
        sections = slices(schema.length, min(height, 256) if schema.python else height)
        wanted = dict.fromkeys(self._names, LOOSE)
        requests = (Request(np.arange(rows.start, rows.stop), wanted) for rows in sections)
        errors: list[list[Any]] = []

        def add(batch: Batch | BaseException, rows: range) -> None:
            hopeless = len(errors) == rows.start and rows.start >= _MAX_LEADING_BAD_ROWS
            if isinstance(batch, DataError) and len(rows) > 1:
                for row in rows:
                    alone = _attempt(plan.read, inner, Request(np.array([row]), wanted))
                    add(alone, range(row, row + 1))
            elif isinstance(batch, DataError) and not hopeless:
                errors.append([rows.start, batch.args[0], batch.path, batch.field, batch.row])
            elif isinstance(batch, BaseException):
                raise batch
            else:
                for name, writer in writers.items():
                    writer.add(batch[name])

        with progress("Filling the cache", len(sections)) as advance:
            for batch, rows in zip(runner(inner, requests), sections, strict=True):
                add(batch, range(rows.start, rows.stop))
                advance(1)
        return {"forms": [writer.form for writer in writers.values()], "errors": errors}


def _with_empty_caches(step: Step) -> Step:
    """The step, or a copy of it if a cache on the way to it is filled already.

    Such a cache holds what the files and functions gave earlier, and a key says what they are now.
    """
    if not any(isinstance(each, Cache) and each._kept.peek() for each in step.walk()):
        return step
    step = step.over(map(_with_empty_caches, step.inputs))
    if isinstance(step, Cache):
        step._kept = Once()
    return step


def _attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    """The result of the call, or the `DataError` that it raised."""
    try:
        return work(*arguments)
    except DataError as error:
        return error


def _run(step: Step, requests: Iterator[Request]) -> Iterator[Batch | BaseException]:
    """Reads on Stoker's threads, and runs the user's code on this one."""

    def start(request: Request) -> plan.Plan:
        started = plan.Plan(step, request)
        started.advance(python=False)
        return started

    with current_pool() as pool:
        jobs = (partial(_attempt, start, request) for request in requests)
        for started in pool.prefetch(jobs, pool.size):
            yield started if isinstance(started, DataError) else _attempt(started.finish)
