"""Text files as a table: any rows are found by the index, gathered, and parsed together."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from stoker.arrays import Ints, groups, ints, slices
from stoker.batch.field import Field
from stoker.batch.values import Batch, Blobs, Ragged, Values, concatenate, merge, size_of
from stoker.codecs import compression
from stoker.errors import DataError, no_such_field
from stoker.formats.columns import arrow
from stoker.formats.columns.chunked import ChunkedColumns
from stoker.formats.options import Options, check_same_columns
from stoker.formats.text import index as indexing
from stoker.formats.text.indexed_text import IndexedText, TextSpooler
from stoker.formats.text.records import Dialect, Records, no_records, record_chunks, split
from stoker.runtime import budget
from stoker.runtime.progress import progress
from stoker.runtime.threads import parallel_map
from stoker.sources.segments import Segments
from stoker.storage.file_sets import Files
from stoker.storage.files import File
from stoker.storage.paths import Paths

_BYTES_PER_TASK = 1 << 20  # bytes of text that a thread parses at a time


class _Scanned:
    """Holds what indexing has parsed anyway, until the fields are known or the budget is full.

    Decoded text is spooled only once it is clear that the values will not do.
    """

    def __init__(self, files: Files) -> None:
        self.by_file: list[list[Batch]] = [[] for _ in files.files]
        self.spooler = TextSpooler(files)
        self._reservation: budget.Reservation | None = budget.Reservation()
        self._needs_text = False

    def add(self, number: int, chunk: indexing.ScannedChunk, is_decoded: bool) -> None:
        reservation, values = self._reservation, chunk.values
        if reservation is not None and reservation.grow(sum(map(size_of, values.values()))):
            self.by_file[number].append(values)
        else:
            self.release()
        if self._reservation is None or len(values) < len(chunk.columns):
            self._needs_text = True
        if self._needs_text and is_decoded:
            self.spooler.add(number, chunk.records.text)

    def release(self) -> list[list[Batch]]:
        held = self.by_file
        self.by_file = [[] for _ in self.by_file]
        self._reservation = None
        return held


class TextTable(ChunkedColumns):
    """Random access to text files. Opening parses each file, unless its index is cached."""

    def __init__(
        self, paths: Paths, options: Options, dialect_of: Callable[[str], Dialect]
    ) -> None:
        files = Files([File(path) for path in paths])
        for file in files.files:
            file.head(0)  # so that `check` knows the bytes that are indexed
        dialects = [dialect_of(path) for path in paths]
        scanned = _Scanned(files)
        indexes = _index_all(files.files, dialects, options, scanned)
        self.fields, self.hidden = _infer_fields(indexes, dialects, options)
        self.segments = Segments.of(paths, [sum(index.counts) for index in indexes])
        self._text = IndexedText(files, dialects, indexes)
        # Python objects are parsed for each batch, since the caller may change them.
        objects = [name for name, field in self.fields.items() if field.kind == "object"]
        super().__init__(self.fields, self._text.edges, never_kept=objects)
        self._keep_scanned(scanned.release())
        if not budget.fits(sum(kept.lacking() for kept in self.kept.values())):
            self.effort = 8 * self._text.size // max(self.segments.length, 1)
        if not all(map(self.is_decoded, self.fields)):
            self._text.adopt(scanned.spooler)

    def explain(self, name: str) -> str:
        if self.kept[name].would_fit():
            return "parsed once, and kept"
        form = " as Python objects" if self.fields[name].kind == "object" else ""
        return f"found by a line index, and parsed{form} a batch at a time"

    @property
    def is_downloaded_again(self) -> bool:
        if all(map(self.is_decoded, self.fields)) or not self._text.in_place.any():
            return False
        return self._text.files.are_downloaded_again

    def contents(self) -> list[object]:
        return [*self._text.files.files]

    def decode_chunk(self, chunk: int, names: list[str]) -> Batch:
        rows = np.arange(self.edges[chunk], self.edges[chunk + 1])
        return self._parse(rows, np.full_like(rows, chunk), names)

    def decode_rows(self, rows: Ints, names: list[str]) -> Batch:
        chunks = self.chunks_of(rows)
        _, sizes = self._text.locate(rows, chunks)
        tasks = slices(len(rows), len(rows) * _BYTES_PER_TASK // max(int(sizes.sum()), 1))
        found = parallel_map(lambda task: self._parse(rows[task], chunks[task], names), tasks)
        return {name: concatenate([batch[name] for batch in found]) for name in names}

    def _parse(self, rows: Ints, chunks: Ints, names: list[str]) -> Batch:
        text = self._text
        files = text.chunk_files[chunks]
        # JSON files are all written alike, so their lines can be parsed in one go.
        # Rows that are read in place must still be gathered apart from the others.
        kinds = files if text.dialects[0].marks.delimiter else ints(text.in_place[files])
        found, positions = [], []
        for _, alike in groups(kinds):
            dialect = text.dialects[files[alike[0]]]
            records = _records_of(text.gather(rows[alike], chunks[alike]), dialect)
            columns = dialect.columns(records, {name: self.fields[name] for name in names})
            found.append({n: arrow.values_of(columns[n], self.fields[n]) for n in names})
            positions.append(alike)
        return {name: merge([batch[name] for batch in found], positions) for name in names}

    def _keep_scanned(self, by_file: list[list[Batch]]) -> None:
        """Keep the chunks that indexing has parsed, where they serve as they are."""
        first = 0
        for batches, count in zip(by_file, self._text.chunk_counts, strict=True):
            for chunk, batch in enumerate(batches if len(batches) == count else (), first):
                for name, field in self.fields.items():
                    if (values := _as_field(batch.pop(name, None), field)) is not None:
                        self.keep(name, chunk, values)
            first += count


def _records_of(lines: Blobs, dialect: Dialect) -> Records:
    starts, ends, _ = split(lines.values, dialect.marks)
    if dialect.marks.keeps_blank:  # so the line end after each row has made another
        firsts = np.searchsorted(starts, lines.offsets[:-1])
        starts, ends = starts[firsts], ends[firsts]
    if len(starts) != len(lines):
        raise DataError("the file has changed since it was indexed. Open it again.", dialect.path)
    return Records(lines.values, starts, ends, dialect.path)


def _index_all(
    files: list[File], dialects: list[Dialect], options: Options, scanned: _Scanned
) -> list[indexing.Index]:
    def index_one(number: int) -> indexing.Index:
        file, dialect = files[number], dialects[number]
        scan = partial(indexing.scan, dialect, options, partial(scanned.add, number))
        if compression.codec_of(file):  # it has to be decoded in any case
            index = scan()
        else:
            index = indexing.cached(file, dialect, options, scan)
        file.check()
        advance(file.size)
        return index

    largest_first = sorted(range(len(files)), key=lambda number: -files[number].size)
    with progress("Indexing", sum(file.size for file in files)) as advance:
        indexes = dict(zip(largest_first, parallel_map(index_one, largest_first), strict=True))
    return [indexes[number] for number in range(len(files))]


def _infer_fields(
    indexes: list[indexing.Index], dialects: list[Dialect], options: Options
) -> tuple[dict[str, Field], frozenset[str]]:
    """Return the fields that hold the rows of all files, and the names of the hidden ones."""
    filled = [number for number, index in enumerate(indexes) if index.counts]
    if not filled:
        raise no_records(dialects[0].path)
    first = dialects[filled[0]]
    widen = partial(indexing.merged, clash=first.clash)
    columns = reduce(widen, (indexes[number].columns for number in filled))
    hidden = frozenset[str]()
    if options.fields is None:
        for dialect in dialects:
            if dialect.header:
                check_same_columns(dialect.header, dialect.path, first.header or (), first.path)
        hidden = frozenset(n for n in first.hidden & columns.keys() if columns[n].dtype is None)
    rows = sum(sum(index.counts) for index in indexes)
    fields = {}
    for name, seen in columns.items():
        is_empty = seen.dtype is None and not seen.shape
        if is_empty and first.header is not None:  # empty cells are missing numbers
            seen = replace(seen, dtype=np.dtype(float))
        elif is_empty and options.fields:
            known = first.columns(next(record_chunks(first.decoded(), first)), None)
            if name not in known:
                raise no_such_field(name, known, first.path)
        size = sum(index.sizes.get(name, 0) for index in indexes)
        fields[name] = seen.field(name in options.ragged).with_measured_size(size, rows)
    return fields, hidden


def _as_field(values: Values | None, field: Field) -> Values | None:
    """The values of one chunk in the form of the whole table's field, if they can take it."""
    flat = values.values if isinstance(values, Ragged) and field.shape else values
    if flat is None or field.kind == "object":
        return None
    if field.kind == "text":
        return values if isinstance(flat, Ragged) or flat.dtype.hasobject else None
    if isinstance(flat, Ragged) or flat.dtype.hasobject or flat.shape[1:] != field.shape[1:]:
        return None
    flat = flat.astype(field.dtype, copy=False)
    if not isinstance(values, Ragged):
        return flat
    return Ragged(flat, values.offsets) if field.ragged else flat.reshape(len(values), *field.shape)
