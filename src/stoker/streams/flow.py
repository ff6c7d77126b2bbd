"""Runs a stream: parses files into chunks of rows, then runs them through its stages.

The result depends on the key and on the part that is asked for, never on threads or timing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count, islice

import numpy as np

from stoker.arrays import Keys
from stoker.batch import generators, keys
from stoker.batch.box import LOOSE
from stoker.batch.values import Batch, as_array, objects
from stoker.errors import DataError, shown
from stoker.query.proportions import Shares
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


@dataclass(frozen=True)
class Filter:
    step: Predicate


@dataclass(frozen=True)
class Shuffle:
    buffer: int


@dataclass(frozen=True)
class Repeat:
    times: int | None


@dataclass(frozen=True)
class Apply:
    """Runs the steps that were waiting, for a stage that needs their results."""

    step: Step


@dataclass(frozen=True)
class PackRows:
    """Packs documents, which `documents` reads from a chunk."""

    documents: Step
    options: PackOptions


@dataclass(frozen=True)
class Mixture:
    """A first stage, which takes its rows from other streams and not from files."""

    plans: tuple["StreamPlan", ...]
    shares: Shares
    rows: int | None
    seed: int
    fields: tuple[str, ...]  # those that all have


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


def _apply_serially(step: Step, chunks: Iterator[StreamRows]) -> Iterator[tuple[Keys, Batch]]:
    """Apply a step to each chunk, on this thread."""
    wanted = dict.fromkeys(step.schema.fields, LOOSE)
    return ((chunk.keys, read_outside_loader(step, chunk.request(wanted))) for chunk in chunks)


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

    def flow(self, pool: ThreadPool, part: int = 0, parts: int = 1) -> "Flow":
        stage_types = frozenset(map(type, self.all_stages()))
        return Flow(self.paths, self.source, pool, part, parts, stage_types)


@dataclass
class Flow:
    """Produces the rows of shard `part` of `parts` of a stream.

    A loader replaces `apply` and `read` to run them on its workers.
    """

    paths: Paths
    streamed: StreamSource
    pool: ThreadPool
    part: int = 0
    parts: int = 1
    stage_types: frozenset[type] = frozenset()  # also those of the streams that it mixes
    apply: Callable[[Step, Iterator[StreamRows]], Iterator[tuple[Keys, Batch]]] = _apply_serially
    read: Callable[[list[FileToRead]], Iterator[Iterator[Block]]] | None = None
    seeds_reader: bool = False  # whether the user's reader gets global generators for each file
    salt: int = 0  # varies the rows' draws, and not their order
    evens_shards: bool = True  # False for a state that was saved with whole files for each part
    shardings: dict[Paths, StreamSharding] = field(
        default_factory=dict
    )  # a mixture's flows share it

    def __post_init__(self) -> None:
        self._widening = Widening(self.streamed.fields)

    def chunks(
        self,
        stages: tuple[Stage, ...],
        key: np.uint64,
        shuffled: bool = False,
        turn: int | None = None,
    ) -> Iterator[StreamRows]:
        """The rows after `stages`. With `shuffled`, the files are read in a random order.

        `turn` counts the passes so far, if a later stage asks for as many as it needs.
        """
        if not stages:
            return map(self._widen_dtypes, self._parsed(key, shuffled, self._shard(turn)))
        stage, before = stages[-1], stages[:-1]
        if isinstance(stage, Repeat):
            return self._repeat_passes(stage.times, before, key, shuffled, turn)
        if isinstance(stage, Shuffle):
            own = keys.key_of("buffer", int(key), len(stages), self.part)
            chunks = self.chunks(before, key, shuffled=True, turn=turn)
            return buffer_shuffle(chunks, stage.buffer, own)
        if isinstance(stage, Mixture):
            return self._mixed(stage, key, shuffled, turn or 0)
        chunks = rebatched(self.chunks(before, key, shuffled, turn), 256)
        if isinstance(stage, PackRows):
            return packed(chunks, stage.documents, stage.options)
        results = (StreamRows(batch, own) for own, batch in self.apply(stage.step, chunks))
        return _kept_rows(results) if isinstance(stage, Filter) else results

    def _mixed(
        self, mixture: Mixture, key: np.uint64, shuffled: bool, turn: int
    ) -> Iterator[StreamRows]:
        """Each part mixes its own shards of the sources, and gives its share of `rows`."""

        def one_pass(source: int, number: int) -> Iterator[StreamRows]:
            inner = mixture.plans[source]
            flow = replace(self, paths=inner.paths, streamed=inner.source)
            own_key = keys.key_of("mix", int(key), mixture.seed, source, number)
            chunks = flow.chunks(inner.stages, own_key, shuffled, turn + number)
            if (first := next(chunks, None)) is None:
                raise flow._no_rows_error("be mixed")
            for chunk in chain([first], chunks):
                yield StreamRows({name: chunk.batch[name] for name in mixture.fields}, chunk.keys)

        rows = mixture.rows and len(range(self.part, mixture.rows, self.parts))
        return interleaved(one_pass, mixture.shares, rows)

    def _no_rows_error(self, purpose: str) -> DataError:
        return DataError(
            f"part {self.part} of {self.parts} of this stream has no rows, so it cannot "
            f"{purpose}. Use fewer ranks or workers, more data, or a wider filter.",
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
            own_key = keys.key_of("repeat", int(key), number)
            own_turn = (turn or 0) + number if times is None else turn
            for chunk in self.chunks(stages, own_key, shuffled, own_turn):
                empty_passes = 0
                yield chunk
            if empty_passes == self.parts and times is None:
                raise self._no_rows_error("go on for ever")

    def _shard(self, turn: int | None) -> Shard:
        filters, packs = Filter in self.stage_types, PackRows in self.stage_types
        new = StreamSharding(self.paths, self.streamed, self.parts, filters, packs)
        sharding = self.shardings.setdefault(self.paths, new)
        if turn is None or not self.evens_shards:
            return sharding.once(self.part)
        return self.pool.run(partial(sharding.in_turn, self.part, turn))

    def _parsed(self, key: np.uint64, shuffled: bool, shard: Shard) -> Iterator[StreamRows]:
        numbers = list(shard)
        if shuffled:
            numbers = [numbers[n] for n in keys.permute(key, len(numbers), np.arange(len(numbers)))]
        jobs = self._jobs(numbers, shard, key)
        if self.streamed.python:
            return (job() for job in jobs)
        return self.pool.prefetch(self.pool.in_background(jobs), self.pool.size + 1)

    def _jobs(
        self, numbers: list[int], shard: Shard, key: np.uint64
    ) -> Iterator[Callable[[], StreamRows]]:
        """For each block of these files, a function that parses the shard's rows of it."""
        seeded = self.seeds_reader and self.streamed.python
        # Not by rank: ranks that share a file must agree on its rows, even if the reader shuffles.
        seeds = {n: int(keys.key_of("reader", int(key), n)) for n in numbers}
        to_read = [FileToRead(self.streamed, self.paths[n], seeds[n], seeded) for n in numbers]
        read = self.read if self.streamed.python else None
        files = read(to_read) if read else map(FileToRead.blocks, to_read)
        for number, blocks in zip(numbers, files, strict=True):
            first = 0
            for place, block in enumerate(blocks):
                rows = shard[number].rows(place, block.count)
                if rows.stop > rows.start:
                    yield partial(self._chunk, block, rows, number, first, key)
                first += block.count

    def _chunk(
        self, block: Block, rows: slice, number: int, first: int, key: np.uint64
    ) -> StreamRows:
        """Some rows of the block that starts at row `first` of file `number`."""
        path = shown(self.paths[number])
        inside = np.arange(first + rows.start, first + rows.stop)
        names = {"_file": path, "_segment": path, "_stem": stem(path)}
        batch: Batch = {name: objects([text]).repeat(len(inside)) for name, text in names.items()}
        batch |= {"_row": inside, **block.parse(rows)}
        of_file = keys.key_of("rows", int(key), number) ^ np.uint64(self.salt)
        return StreamRows(batch, keys.derive(of_file, inside))

    def _widen_dtypes(self, chunk: StreamRows) -> StreamRows:
        self._widening.convert(chunk.batch)
        return chunk


def _kept_rows(tested: Iterator[StreamRows]) -> Iterator[StreamRows]:
    """The rows that a filter has marked to be kept."""
    for chunk in tested:
        if len(rows := np.flatnonzero(as_array(chunk.batch.pop(KEEP)))):
            yield chunk.take(rows)
