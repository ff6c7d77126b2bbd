"""Stream: rows in the order of their files, for data too large to index or decode first."""

import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from stoker.arrays import ints
from stoker.batch import generators, keys
from stoker.batch.values import Batch, as_array
from stoker.errors import DataError, listing
from stoker.formats import registry, user_records
from stoker.formats.folders import finding, partitions
from stoker.formats.options import Options
from stoker.query.fill_values import fill_values
from stoker.query.proportions import Proportions
from stoker.query.randomness import read_outside_loader
from stoker.query.step import Schema, Step
from stoker.runtime.once import Once
from stoker.runtime.threads import ThreadPool
from stoker.sources.segments import HIDDEN
from stoker.steps.align import aligned
from stoker.steps.concat import Concat
from stoker.steps.decode.root import Origin, sample_text, texts_in
from stoker.steps.filter import Predicate
from stoker.steps.mix.step import mixed_schema
from stoker.steps.pack.placement import CutDocuments
from stoker.steps.pack.step import Pack, PackOptions
from stoker.steps.stream_block import StreamBlock
from stoker.storage.remote.catalog import Catalog
from stoker.streams import flow
from stoker.streams.caching import CachedStream
from stoker.streams.rows import rebatched
from stoker.table.chain import Chain, Names, names_of
from stoker.table.opening import (
    Fields,
    check_options,
    chosen_fields,
    selected,
    stored_fields,
    with_declared_items,
)
from stoker.table.output import Output
from stoker.table.table import Table

_SAMPLE_ROWS = 64  # from which steps learn their fields


