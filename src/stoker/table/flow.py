"""How a stream's rows flow: from files to chunks, and through filters, buffers and repeats.

The result depends on the key and on the part that is asked for, never on threads or timing.
"""

import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, islice

import numpy as np

from stoker.arrays import Ints, Keys
from stoker.batch import keys
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.rows import field_of
from stoker.batch.values import Batch, Ragged, Values, as_array, concatenate, objects, take
from stoker.columns.segments import stem
from stoker.errors import DataError, log
from stoker.formats.blocks import Block, Streamed
from stoker.steps import plan
from stoker.steps.given import KEEP
from stoker.steps.step import Request, Step
from stoker.storage.crew import Crew
from stoker.storage.paths import Paths


@dataclass(frozen=True)
class Filter:
    step: Step


@dataclass(frozen=True)
class Shuffle:
    buffer: int


@dataclass(frozen=True)
class Repeat:
    times: int | None


Stage = Filter | Shuffle | Repeat


@dataclass(frozen=True, eq=False)
class Chunk:
    batch: Batch
    keys: Keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "Chunk":
        rows = slice(*rows.indices(len(self))[:2])
        return Chunk({name: values[rows] for name, values in self.batch.items()}, self.keys[rows])

    def take(self, rows: Ints) -> "Chunk":
        return Chunk(
            {name: take(values, rows) for name, values in self.batch.items()}, self.keys[rows]
        )

    def request(self, wanted: Wanted) -> Request:
        return Request(np.arange(len(self)), wanted, self.keys, given=self.batch)


def joined(chunks: Sequence[Chunk]) -> Chunk:
    batch = {name: concatenate([chunk.batch[name] for chunk in chunks]) for name in chunks[0].batch}
    return Chunk(batch, np.concatenate([chunk.keys for chunk in chunks]))


def rebatched(chunks: Iterable[Chunk], size: int, most: int = 1) -> Iterator[Chunk]:
    """Chunks of up to `most` whole batches of `size` rows, and at last one of what is left."""
    pending: list[Chunk] = []
    for chunk in chunks:
        start = min(-sum(map(len, pending)) % size, len(chunk))
        pending += [chunk[:start]] * bool(start)
        if sum(map(len, pending)) == size:
            yield joined(pending)
            pending = []
        stop = len(chunk) - (len(chunk) - start) % size
        yield from (
            chunk[at : min(at + size * most, stop)] for at in range(start, stop, size * most)
        )
        pending += [chunk[stop:]] * (stop < len(chunk))
    if pending:
        yield joined(pending)


def _in_turn(step: Step, chunks: Iterator[Chunk]) -> Iterator[tuple[Keys, Batch]]:
    wanted = dict.fromkeys(step.schema.fields, LOOSE)
    return ((chunk.keys, plan.read(step, chunk.request(wanted))) for chunk in chunks)


