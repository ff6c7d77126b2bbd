"""Runs a stream: parses files into chunks of rows, then filters, shuffles and repeats them.

The result depends on the key and on the part that is asked for, never on threads or timing.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice

import numpy as np

from stoker.arrays import Ints, Keys
from stoker.batch import generators, keys
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.values import Batch, as_array, concatenate, objects, take
from stoker.errors import DataError
from stoker.formats.blocks import Block, StreamSource
from stoker.runtime.threads import ThreadPool
from stoker.sources.segments import stem
from stoker.steps import plan
from stoker.steps.filter import KEEP, Predicate
from stoker.steps.step import Request, Step
from stoker.storage.files import File
from stoker.storage.paths import Paths
from stoker.table.widening import Widening


@dataclass(frozen=True)
class Filter:
    step: Predicate


@dataclass(frozen=True)
class Shuffle:
    buffer: int


@dataclass(frozen=True)
class Repeat:
    times: int | None


Stage = Filter | Shuffle | Repeat


@dataclass(frozen=True)
class FileToRead:
    streamed: StreamSource
    path: str
    seed: int | None  # for the global generators, while the file is being read

    def blocks(self) -> Iterator[Block]:
        blocks = self.streamed.blocks(self.path)
        return blocks if self.seed is None else generators.seeded(blocks, self.seed)


@dataclass(frozen=True, eq=False)
class StreamRows:
    """Some rows of a stream, with a key for the randomness of each."""

    batch: Batch
    keys: Keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "StreamRows":
        rows = slice(*rows.indices(len(self))[:2])
        return StreamRows(
            {name: values[rows] for name, values in self.batch.items()}, self.keys[rows]
        )

    def take(self, rows: Ints) -> "StreamRows":
        batch = {name: take(values, rows) for name, values in self.batch.items()}
        return StreamRows(batch, self.keys[rows])

    def request(self, wanted: Wanted) -> Request:
        return Request(np.arange(len(self)), wanted, self.keys, given=self.batch)


def joined(chunks: Sequence[StreamRows]) -> StreamRows:
    """Concatenate chunks of rows."""
    batch = {name: concatenate([chunk.batch[name] for chunk in chunks]) for name in chunks[0].batch}
    return StreamRows(batch, np.concatenate([chunk.keys for chunk in chunks]))


def rebatched(chunks: Iterable[StreamRows], size: int, most: int = 1) -> Iterator[StreamRows]:
    """Regroup rows into chunks of up to `most` batches of `size` rows. The remainder comes last."""
    pending: list[StreamRows] = []
    for chunk in chunks:
        missing = -sum(map(len, pending)) % size
        start = min(missing, len(chunk))
        if start:
            pending.append(chunk[:start])
        if sum(map(len, pending)) == size:
            yield joined(pending)
            pending = []
        stop = len(chunk) - (len(chunk) - start) % size
        for at in range(start, stop, size * most):
            yield chunk[at : min(at + size * most, stop)]
        if stop < len(chunk):
            pending.append(chunk[stop:])
    if pending:
        yield joined(pending)


def _apply_serially(step: Step, chunks: Iterator[StreamRows]) -> Iterator[tuple[Keys, Batch]]:
    """Apply a step to each chunk, on this thread."""
    wanted = dict.fromkeys(step.schema.fields, LOOSE)
    return ((chunk.keys, plan.read(step, chunk.request(wanted))) for chunk in chunks)


@dataclass(frozen=True)
class StreamPlan:
    """A stream's files, how they are parsed, and the stages that their rows go through."""

    paths: Paths
    source: StreamSource
    stages: tuple[Stage, ...] = ()

    @property
    def shuffles(self) -> bool:
        return any(isinstance(stage, Shuffle) for stage in self.stages)

    def flow(self, pool: ThreadPool, part: int = 0, parts: int = 1) -> "Flow":
        return Flow(self.paths, self.source, pool, part, parts)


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
    apply: Callable[[Step, Iterator[StreamRows]], Iterator[tuple[Keys, Batch]]] = _apply_serially
    read: Callable[[list[FileToRead]], Iterator[Iterator[Block]]] | None = None
    seeds_reader: bool = False  # whether the user's reader gets global generators for each file

    def __post_init__(self) -> None:
        self._widening = Widening(self.streamed.fields)

    def chunks(
        self, stages: tuple[Stage, ...], key: np.uint64, shuffled: bool = False
    ) -> Iterator[StreamRows]:
        """The rows after `stages`. With `shuffled`, the files are read in a random order."""
        if not stages:
            return map(self._widen_dtypes, self._parsed(key, shuffled))
        stage, before = stages[-1], stages[:-1]
        if isinstance(stage, Repeat):
            return self._repeat_passes(
                stage.times, partial(self.chunks, before, shuffled=shuffled), key
            )
        if isinstance(stage, Shuffle):
            own = keys.key_of("buffer", int(key), len(stages), self.part)
            return _buffer_shuffle(self.chunks(before, key, shuffled=True), stage.buffer, own)
        untested = rebatched(self.chunks(before, key, shuffled), 256)
        return _kept_rows(self.apply(stage.step, untested))

    def _repeat_passes(
        self,
        times: int | None,
        one_pass: Callable[[np.uint64], Iterator[StreamRows]],
        key: np.uint64,
    ) -> Iterator[StreamRows]:
        for number in islice(count(), times):
            empty = True
            for chunk in one_pass(keys.key_of("repeat", int(key), number)):
                empty = False
                yield chunk
            if empty and times is None:
                raise DataError(
                    f"part {self.part} of {self.parts} of this stream has no rows, so it cannot go "
                    "on for ever. Use fewer ranks or workers, more data, or a wider filter.",
                    self.paths[0],
                )

    def _parsed(self, key: np.uint64, shuffled: bool) -> Iterator[StreamRows]:
        numbers = self._files()
        if shuffled:
            numbers = [numbers[n] for n in keys.permute(key, len(numbers), np.arange(len(numbers)))]
        jobs = self._jobs(numbers, key)
        if self.streamed.python:
            return (job() for job in jobs)
        return self.pool.prefetch(self.pool.in_background(jobs), self.pool.size + 1)

    @property
    def _shares_files(self) -> bool:
        """Whether there are fewer files than parts, so that each takes some rows of every block."""
        return len(self.paths) < self.parts

    def _files(self) -> list[int]:
        """The numbers of the files that this part reads."""
        if self.parts == 1 or self._shares_files:
            return list(range(len(self.paths)))
        sizes = list(map(_size_or_zero, self.paths))
        return _assign_files(sizes, self.part, self.parts)

    def _jobs(self, numbers: list[int], key: np.uint64) -> Iterator[Callable[[], StreamRows]]:
        """For each block of these files, a function that parses this part's rows of it."""
        # Not by rank: ranks that share a file must agree on its rows, even if the reader shuffles.
        seeds = [
            int(keys.key_of("reader", int(key), n)) if self.seeds_reader else None for n in numbers
        ]
        to_read = [
            FileToRead(self.streamed, self.paths[n], seed)
            for n, seed in zip(numbers, seeds, strict=True)
        ]
        files = self.read(to_read) if self.read else map(FileToRead.blocks, to_read)
        shares = self.parts if self._shares_files else 1
        for number, blocks in zip(numbers, files, strict=True):
            first = 0
            for turn, block in enumerate(blocks, number):
                # Shares rotate, so that rounding does not always favour the same part.
                share = (self.part + turn) % shares
                rows = slice(block.count * share // shares, block.count * (share + 1) // shares)
                if rows.stop > rows.start:
                    yield partial(self._chunk, block, rows, number, first, key)
                first += block.count

    def _chunk(
        self, block: Block, rows: slice, number: int, first: int, key: np.uint64
    ) -> StreamRows:
        """Some rows of the block that starts at row `first` of file `number`."""
        path = self.paths[number]
        inside = np.arange(first + rows.start, first + rows.stop)
        names = {"_file": path, "_segment": path, "_stem": stem(path)}
        batch: Batch = {name: objects([text]).repeat(len(inside)) for name, text in names.items()}
        batch |= {"_row": inside, **block.parse(rows)}
        return StreamRows(batch, keys.derive(keys.key_of("rows", int(key), number), inside))

    def _widen_dtypes(self, chunk: StreamRows) -> StreamRows:
        self._widening.convert(chunk.batch)
        return chunk


def _size_or_zero(path: str) -> int:
    """Return a file's size, or 0 if it is missing, so that only the rank that gets it fails."""
    with suppress(DataError):
        return File(path).size
    return 0


def _assign_files(sizes: list[int], part: int, parts: int) -> list[int]:
    """Return the files of `part`. The largest go first, each to the part with the fewest bytes."""
    loads = [(0, each) for each in range(parts)]
    own = []
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        load, lightest = loads[0]
        # The extra 1 spreads empty files between the parts too.
        heapq.heapreplace(loads, (load + sizes[number] + 1, lightest))
        if lightest == part:
            own.append(number)
    return sorted(own)


def _kept_rows(tested: Iterator[tuple[Keys, Batch]]) -> Iterator[StreamRows]:
    """The rows that a filter has marked to be kept."""
    for row_keys, batch in tested:
        rows = np.flatnonzero(as_array(batch.pop(KEEP)))
        if len(rows):
            yield StreamRows(batch, row_keys).take(rows)


def _buffer_shuffle(
    chunks: Iterator[StreamRows], buffer: int, key: np.uint64
) -> Iterator[StreamRows]:
    """Shuffle through a buffer: each turn adds rows, and yields all but `buffer` at random."""
    pool: list[StreamRows] = []
    for turn, chunk in enumerate(chain(rebatched(chunks, max(buffer, 16)), [None])):
        if chunk is not None:
            pool.append(chunk)
        staying = 0 if chunk is None else buffer
        size = sum(map(len, pool))
        if size > staying:
            whole = joined(pool)
            order = keys.permute(keys.key_of(int(key), turn), size, np.arange(size))
            pool = [whole.take(order[:staying])] if staying else []
            for start in range(staying, size, 4096):
                yield whole.take(order[start : start + 4096])
            del whole
