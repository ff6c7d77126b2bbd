"""`Stream.cache`: reads a stream once, and serves its rows as a table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import methodcaller
from typing import Any

import numpy as np

from stoker.arrays import Ints, slices
from stoker.batch import generators, keys
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.field import OBJECTS, Field, unify
from stoker.batch.rows import type_of
from stoker.batch.serializing import Serializer
from stoker.batch.values import Batch, Ragged, Text, Values, as_array
from stoker.errors import DataError, shown
from stoker.query.randomness import read_outside_loader
from stoker.query.shapes import in_form
from stoker.query.step import PYTHON_ROWS, Reading, Request, Step, has_items, rewritten
from stoker.runtime.once import Once
from stoker.runtime.threads import ThreadPool
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.steps.cache.columns import CachedColumns
from stoker.steps.cache.fingerprint import fingerprint_or_none
from stoker.steps.cache.step import check_cacheable, rebuilding_if_damaged
from stoker.steps.stored import Stored
from stoker.storage import cache
from stoker.storage.files import File, is_file
from stoker.storage.remote.urls import is_url
from stoker.streams import flow
from stoker.streams.rows import rebatched

_FROM_SEGMENTS = ("_file", "_segment")  # hidden fields that need no copy for each row
_ROWS_AT_ONCE = 1 << 16


class CachedStream(Stored):
    """The first step of the table. Its rows may differ in shape where the stream's might."""

    def __init__(self, plan: flow.StreamPlan, step: Step, disk: bool | str) -> None:
        check_cacheable(step.schema)
        if flow.Repeat(None) in plan.stages:
            raise ValueError("this stream repeats for ever. Leave out .repeat() before .cache().")
        super().__init__(_Copy(plan, step, disk), None, plan.source.catalog)

    def read(self, request: Request) -> Reading:
        batch = yield from super().read(request)
        for name, box in self.stored(request.wanted).items():
            batch[name] = in_form(batch[name], box, self, request, name)
        return batch


class _Widened(Exception):
    """Some rows do not fit their field, whose `Field` must change by these `options`."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.options = name, options


class _Copy(Source):
    """The rows that `step` makes of a stream. A segment is a run of rows from one file."""

    def __init__(self, plan: flow.StreamPlan, step: Step, disk: bool | str) -> None:
        self._plan, self._step, self._disk = plan, step, disk
        self._paths = [path for each in _plans_in(plan) for path in each.paths]
        self._versions = list(map(_files_of, _plans_in(plan)))
        self._filled: Once[CachedColumns] = Once()
        filled = self._filled.get(self._open_or_build)
        numbers, lengths = zip(*filled.notes["runs"], strict=True)
        self.segments = Segments.of([self._paths[number] for number in numbers], lengths)
        fields = self._fields_with(filled.notes["widened"])
        self.fields = {name: self._as_found(field, filled, name) for name, field in fields.items()}
        self.hidden = step.schema.hidden & fields.keys()

    def explain(self, name: str) -> str:
        return "from the cache of a stream"

    def contents(self) -> list[object] | None:
        return [key] if (key := self._filled.get(self._build_again).notes["key"]) else None

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        def read_filled() -> Batch:
            filled = self._filled.get(self._build_again)
            return {name: filled.read(name, rows, box) for name, box in wanted.items()}

        return rebuilding_if_damaged(self, read_filled)

    def _build_again(self) -> CachedColumns:
        """For a pickled copy, or a damaged entry."""
        filled, versions = self._open_or_build(), list(map(_files_of, _plans_in(self._plan)))
        lengths = [length for _, length in filled.notes["runs"]]
        if versions != self._versions or lengths != np.diff(self.segments.offsets).tolist():
            message = "the stream's rows have changed since .cache() was called. Call it again."
            raise DataError(message, self._paths[0])
        return filled

    def _open_or_build(self) -> CachedColumns:
        key = self._find_key() if self._disk else None
        about, widened = f"The cache of the stream of {self._paths[0]}", dict[str, Any]()
        while True:
            build = partial(self._build, widened, key)
            try:
                entry = cache.get(key, about, build) if key else cache.unnamed(about, build)
                break
            except _Widened as wider:  # the earlier rows must have the wider type too
                widened[wider.name] = widened.get(wider.name, {}) | wider.options
        length = sum(length for _, length in entry.notes["runs"])
        return CachedColumns(entry, self._fields_with(entry.notes["widened"]), length, not key)

    def _find_key(self) -> str | None:
        steps, recipe = [self._step], list[object]()
        for plan in _plans_in(self._plan):
            recipe += [_files_of(plan), plan.source.recipe, repr(plan.source.fields)]
            for stage in plan.stages:
                match stage:
                    case flow.Filter(step) | flow.Apply(step):
                        steps.append(step)
                    case flow.PackRows(step, options):
                        recipe.append(repr(options))
                    case flow.Mixture(plans, shares, rows, seed):
                        recipe.append((len(plans), shares.weights, rows, seed))
                    case _:
                        recipe.append(repr(stage))
                recipe.append(type(stage).__name__)
        label = self._disk if isinstance(self._disk, str) else None
        return fingerprint_or_none(steps, label, recipe)

    def _fields_with(self, widened: dict[str, Any]) -> dict[str, Field]:
        """The fields as they are written. Each row's shape is, since any may differ."""
        schema, fields = self._step.schema, {}
        for name, field in schema.fields.items():
            if name not in schema.hidden or name not in _FROM_SEGMENTS:
                options = dict(widened.get(name, {}))
                field = OBJECTS if options.pop("is_object", False) else field
                if "dtype" in options:
                    options["dtype"] = np.dtype(options["dtype"])
                fields[name] = replace(field, guessed=True, **options)
        return fields

    def _as_found(self, field: Field, filled: CachedColumns, name: str) -> Field:
        """Return a field whose ragged axes are those on which its rows do differ."""
        column, shape = filled.columns[name], field.shape
        if not isinstance(column.values, Ragged):
            found = column.values.shape[1:]
            shape = tuple(n if n == size else None for n, size in zip(shape, found, strict=True))
        elif field.dtype.hasobject or column.unpickler:
            return (
                replace(field, shape=(None, *shape[1:]))
                if field.kind == "text" and shape
                else field
            )
        for rows in slices(self.segments.length, _ROWS_AT_ONCE):
            if (sizes := column.shapes_of(np.arange(rows.start, rows.stop))) is not None:
                shape = tuple(
                    n if (sizes[:, at] == n).all() else None for at, n in enumerate(shape)
                )
        return replace(field, shape=shape, guessed=False)

    def _build(self, widened: dict[str, Any], key: str | None, new_spool: cache.NewSpool) -> Any:
        fields = self._fields_with(widened)
        writers = {name: Serializer(name, fields[name], new_spool, not key) for name in fields}
        numbers = {shown(path): number for number, path in enumerate(self._paths)}
        runs: list[list[int]] = []
        for batch, count in self._batches():
            for name, writer in writers.items():
                if options := _widening(fields[name], batch[name]):
                    raise _Widened(name, options)
                writer.add(_compact(batch[name], fields[name]))
            files = as_array(batch["_file"]).tolist() if "_file" in batch else [""] * count
            for file, rows in groupby(files):
                if not runs or runs[-1][0] != numbers.get(file, 0):
                    runs.append([numbers.get(file, 0), 0])
                runs[-1][1] += len(list(rows))
        if not runs:
            raise DataError("the stream has no rows. Check its files and filters.", self._paths[0])
        forms = [writer.form for writer in writers.values()]
        return {"forms": forms, "runs": runs, "widened": widened, "key": key}

    def _batches(self) -> Iterator[tuple[Batch, int]]:
        """Yield all rows. Whatever draws gets fixed seeds, so that ranks make the same table."""
        step, plan = _checked(self._step), _with_checks(self._plan)
        wanted = dict.fromkeys(step.schema.fields, LOOSE)
        most = 1 if step.schema.python or has_items(step) else _ROWS_AT_ONCE // PYTHON_ROWS
        with ThreadPool() as pool, generators.preserve_rng_state(seed=0):
            blocks = plan.rows(pool, keys.key_of(), flow.Reader(seeds_files=True))
            for block in rebatched(blocks, PYTHON_ROWS, most):
                read = partial(read_outside_loader, step, block.request(wanted))
                yield pool.run(read), len(block)