@dataclass
class Flow:
    """Part `part` of `parts`. A loader replaces `apply` and `read` to have its workers do them."""

    paths: Paths
    streamed: Streamed
    crew: Crew
    part: int = 0
    parts: int = 1
    apply: Callable[[Step, Iterator[Chunk]], Iterator[tuple[Keys, Batch]]] = _in_turn
    read: Callable[[list[str]], Iterator[Iterator[Block]]] | None = None
    _widened: dict[str, np.dtype[np.generic]] = field(default_factory=dict)

    def chunks(
        self, stages: tuple[Stage, ...], key: np.uint64, shuffled: bool = False
    ) -> Iterator[Chunk]:
        if not stages:
            return map(self._steady, self._parsed(key, shuffled))
        stage, before = stages[-1], stages[:-1]
        if isinstance(stage, Repeat):
            return self._repeated(stage.times, partial(self.chunks, before, shuffled=shuffled), key)
        if isinstance(stage, Shuffle):
            own = keys.key_of("buffer", int(key), len(stages), self.part)
            return _shuffled(self.chunks(before, key, True), stage.buffer, own)
        results = self.apply(stage.step, rebatched(self.chunks(before, key, shuffled), 256))
        kept = ((np.flatnonzero(batch.pop(KEEP)), Chunk(batch, own)) for own, batch in results)  # type: ignore[arg-type]
        return (chunk.take(rows) for rows, chunk in kept if len(rows))

    def _repeated(
        self, times: int | None, one_pass: Callable[[np.uint64], Iterator[Chunk]], key: np.uint64
    ) -> Iterator[Chunk]:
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

    def _files(self, key: np.uint64, shuffled: bool) -> tuple[list[int], bool]:
        """This part's files, and whether it shares them with all other parts."""
        numbers = list(range(len(self.paths)))
        shared = self.parts > 1 and len(numbers) < self.parts
        if self.parts > 1 and not shared:  # the largest first, each to the part that has least
            sizes = [os.path.getsize(path) if os.path.exists(path) else 0 for path in self.paths]
            loads, mine = [(0, part) for part in range(self.parts)], []
            for number in sorted(numbers, key=lambda number: -sizes[number]):
                load, part = loads[0]
                heapq.heapreplace(loads, (load + sizes[number] + 1, part))
                mine += [number] * (part == self.part)
            numbers = sorted(mine)
        if shuffled:
            numbers = [numbers[n] for n in keys.permute(key, len(numbers), np.arange(len(numbers)))]
        return numbers, shared

    def _parsed(self, key: np.uint64, shuffled: bool) -> Iterator[Chunk]:
        numbers, shared = self._files(key, shuffled)
        paths = [self.paths[number] for number in numbers]

        def jobs() -> Iterator[Callable[[], Chunk]]:
            files = self.read(paths) if self.read else map(self.streamed.blocks, paths)
            for number, blocks in zip(numbers, files, strict=True):
                row = 0
                for turn, block in enumerate(blocks, number):
                    slot, slots = (
                        ((self.part + turn) % self.parts, self.parts) if shared else (0, 1)
                    )
                    rows = slice(block.count * slot // slots, block.count * (slot + 1) // slots)
                    if rows.stop > rows.start:
                        yield partial(self._chunk, block, rows, number, row, key)
                    row += block.count

        if self.streamed.python:
            return (job() for job in jobs())
        return self.crew.ahead(self.crew.behind(jobs()), self.crew.size + 1)

    def _chunk(self, block: Block, rows: slice, number: int, first: int, key: np.uint64) -> Chunk:
        path, inside = self.paths[number], np.arange(first + rows.start, first + rows.stop)
        names = {"_file": path, "_segment": path, "_stem": stem(path)}
        batch: Batch = {name: objects([text]).repeat(len(inside)) for name, text in names.items()}
        batch |= {"_row": inside, **block.parse(rows)}
        return Chunk(batch, keys.derive(keys.key_of("rows", int(key), number), inside))

    def _steady(self, chunk: Chunk) -> Chunk:
        """Once a field of ints has shown a float, it stays floats, and the user is told."""
        path, row = (as_array(chunk.batch[name][0:1])[0] for name in ("_file", "_row"))
        for name, known in self.streamed.fields.items():
            values, found = chunk.batch[name], field_of(chunk.batch[name][0:1])
            flat = values.values if isinstance(values, Ragged) else values
            dtype = self._widened.get(name, known.dtype)
            if (
                dtype.kind not in "biuf"
                or not isinstance(flat, np.ndarray)
                or flat.dtype == dtype
                or found.dtype == dtype
            ):
                continue
            if flat.size and (
                flat.dtype.kind not in "biuf" or len(found.shape) != len(known.shape)
            ):
                message = (
                    f"expected {known} as in the first rows, found {field_of(values)} from "
                    "about here."
                )
                raise DataError(
                    f"{message} Give it one type.",
                    path,
                    name,
                    int(row),
                )
            if flat.size and (wider := np.promote_types(dtype, flat.dtype)) != dtype:
                self._widened[name] = dtype = wider
                log.warning(
                    "%s: the field %r was %s, and is %s from here on.",
                    path,
                    name,
                    known.dtype,
                    wider,
                )
            converted: Values = flat.astype(dtype)
            chunk.batch[name] = (
                Ragged(converted, values.offsets) if isinstance(values, Ragged) else converted
            )
        return chunk


def _shuffled(chunks: Iterator[Chunk], buffer: int, key: np.uint64) -> Iterator[Chunk]:
    """As many new rows as the buffer holds join it, and half of them all leave at random."""
    pool: list[Chunk] = []
    for turn, chunk in enumerate(chain(rebatched(chunks, max(buffer, 16)), [None])):
        pool += [] if chunk is None else [chunk]
        size = sum(map(len, pool))
        if size > (0 if chunk is None else buffer):
            whole, order = (
                joined(pool),
                keys.permute(keys.key_of(int(key), turn), size, np.arange(size)),
            )
            staying = 0 if chunk is None else buffer
            pool = [whole.take(order[:staying])] if staying else []
            for start in range(staying, size, 4096):
                yield whole.take(order[start : start + 4096])
            del whole
