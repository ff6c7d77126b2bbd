"""The source for columns that are decoded a chunk of rows at a time: Parquet and all text."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from stoker.arrays import Ints, groups
from stoker.batch.box import Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, Values, merge, private, size_of, take
from stoker.formats.columns import arrow
from stoker.runtime.kept import Kept
from stoker.runtime.once import Once, PerProcess
from stoker.runtime.threads import parallel_map
from stoker.sources.chunked_values import ChunkedValues
from stoker.sources.source import Source


@dataclass
class _DecodedColumn:
    """The chunks that have been decoded, by number, and once that is all of them, their union."""

    chunks: dict[int, Values] = field(default_factory=dict)
    whole: Once[ChunkedValues | None] = field(default_factory=Once)

    def join(self) -> ChunkedValues | None:
        return ChunkedValues.of([self.chunks[number] for number in sorted(self.chunks)])


class ChunkedColumns(Source):
    """Keeps the columns that fit the budget as their chunks are decoded, and decodes the rest anew.

    A format gives `decode_chunk` and `decode_rows`. `stored` are the fields that those return, and
    `edges` has the first row of each chunk, and the end.
    """

    def __init__(
        self, stored: dict[str, Field], edges: Ints, never_kept: Collection[str] = ()
    ) -> None:
        self.stored = stored
        self.edges = edges
        self.kept = {
            name: Kept[_DecodedColumn](each.size * int(edges[-1]), allowed=name not in never_kept)
            for name, each in stored.items()
        }
        self._chunks_with_rows = np.count_nonzero(np.diff(edges))
        self._locks = PerProcess[dict[int, threading.Lock]](dict)  # by chunk

    def decode_chunk(self, chunk: int, names: list[str]) -> Batch:
        """Decode all rows of one chunk."""
        raise NotImplementedError

    def decode_rows(self, rows: Ints, names: list[str]) -> Batch:
        """Decode any rows, at least one, of columns that are not kept."""
        raise NotImplementedError

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch = self.read_whole_rows(rows, wanted)
        return {name: box.cut(batch[name]) for name, box in wanted.items()}

    def read_whole_rows(self, rows: Ints, names: Collection[str]) -> Batch:
        """Return whole rows of some columns, each column in the quickest way that it allows."""
        if not len(rows):
            return {name: arrow.values_of(pa.nulls(0), self.stored[name]) for name in names}
        batch = {name: whole.take(rows) for name in names if (whole := self._whole(name))}
        if kept := [name for name in names if name not in batch and self.kept[name].reserve()]:
            batch |= self.read_by_chunk(rows, kept, self._take_kept)
        if others := [name for name in names if name not in batch]:
            batch |= self.decode_rows(rows, others)
        return batch

    def read_by_chunk(
        self, rows: Ints, names: list[str], read: Callable[[int, Ints, list[str]], Batch]
    ) -> Batch:
        """Call `read` with each chunk and its rows, which count from its start, and merge those."""
        by_chunk = list(groups(self.chunks_of(rows)))

        def read_one(group: tuple[int, Ints]) -> Batch:
            chunk, positions = group
            return read(chunk, rows[positions] - self.edges[chunk], names)

        if all(map(self.is_decoded, names)):  # then threads would only take turns at the GIL
            found = list(map(read_one, by_chunk))
        else:
            found = parallel_map(read_one, by_chunk, "Decoding")
        positions = [each for _, each in by_chunk]
        return {
            name: private(merge([each.pop(name) for each in found], positions), self.stored[name])
            for name in names
        }

    def chunks_of(self, rows: Ints) -> Ints:
        """Return the number of each row's chunk."""
        return np.searchsorted(self.edges, rows, "right") - 1

    def is_decoded(self, name: str) -> bool:
        """Whether all chunks of a column are in memory."""
        column = self.kept[name].peek()
        return column is not None and len(column.chunks) == self._chunks_with_rows

    def keep(self, name: str, chunk: int, values: Values) -> None:
        """Store a decoded chunk, if its column is kept."""
        if column := self.kept[name].get(_DecodedColumn):
            column.chunks[chunk] = values
            self.kept[name].count(size_of(values))

    def _whole(self, name: str) -> ChunkedValues | None:
        """Return a decoded column, if its rows can be gathered with no Python for each chunk."""
        column = self.kept[name].peek()
        if column is None or len(column.chunks) < self._chunks_with_rows:
            return None
        return column.whole.get(column.join)

    def _take_kept(self, chunk: int, rows: Ints, names: list[str]) -> Batch:
        found = self._in_memory(chunk, names)
        if len(found) < len(names):
            # Threads that need the same chunk take turns, so that it is decoded once.
            with self._locks.get().setdefault(chunk, threading.Lock()):
                found = self._in_memory(chunk, names)
                if missing := [name for name in names if name not in found]:
                    found |= self.decode_chunk(chunk, missing)
                for name in missing:
                    self.keep(name, chunk, found[name])
        return {name: take(found[name], rows) for name in names}

    def _in_memory(self, chunk: int, names: list[str]) -> Batch:
        found = {}
        for name in names:
            if (column := self.kept[name].peek()) and chunk in column.chunks:
                found[name] = column.chunks[chunk]
        return found