def _plans_in(plan: flow.StreamPlan) -> list[flow.StreamPlan]:
    mixtures = (stage for stage in plan.all_stages() if isinstance(stage, flow.Mixture))
    return [plan, *(inner for mixture in mixtures for inner in mixture.plans)]


def _files_of(plan: flow.StreamPlan) -> list[str]:
    """Return the versions of its files. SQLite keeps its latest rows in a log beside its own."""
    logs = (f"{path}-wal" for path in plan.paths if plan.source.python and not is_url(path))
    files = [*map(File, plan.paths), *(x for x in map(File, filter(is_file, logs)) if x.size)]
    return [file.identity for file in files]


def _checked(step: Step) -> Step:
    return rewritten(step, methodcaller("for_cache"))


def _with_checks(plan: flow.StreamPlan) -> flow.StreamPlan:
    """Return a plan whose maps and transforms raise if they turn out to be random."""
    stages = list(plan.stages)
    for number, stage in enumerate(stages):
        if isinstance(stage, flow.Filter | flow.Apply):
            stages[number] = replace(stage, step=_checked(stage.step))  # type: ignore[arg-type]
        elif isinstance(stage, flow.Mixture):
            stages[number] = replace(stage, plans=tuple(map(_with_checks, stage.plans)))
    return replace(plan, stages=tuple(stages))


def _widening(field: Field, values: Values) -> dict[str, Any]:
    """Return how a field, which was learnt from the first rows, must change to hold these."""
    flat = values.values if isinstance(values, Ragged) and not isinstance(values, Text) else values
    if field.kind == "object" or (isinstance(flat, np.ndarray) and not flat.size):
        return {}
    found = type_of(values)
    if field.dtype.hasobject and found.kind != "object" and len(found.shape) != len(field.shape):
        return {"is_object": True}
    if field.dtype.hasobject:
        is_odd = field.kind == "text" and found.kind != "text" and not field.optional
        return {"optional": True} if is_odd else {}
    common = unify(Field(field.dtype), Field(found.dtype), widen=True)
    if common is None or len(found.shape) != len(field.shape):
        return {"is_object": True}
    return {} if common.dtype == field.dtype else {"dtype": common.dtype.str}


def _compact(values: Values, field: Field) -> Values:
    """Strings are written end to end, and not pickled one by one."""
    if field.kind != "text" or field.optional or field.shape or isinstance(values, Ragged):
        return values
    return Text.of([each.encode("utf-8", "surrogatepass") for each in values.tolist()])
