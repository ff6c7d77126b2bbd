"""Runs a stream: parses files into blocks of rows, then runs them through its stages.

A `Reader` is a rank or worker that takes a shard of the stream. "The user's reader" is another
thing: the function in `stream(reader=)`.

The result depends on the key and on the `Reader`, never on threads or timing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice
from typing import Protocol

import numpy as np

from stoker.arrays import Keys
from stoker.batch import generators, keys
from stoker.batch.box import LOOSE
from stoker.batch.values import Batch, as_array, objects
from stoker.errors import DataError, shown
from stoker.query.proportions import Proportions
from stoker.query.randomness import read_outside_loader
from stoker.query.step import Step
from stoker.runtime.threads import ThreadPool
from stoker.sources.segments import stem
from stoker.sources.stream_source import Block, StreamSource
from stoker.steps.filter import KEEP, Predicate
from stoker.steps.pack.step import PackOptions
from stoker.storage.paths import Paths
from stoker.streams.interleaving import interleaved
from stoker.streams.packing import packed
from stoker.streams.rows import StreamRows, buffer_shuffle, rebatched
from stoker.streams.shards import Shard, StreamSharding
from stoker.streams.widening import Widening

# The rows that a stage gets at once. Packed rows depend on this, and so do saved loader states.
_STAGE_ROWS = 256


@dataclass(frozen=True)
class Filter:
    step: Predicate


@dataclass(frozen=True)
class Shuffle:
    buffer: int


@dataclass(frozen=True)
class Repeat:
    times: int | None  # None for ever


@dataclass(frozen=True)
class Apply:
    """Runs the steps since the last stage, for a later stage that needs their results."""

    step: Step


@dataclass(frozen=True)
class PackRows:
    """Packs documents, which `documents` reads from a block."""

    documents: Step
    options: PackOptions


@dataclass(frozen=True)
class Mixture:
    """A first stage, which takes its rows from other streams and not from files."""

    plans: tuple["StreamPlan", ...]
    proportions: Proportions
    rows: int | None  # None for as many as it takes each source to end once
    seed: int
    fields: tuple[str, ...]  # those that all sources have


Stage = Filter | Shuffle | Repeat | Apply | PackRows | Mixture


@dataclass(frozen=True)
class FileToRead:
    streamed: StreamSource
    path: str
    seed: int  # for random generators, while the file is being read
    seeds_global_generators: bool

    def blocks(self) -> Iterator[Block]:
        blocks = self.streamed.blocks(self.path)
        return generators.seeded(blocks, self.seed) if self.seeds_global_generators else blocks


class Executor(Protocol):
    """Runs the user's code in a stream's stages. A loader has one that uses its workers."""

    def apply(self, step: Step, blocks: Iterator[StreamRows]) -> Iterator[tuple[Keys, Batch]]:
        """Run a step on each block, and yield the block's keys with the result."""

    def read(self, files: list[FileToRead]) -> Iterator[Iterator[Block]]:
        """Yield the blocks that the user's reader gives for each file."""


class _OnThisThread:
    def apply(self, step: Step, blocks: Iterator[StreamRows]) -> Iterator[tuple[Keys, Batch]]:
        wanted = dict.fromkeys(step.schema.fields, LOOSE)
        return ((block.keys, read_outside_loader(step, block.request(wanted))) for block in blocks)

    def read(self, files: list[FileToRead]) -> Iterator[Iterator[Block]]:
        return map(FileToRead.blocks, files)


@dataclass(frozen=True)
class Reader:
    """One of the `count` ranks or workers that share a stream, and how it reads."""

    number: int = 0
    count: int = 1
    executor: Executor = field(default_factory=_OnThisThread)
    seeds_files: bool = False  # whether the user's reader gets global generators for each file
    salt: int = 0  # varies the rows' draws, and not their order
    evens_shards: bool = True  # whether repeating readers take turns with the shards


@dataclass(frozen=True)
class StreamPlan:
    """A stream's files, how they are parsed, and the stages that their rows go through."""

    paths: Paths
    source: StreamSource
    stages: tuple[Stage, ...] = ()

    @property
    def shuffles(self) -> bool:
        return any(isinstance(stage, Shuffle) for stage in self.all_stages())

    def all_stages(self) -> Iterator[Stage]:
        """Its own stages, and those of the streams that it mixes."""
        for stage in self.stages:
            for inner in stage.plans if isinstance(stage, Mixture) else ():
                yield from inner.all_stages()
            yield stage

    def rows(self, pool: ThreadPool, key: np.uint64, reader: Reader) -> Iterator[StreamRows]:
        """Return one reader's share of the rows that have passed all stages."""
        stage_types = frozenset(map(type, self.all_stages()))
        return _Flow(self.paths, self.source, pool, reader, stage_types).blocks(self.stages, key)