def stream(
    source: Any,
    fields: Fields = None,
    *,
    reader: Callable[[str], Iterable[Any]] | None = None,
    format: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> "Stream":
    """Read files from start to end, each record once an epoch.

    Args:
        source: A path, glob or folder, or a list of them.
        fields: As in `stoker.open`.
        reader: For any other format: a function that yields the records of a path, as dicts.
        format: The format's name, where it cannot be told from the file.
        storage_options: As in `stoker.open`.
        **options: Those of the format, such as `delimiter` for CSV.
    """
    chosen = chosen_fields(fields)
    extra = {name: option for name, option in options.items() if name != "group"}
    asked = Options(stored_fields(chosen), group=options.get("group"), extra=extra)
    catalog = Catalog(storage_options)
    if reader is not None:
        if format or options:
            raise TypeError(
                f"reader= does the parsing, so {listing(options or ['format'])} cannot apply"
            )
        paths = finding.find_all(source, catalog)
        opened = user_records.open_stream(paths, asked, reader)
        how = "from the reader, in Python"
    else:
        found = finding.find(source, registry.named(format) if format else None, catalog)
        check_options(found.form, asked)
        paths = found.paths
        module = found.form.load()
        if not hasattr(module, "open_stream"):
            message = f"{found.form.name} files need no stream: use stoker.open, or pass reader=."
            raise DataError(message, paths[0])
        opened, folder_keys = partitions.open_with_keys(module.open_stream, found, asked)
        opened = partitions.stream_with_keys(opened, paths, folder_keys)
        how = f"{found.form.name}, parsed a block at a time"
    opened = replace(opened, recipe=(reader, *sorted(options.items())), catalog=catalog)
    locating = {n: field for n, field in HIDDEN.items() if n not in ("_index", *opened.fields)}
    # A stream has no length. Its steps get that of the sample, which is all that they can probe.
    schema = Schema(_SAMPLE_ROWS, opened.fields | locating, opened.hidden.union(locating))
    stored = Stream(flow.StreamPlan(paths, opened), StreamBlock(schema, how))
    step = with_declared_items(stored._step, asked, stored._origins, stored._sample)
    return stored._with(selected(step, chosen), stored._output)


class Stream(Chain, IterableDataset[Any]):
    """An iterable dataset that reads files in order. It is made by `stoker.stream`."""

    def __init__(self, stream_plan: flow.StreamPlan, step: Step) -> None:
        self._plan = stream_plan
        # The plan has the stages, such as filters, which change what rows there are. Steps
        # change only values, so they wait here until a stage needs them or a batch is made.
        self._step, self._output = step, Output()
        self._sample_rows: Once[Batch] = Once()

    def __repr__(self) -> str:
        first = next(iter(self._plan.stages), None)
        is_mixed = isinstance(first, flow.Mixture)
        origin = "a mixture" if is_mixed else f"{len(self._plan.paths):,} files"
        return f"Stream({origin}; {self._describe()})"

    def __iter__(self) -> Iterator[Any]:
        """Yield rows. Each worker of PyTorch's `DataLoader` reads its own shard."""
        worker = get_worker_info()
        reader = flow.Reader() if worker is None else flow.Reader(worker.id, worker.num_workers)
        random = self._plan.shuffles or self._step.schema.random
        key = keys.key_of(generators.draw_seed() if random else 0)
        wanted = self._output.wanted(self._step.schema, as_rows=True)
        with ThreadPool() as pool:
            blocks = self._plan.rows(pool, key, reader)
            for block in rebatched(blocks, 64):
                batch = pool.run(partial(read_outside_loader, self._step, block.request(wanted)))
                yield from self._output.rows(self._step.schema, batch, len(block))

    def filter(self, fn: Callable[[dict[str, Any]], Any], batched: bool = False) -> Self:
        """Keep the rows for which `fn` is true, or with `batched` those in the mask it returns."""
        keep = Predicate(self._inner(), fn, batched)
        if self._step.schema.pads_to_longest:
            raise ValueError("padding to the longest row depends on the batch: pad after .filter")
        return self._after(flow.Filter(keep), self._step.schema, "filter, in Python")

    def pack(self, field: Names, length: int, split: bool = False, value: Any = 0) -> Self:
        """As `Table.pack`, within a buffer of a few hundred rows."""
        schema = self._inner().schema
        options = PackOptions(fill_values(schema, names_of(field), value), length, split)
        options.check(schema)
        ready = self._applied()
        nothing = CutDocuments(ints([]), length)
        schema = replace(Pack(ready._step, options, nothing).schema, length=_SAMPLE_ROWS)
        return ready._after(flow.PackRows(ready._step, options), schema, "packed in a buffer")

    def shuffle(self, buffer: int) -> Self:
        """Shuffle the order of the files, and the rows within a buffer of at least so many."""
        if operator.index(buffer) < 1:
            raise ValueError(f"buffer must be a positive number of rows, not {buffer}")
        return self._with_stage(flow.Shuffle(buffer))

    def repeat(self, times: int | None = None) -> Self:
        """Go through the rows so many times in one epoch, or for ever."""
        if times is not None and operator.index(times) < 0:
            raise ValueError(f"times must be None or at least 0, not {times}")
        return self._with_stage(flow.Repeat(times))

    def cache(self, disk: bool | str = False) -> Table:
        """Read all rows now, and return them as a table. `disk` is as for `Table.cache`."""
        return Table(CachedStream(self._plan, self._inner(), disk))

    def _applied(self) -> Self:
        """The same stream, with a stage for the steps that are waiting."""
        if isinstance(self._inner(), StreamBlock):
            return self
        return self._after(flow.Apply(self._step), self._step.schema, "computed")

    def _after(self, stage: flow.Stage, schema: Schema, how: str) -> Self:
        """Add a stage that runs the waiting steps, and whose rows have this schema."""
        result = self._with_stage(stage)
        result._step, result._sample_rows = _first_step(schema, how), Once()
        return result

    def _with_stage(self, stage: flow.Stage) -> Self:
        self._check_extensible()
        result = copy.copy(self)
        result._plan = replace(self._plan, stages=(*self._plan.stages, stage))
        return result

    def _with(self, step: Step, output: Output) -> Self:
        result = copy.copy(self)
        result._step, result._output = step, output
        return result

    def _sample(self) -> Batch:
        """`_SAMPLE_ROWS` rows as they are when the waiting steps get them."""
        return self._sample_rows.get(self._first_rows)

    def _origins(self, name: str) -> list[Origin]:
        return _origins(self._plan, name, lambda: sample_text(self._step, name, self._sample()))

    def _first_rows(self) -> Batch:
        stages = self._plan.stages
        shaping = tuple(each for each in stages if not isinstance(each, flow.Shuffle | flow.Repeat))
        with ThreadPool() as pool, generators.preserve_rng_state():
            block = next(
                replace(self._plan, stages=shaping).rows(pool, keys.key_of(), flow.Reader()), None
            )
        if block is None:
            raise DataError(
                "no row passes the filter, so later steps cannot learn their fields. Check it."
            )
        return block.take(np.arange(_SAMPLE_ROWS) % len(block)).batch


def mix_streams(
    streams: list[Stream],
    proportions: Proportions,
    rows: int | None,
    seed: int,
    names: list[Any] | None,
) -> Stream:
    steps = aligned([each._inner() for each in streams])
    streams = [each._with(step, each._output) for each, step in zip(streams, steps, strict=True)]
    chained = Concat(steps).schema
    plans = tuple(each._applied()._plan for each in streams)
    mixture = flow.Mixture(plans, proportions, rows, seed, tuple(chained.fields))
    first = _first_step(replace(mixed_schema(chained, names), length=_SAMPLE_ROWS), "mixed")
    return Stream(replace(plans[0], stages=(mixture,)), first)


def _origins(plan: flow.StreamPlan, name: str, sample: Callable[[], list[str]]) -> list[Origin]:
    """Each source of a mixture is sampled by itself, so that its options stay with its rows."""
    if not isinstance(mixture := next(iter(plan.stages), None), flow.Mixture):
        return [Origin(plan.source.catalog.access.grant, sample)]

    def sample_of(inner: flow.StreamPlan) -> list[str]:
        first = Stream(inner, StreamBlock(Schema(_SAMPLE_ROWS, {}), ""))._sample()
        return list(texts_in(as_array(first[name]))) if name in mixture.fields else sample()

    return [o for inner in mixture.plans for o in _origins(inner, name, partial(sample_of, inner))]


def _first_step(schema: Schema, how: str) -> StreamBlock:
    return StreamBlock(replace(schema, python=False, per_batch=False, effort=0), how)


def plan_of(stream: Stream) -> flow.StreamPlan:
    """Return a stream's plan, for the loader to run on its own threads and workers."""
    return stream._plan
