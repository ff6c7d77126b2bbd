"""`cache`: keeps the rows as they are at this point, in memory or on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, Protocol

import numpy as np
from torch.utils.data import get_worker_info

from stoker.arrays import slices
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.serializing import Serializer
from stoker.batch.values import Batch
from stoker.errors import DataError, listing
from stoker.query import plan
from stoker.query.shapes import decoded, in_form
from stoker.query.step import (
    PYTHON_ROWS,
    Needs,
    Reading,
    Request,
    Schema,
    Step,
    bytes_per_row,
    rewritten,
)
from stoker.runtime import settings
from stoker.runtime.notices import log
from stoker.runtime.once import Once
from stoker.runtime.progress import progress
from stoker.runtime.threads import current_pool
from stoker.sources.segments import HIDDEN
from stoker.steps.cache.columns import CachedColumns
from stoker.steps.cache.fingerprint import fingerprint_or_none
from stoker.steps.stored import Stored
from stoker.storage import cache

_MOST_BYTES = 1 << 24  # that are read at a time while filling
_MAX_LEADING_BAD_ROWS = 100  # bad rows before any good one, after which filling gives up

# Answers requests in order, each with a batch or with the error that it raised.
ReadAll = Callable[[Step, Iterator[Request]], Iterator[Batch | BaseException]]


@dataclass(frozen=True)
class _CachedRows:
    """A filled cache. Bad rows are left out, and their errors are raised when they are read."""

    columns: CachedColumns
    errors: dict[int, list[Any]]  # by row, the arguments of its `DataError`


class Cache(Step):
    """Reads all rows of its input on first use, and answers later requests from the copy."""

    is_sealed = True

    def __init__(self, inner: Step, disk: bool | str) -> None:
        check_cacheable(inner.schema)
        self.inputs = (rewritten(inner, methodcaller("for_one_pass")),)
        self._label = disk if isinstance(disk, str) else None
        schema = inner.schema
        self._names = [n for n in schema.fields if n not in schema.hidden or n not in HIDDEN]
        self._filled: Once[_CachedRows] = Once()
        self._key = self._find_key() if disk else None
        self.schema = schema.next(spans=frozenset(), effort=0, python=False, per_batch=False)

    def read(self, request: Request) -> Reading:
        ours = {name: box for name, box in request.wanted.items() if name in self._names}
        # Each of PyTorch's workers would fill a cache of its own, and lose it with the epoch.
        must_not_fill = request.probe or (get_worker_info() is not None and self._key is None)
        if not ours or (must_not_fill and self._filled.peek() is None):
            wanted = {name: decoded(box) for name, box in request.wanted.items()}
            [batch] = yield Needs([(self.inputs[0], request.of(wanted))])
            return batch
        others = {name: box for name, box in request.wanted.items() if name not in ours}
        [batch] = yield Needs([(self.inputs[0], request.of(others))])
        return batch | rebuilding_if_damaged(self, partial(self._read_filled, request, ours))

    def _read_filled(self, request: Request, wanted: Wanted) -> Batch:
        filled = self._filled.get(partial(self._open_or_build, _read_all))
        rows, batch = request.rows, Batch()
        if filled.errors:
            for row in filled.errors.keys() & rows.tolist():
                raise DataError(*filled.errors[row])
            # The errors are in row order, so this subtracts the bad rows before each row.
            rows = rows - np.searchsorted(list(filled.errors), rows)
        for name, box in wanted.items():
            batch[name] = in_form(filled.columns.read(name, rows, box), box, self, request, name)
        return batch

    def fill(self, read_all: ReadAll) -> None:
        """Fill the cache now, unless it is filled already, with `read_all` doing the reads."""
        self._filled.get(partial(self._open_or_build, read_all))

    def describe(self, wanted: Wanted) -> str:
        if not wanted.keys() & self._names:
            return ""
        return f"cache in {settings.cache_dir()}" if self._key else "cache"

    def parameters(self) -> object:
        return self._label

    def _find_key(self) -> str | None:
        return fingerprint_or_none([self.inputs[0]], self._label)

    def _open_or_build(self, read_all: ReadAll) -> _CachedRows:
        """Open the entry for the present key, or build a new one."""
        inner = self.inputs[0]
        leaf = next(step for step in inner.walk() if isinstance(step, Stored))
        origin = leaf.source.segments.paths[0] or "memory"
        about = f"The cache of {listing(self._names, 5)} from {origin}"
        # A function's globals may have changed since, as when a notebook's cell is run again.
        key = self._key and self._find_key()
        trusted = not key  # only this process can have written an entry without a key
        build = partial(self._build, _with_empty_caches(inner) if key else inner, read_all, trusted)
        if key:
            entry = cache.get(key, about, build, lambda notes: not notes["errors"])
        else:
            entry = cache.unnamed(about, build)
        errors = {row: error for row, *error in entry.notes["errors"]}
        length = inner.schema.length - len(errors)
        fields = {name: inner.schema.fields[name] for name in self._names}
        return _CachedRows(CachedColumns(entry, fields, length, trusted), errors)

    def _build(
        self, inner: Step, read_all: ReadAll, trusted: bool, new_spool: cache.NewSpool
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
        rows_per_read = min(_MOST_BYTES, settings.memory() // 32) // size
        if schema.python:
            rows_per_read = min(rows_per_read, PYTHON_ROWS)
        sections = slices(schema.length, rows_per_read)
        wanted = dict.fromkeys(self._names, LOOSE)
        requests = (Request(np.arange(rows.start, rows.stop), wanted) for rows in sections)
        errors: list[list[Any]] = []

        def add(batch: Batch | BaseException, rows: range) -> None:
            hopeless = len(errors) == rows.start and rows.start >= _MAX_LEADING_BAD_ROWS
            if isinstance(batch, DataError) and len(rows) > 1:
                for row in rows:
                    alone = _or_data_error(plan.read, inner, Request(np.array([row]), wanted))
                    add(alone, range(row, row + 1))
            elif isinstance(batch, DataError) and not hopeless:
                errors.append([rows.start, batch.args[0], batch.path, batch.field, batch.row])
            elif isinstance(batch, BaseException):
                raise batch
            else:
                for name, writer in writers.items():
                    writer.add(batch[name])

        with progress("Filling the cache", len(sections)) as advance:
            for batch, rows in zip(read_all(inner, requests), sections, strict=True):
                add(batch, range(rows.start, rows.stop))
                advance(1)
        return {"forms": [writer.form for writer in writers.values()], "errors": errors}


def check_cacheable(schema: Schema) -> None:
    if schema.random:
        raise ValueError(
            f"cache would freeze the draws of {schema.random} for all epochs. "
            "Put .cache() before that step."
        )
    if schema.pads_to_longest:
        raise ValueError("padding to the longest row depends on the batch: pad after .cache()")


class _HasEntry(Protocol):
    _filled: Once[Any]


def rebuilding_if_damaged(owner: _HasEntry, read: Callable[[], Batch]) -> Batch:
    """Return `read()`, with a second try on a new entry if the owner's fails its checksums."""
    filled = owner._filled
    try:
        return read()
    except cache.DamagedEntry:
        if owner._filled is filled:  # else another thread has begun to rebuild it
            owner._filled = Once()
            log.warning("A cache in %s was damaged, and is being rebuilt.", settings.cache_dir())
        return read()


def _with_empty_caches(step: Step) -> Step:
    """The step, or a copy of it if a cache on the way to it is filled already.

    Such a cache holds what the files and functions gave earlier, and a key says what they are now.
    """
    if not any(isinstance(each, Cache) and each._filled.peek() for each in step.walk()):
        return step
    step = step.over(map(_with_empty_caches, step.inputs))
    if isinstance(step, Cache):
        step._filled = Once()
    return step


def _or_data_error(work: Callable[..., Any], *arguments: Any) -> Any:
    """The result of the call, or the `DataError` that it raised."""
    try:
        return work(*arguments)
    except DataError as error:
        return error


def _read_all(step: Step, requests: Iterator[Request]) -> Iterator[Batch | BaseException]:
    """Reads on Stoker's threads, and runs the user's code on this one."""

    def start(request: Request) -> plan.Plan:
        started = plan.Plan(step, request)
        started.advance(python=False)
        return started

    with current_pool() as pool:
        calls = (partial(_or_data_error, start, request) for request in requests)
        for started in pool.prefetch(calls, pool.size):
            yield started if isinstance(started, DataError) else _or_data_error(started.finish)