@dataclass
class _Flow:
    """One run of a stream, or of one source of a mixture."""

    paths: Paths
    source: StreamSource
    pool: ThreadPool
    reader: Reader
    stage_types: frozenset[type]  # also those of the streams that it mixes
    shardings: dict[Paths, StreamSharding] = field(default_factory=dict)  # a mixture shares it

    def __post_init__(self) -> None:
        self._widening = Widening(self.source.fields)

    def blocks(
        self,
        stages: tuple[Stage, ...],
        key: np.uint64,
        shuffled: bool = False,
        turn: int | None = None,
    ) -> Iterator[StreamRows]:
        """The rows after `stages`. With `shuffled`, the files are read in a random order.

        Under an endless repeat or a mixture, `turn` is the number of this pass over the files, by
        which readers take turns with the shards. Otherwise it is None, and each keeps its own.
        """
        if not stages:
            return map(self._widen_dtypes, self._parsed(key, shuffled, self._shard(turn)))
        stage, before = stages[-1], stages[:-1]
        if isinstance(stage, Repeat):
            return self._repeat_passes(stage.times, before, key, shuffled, turn)
        if isinstance(stage, Shuffle):
            buffer_key = keys.key_of("buffer", int(key), len(stages), self.reader.number)
            blocks = self.blocks(before, key, shuffled=True, turn=turn)
            return buffer_shuffle(blocks, stage.buffer, buffer_key)
        if isinstance(stage, Mixture):
            return self._mixed(stage, key, shuffled, turn or 0)
        blocks = rebatched(self.blocks(before, key, shuffled, turn), _STAGE_ROWS)
        if isinstance(stage, PackRows):
            return packed(blocks, stage.documents, stage.options)
        results = (
            StreamRows(batch, row_keys)
            for row_keys, batch in self.reader.executor.apply(stage.step, blocks)
        )
        return _kept_rows(results) if isinstance(stage, Filter) else results

    def _mixed(
        self, mixture: Mixture, key: np.uint64, shuffled: bool, turn: int
    ) -> Iterator[StreamRows]:
        """Each reader mixes its own shards of the sources, and gives its share of `rows`."""

        def one_pass(source: int, number: int) -> Iterator[StreamRows]:
            inner = mixture.plans[source]
            flow = replace(self, paths=inner.paths, source=inner.source)
            pass_key = keys.key_of("mix", int(key), mixture.seed, source, number)
            blocks = flow.blocks(inner.stages, pass_key, shuffled, turn + number)
            if (first := next(blocks, None)) is None:
                raise flow._no_rows_error("be mixed")
            for block in chain([first], blocks):
                yield StreamRows({name: block.batch[name] for name in mixture.fields}, block.keys)

        rows = mixture.rows
        if rows is not None:
            rows = len(range(self.reader.number, rows, self.reader.count))
        return interleaved(one_pass, mixture.proportions, rows)

    def _no_rows_error(self, purpose: str) -> DataError:
        return DataError(
            f"part {self.reader.number} of {self.reader.count} of this stream has no rows, so it "
            f"cannot {purpose}. Use fewer ranks or workers, more data, or a wider filter.",
            self.paths[0],
        )

    def _repeat_passes(
        self,
        times: int | None,
        stages: tuple[Stage, ...],
        key: np.uint64,
        shuffled: bool,
        turn: int | None,
    ) -> Iterator[StreamRows]:
        empty_passes = 0  # in a row. The next shard may have rows.
        for number in islice(count(), times):
            empty_passes += 1
            pass_key = keys.key_of("repeat", int(key), number)
            pass_turn = (turn or 0) + number if times is None else turn
            for block in self.blocks(stages, pass_key, shuffled, pass_turn):
                empty_passes = 0
                yield block
            if empty_passes == self.reader.count and times is None:
                raise self._no_rows_error("go on for ever")

    def _shard(self, turn: int | None) -> Shard:
        filters, packs = Filter in self.stage_types, PackRows in self.stage_types
        new = StreamSharding(self.paths, self.source, self.reader.count, filters, packs)
        sharding = self.shardings.setdefault(self.paths, new)
        if turn is None or not self.reader.evens_shards:
            return sharding.once(self.reader.number)
        return self.pool.run(partial(sharding.in_turn, self.reader.number, turn))

    def _parsed(self, key: np.uint64, shuffled: bool, shard: Shard) -> Iterator[StreamRows]:
        numbers = list(shard)
        if shuffled:
            numbers = [numbers[n] for n in keys.permute(key, len(numbers), np.arange(len(numbers)))]
        calls = self._parse_calls(numbers, shard, key)
        if self.source.python:
            return (call() for call in calls)
        return self.pool.prefetch(self.pool.in_background(calls), self.pool.size + 1)

    def _parse_calls(
        self, numbers: list[int], shard: Shard, key: np.uint64
    ) -> Iterator[Callable[[], StreamRows]]:
        """For each block of these files, a function that parses the shard's rows of it."""
        seeded = self.reader.seeds_files and self.source.python
        # Not by rank: ranks that share a file must agree on its rows, even if the reader shuffles.
        seeds = {n: int(keys.key_of("reader", int(key), n)) for n in numbers}
        to_read = [FileToRead(self.source, self.paths[n], seeds[n], seeded) for n in numbers]
        files = (self.reader.executor if self.source.python else _OnThisThread()).read(to_read)
        for number, blocks in zip(numbers, files, strict=True):
            first = 0
            for position, block in enumerate(blocks):
                rows = shard[number].rows(position, block.count)
                if rows.stop > rows.start:
                    yield partial(self._parse, block, rows, number, first, key)
                first += block.count

    def _parse(
        self, block: Block, rows: slice, number: int, first: int, key: np.uint64
    ) -> StreamRows:
        """Some rows of the block that starts at row `first` of file `number`."""
        path = shown(self.paths[number])
        inside = np.arange(first + rows.start, first + rows.stop)
        names = {"_file": path, "_segment": path, "_stem": stem(path)}
        batch: Batch = {name: objects([text]).repeat(len(inside)) for name, text in names.items()}
        batch |= {"_row": inside, **block.parse(rows)}
        of_file = keys.key_of("rows", int(key), number) ^ np.uint64(self.reader.salt)
        return StreamRows(batch, keys.derive(of_file, inside))

    def _widen_dtypes(self, block: StreamRows) -> StreamRows:
        self._widening.convert(block.batch)
        return block


def _kept_rows(tested: Iterator[StreamRows]) -> Iterator[StreamRows]:
    """The rows that a filter has marked to be kept."""
    for block in tested:
        if len(rows := np.flatnonzero(as_array(block.batch.pop(KEEP)))):
            yield block.take(rows)
