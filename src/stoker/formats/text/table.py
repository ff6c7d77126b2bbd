"""Text files as a table: any rows are found by the index, gathered, and parsed together."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from stoker.arrays import Array, Ints, groups, ints, offsets_of, slices
from stoker.batch.box import Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, Blobs, Ragged, Values, concatenate, merge, size_of, take
from stoker.codecs import compression
from stoker.errors import DataError, no_such_field
from stoker.formats.columns import arrow
from stoker.formats.options import Options
from stoker.formats.text import index as indexing
from stoker.formats.text.records import Dialect, Records, blocks, no_records, split
from stoker.runtime import budget
from stoker.runtime.block_cache import BlockCache
from stoker.runtime.once import Once
from stoker.runtime.progress import progress
from stoker.runtime.threads import parallel_map
from stoker.sources.blobs import read_blobs
from stoker.sources.chunked_values import KeptColumns
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File, Files
from stoker.storage.paths import Paths
from stoker.storage.spool import Spool

_SLICE = 1 << 20  # bytes of text that a thread parses at a time


@dataclass(frozen=True)
class _SpooledText:
    """The text of the files that are not read in place, and where each block is in it."""

    text: Array
    offsets: Ints


class _TextSpooler:
    """Collects decoded blocks from several files at once."""

    def __init__(self, paths: Paths) -> None:
        others = " and the other files" if len(paths) > 1 else ""
        self._spool, self._lock = Spool(f"The decoded text of {paths[0]}{others}"), threading.Lock()
        self._offsets: list[list[int]] = [[] for _ in range(len(paths))]

    def add(self, number: int, text: Array) -> None:
        with self._lock:
            self._offsets[number].append(self._spool.size)
            self._spool.write(text)

    def holds(self, number: int, index: indexing.Index) -> bool:
        """Whether it has all blocks of a file."""
        return len(self._offsets[number]) == len(index.counts)

    def finish(self, counts: list[int]) -> _SpooledText:
        """`counts` are the blocks of each file. Those that are read in place get offset 0."""
        by_file = (own or [0] * count for own, count in zip(self._offsets, counts, strict=True))
        return _SpooledText(self._spool.finish(), ints([at for own in by_file for at in own]))


class _ScannedValues:
    """Holds what indexing has parsed anyway, until the fields are known or the budget is full."""

    def __init__(self, files: int) -> None:
        self.by_file: list[list[Batch]] = [[] for _ in range(files)]
        self._reservation: budget.Reservation | None = budget.Reservation()

    def add(self, number: int, values: Batch) -> None:
        reservation = self._reservation
        if reservation is not None and reservation.grow(sum(map(size_of, values.values()))):
            self.by_file[number].append(values)
        else:
            self.release()

    def release(self) -> list[list[Batch]]:
        held, self.by_file, self._reservation = self.by_file, [[] for _ in self.by_file], None
        return held


class TextTable(Source):
    """Random access to text files. Opening parses each file, unless its index is cached.

    Parsed columns are kept if they fit the memory budget. Otherwise the rows of each batch are
    found through the index and parsed again.
    """

    def __init__(
        self, paths: Paths, options: Options, dialect_of: Callable[[str], Dialect]
    ) -> None:
        self._paths, self._files = paths, Files([File(path) for path in paths])
        for file in self._files.files:
            file.head(0)  # so that `check` knows the bytes that are indexed
        self._dialects = [dialect_of(path) for path in paths]
        store, scanned = _TextSpooler(paths), _ScannedValues(len(paths))
        indexes = self._index(options, store, scanned)
        self._infer_fields(indexes, options)
        self.segments = Segments.of(paths, [sum(index.counts) for index in indexes])
        self._block_counts = [len(index.counts) for index in indexes]
        self._block_files = np.repeat(np.arange(len(paths)), self._block_counts)
        self._block_rows = offsets_of([count for index in indexes for count in index.counts])
        self._block_offsets = ints([offset for index in indexes for offset in index.offsets])
        self._starts = np.concatenate([index.starts for index in indexes])
        self._in_place = np.array([index.in_place for index in indexes])

        # Python objects are parsed for each batch, since the caller may change them.
        plain = {name: field for name, field in self.fields.items() if field.kind != "object"}
        sizes = {name: field.size * self.segments.length for name, field in plain.items()}
        self._cache = BlockCache[Values](sizes, size_of)
        self._cache_scanned(scanned.release())
        self._kept = KeptColumns(self._cache, len(self._block_files))
        self._decoded: Once[_SpooledText] = Once()  # a pickled copy decodes again if it must
        if len(plain) < len(self.fields) or not budget.fits(sum(map(self._cache.lacking, plain))):
            text_size = int(
                self._starts[self._block_rows[1:] + np.arange(len(self._block_files))].sum()
            )
            self.effort = 8 * text_size // max(self.segments.length, 1)
        if not all(self._is_parsed(name) for name in self.fields):
            if all(index.in_place or store.holds(n, index) for n, index in enumerate(indexes)):
                self._decoded.get(partial(store.finish, self._block_counts))

    def explain(self, name: str) -> str:
        if name in self._cache.sizes and self._cache.would_keep(name):
            return "parsed once, and kept"
        parser = "as Python objects" if self.fields[name].kind == "object" else "by Arrow"
        return f"found by a line index, and parsed {parser} a batch at a time"

    @property
    def is_downloaded_again(self) -> bool:
        is_parsed_again = not all(map(self._is_parsed, self.fields)) and self._in_place.any()
        return bool(is_parsed_again) and self._files.are_downloaded_again

    def contents(self) -> list[object]:
        return [*self._files.files]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        numbers = np.searchsorted(self._block_rows, rows, "right") - 1  # of each row's block
        batch = self._kept.take(rows, wanted)
        kept = [
            n for n in wanted if n not in batch and n in self._cache.sizes and self._cache.keeps(n)
        ]
        if kept and len(rows):
            batch |= self._read_cached(rows, numbers, kept)
        if fields := {name: self.fields[name] for name in wanted if name not in batch}:
            batch |= self._parse_in_slices(rows, numbers, fields)
        return {name: box.cut(batch[name]) for name, box in wanted.items()}

    def _read_cached(self, rows: Ints, numbers: Ints, names: list[str]) -> Batch:
        shares = list(groups(numbers))

        def read_share(share: tuple[int, Ints]) -> Batch:
            block, places = share
            parsed = self._cache.get(names, block, partial(self._parse_block, block))
            return {
                name: take(parsed[name], rows[places] - self._block_rows[block]) for name in names
            }

        if all(map(self._is_parsed, names)):
            parts = list(map(read_share, shares))
        else:
            parts = parallel_map(read_share, shares, "Parsing")
        places = [own for _, own in shares]
        return {name: merge([part[name] for part in parts], places) for name in names}

    def _is_parsed(self, name: str) -> bool:
        return len(self._cache.blocks(name)) == len(self._block_files)

    def _parse_block(self, block: int, names: list[str]) -> Batch:
        rows = np.arange(self._block_rows[block], self._block_rows[block + 1])
        return self._parse(rows, np.full_like(rows, block), {n: self.fields[n] for n in names})

    def _parse_in_slices(self, rows: Ints, numbers: Ints, fields: dict[str, Field]) -> Batch:
        if not len(rows):
            return {name: arrow.values_of(pa.nulls(0), field) for name, field in fields.items()}
        size = int(self._spans(rows, numbers)[1].sum())
        parts = slices(len(rows), len(rows) * _SLICE // max(size, 1))
        found = parallel_map(lambda part: self._parse(rows[part], numbers[part], fields), parts)
        return {name: concatenate([batch[name] for batch in found]) for name in fields}

    def _parse(self, rows: Ints, numbers: Ints, fields: dict[str, Field]) -> Batch:
        files = self._block_files[numbers]
        # JSON files are all written alike, so their lines can be parsed in one go.
        # Rows that are read in place must still be gathered apart from the others.
        kinds = files if self._dialects[0].marks.delimiter else ints(self._in_place[files])
        parts, places = [], []
        for _, picks in groups(kinds):
            dialect = self._dialects[files[picks[0]]]
            gathered = self._gather(rows[picks], numbers[picks])
            starts, ends, _ = split(text := gathered.values, dialect.marks)
            if dialect.marks.keeps_blank:  # so the line end after each row has made another
                firsts = np.searchsorted(starts, gathered.offsets[:-1])
                starts, ends = starts[firsts], ends[firsts]
            if len(starts) != len(picks):
                message = "the file has changed since it was indexed. Open it again."
                raise DataError(message, dialect.path)
            columns = dialect.columns(Records(text, starts, ends, dialect.path), dict(fields))
            parts.append({name: arrow.values_of(columns[name], fields[name]) for name in fields})
            places.append(picks)
        return {name: merge([part[name] for part in parts], places) for name in fields}

    def _spans(self, rows: Ints, numbers: Ints) -> tuple[Ints, Ints]:
        """Where each row starts in its block, and its size."""
        entries = rows + numbers  # each block before it has one entry more than it has rows
        starts = self._starts[entries]
        return starts, self._starts[entries + 1] - starts

    def _gather(self, rows: Ints, numbers: Ints) -> Blobs:
        """The text of some rows, with a line end after each. All are in place, or none is."""
        starts, sizes = self._spans(rows, numbers)
        files = self._block_files[numbers]
        if self._in_place[files[0]]:
            starts += self._block_offsets[numbers]
            return read_blobs(self._files, files, starts, sizes, b"\n")
        decoded = self._decoded.get(self._decode_again)
        starts += decoded.offsets[numbers]
        return read_blobs(decoded.text, files, starts, sizes, b"\n")

    def _decode_again(self) -> _SpooledText:
        """Decode the files that are not read in place, if indexing has not kept their text."""
        store = _TextSpooler(self._paths)

        def decode(number: int) -> None:
            for records in blocks(self._dialects[number].decoded(), self._dialects[number]):
                store.add(number, records.text)
            self._files.files[number].check()

        parallel_map(decode, np.flatnonzero(~self._in_place).tolist(), "Decoding")
        return store.finish(self._block_counts)

    def _index(
        self, options: Options, store: _TextSpooler, scanned: _ScannedValues
    ) -> list[indexing.Index]:
        files = self._files.files

        def scan(number: int) -> indexing.Index:
            file, stores = files[number], (partial(store.add, number), partial(scanned.add, number))
            make = partial(indexing.scan, self._dialects[number], options, *stores)
            # A compressed file has to be decoded in any case.
            found = (
                make()
                if compression.codec_of(file)
                else indexing.cached(file, self._dialects[number], options, make)
            )
            file.check()
            advance(file.size)
            return found

        largest_first = sorted(range(len(files)), key=lambda number: -files[number].size)
        with progress("Indexing", sum(file.size for file in files)) as advance:
            indexes = dict(zip(largest_first, parallel_map(scan, largest_first), strict=True))
        return [indexes[number] for number in range(len(files))]

    def _infer_fields(self, indexes: list[indexing.Index], options: Options) -> None:
        filled = [number for number, index in enumerate(indexes) if index.counts]
        if not filled:
            raise no_records(self._paths[0])
        first = self._dialects[filled[0]]
        widen = partial(indexing.merged, clash=first.clash)
        columns = reduce(widen, (indexes[number].columns for number in filled))
        if options.fields is None:
            _check_headers(first, self._dialects)
            unnamed = first.hidden & columns.keys()
            self.hidden = frozenset(name for name in unnamed if columns[name].dtype is None)
        for name, seen in columns.items():
            if seen.dtype is not None or seen.shape:
                continue
            if first.header is not None:  # empty cells are missing numbers
                columns[name] = replace(seen, dtype=np.dtype(float))
            elif options.fields:
                known = first.columns(next(blocks(first.decoded(), first)), None)
                if name not in known:
                    raise no_such_field(name, known, first.path)
        rows = sum(count for index in indexes for count in index.counts)
        self.fields = {}
        for name, seen in columns.items():
            size = sum(index.sizes.get(name, 0) for index in indexes)
            self.fields[name] = seen.field(name in options.ragged).with_measured_size(size, rows)

    def _cache_scanned(self, scanned: list[list[Batch]]) -> None:
        """Caches the blocks that indexing has parsed, where they serve as they are."""
        for first, count, own in zip(
            offsets_of(self._block_counts), self._block_counts, scanned, strict=False
        ):
            for block, batch in enumerate(own if len(own) == count else (), int(first)):
                for name in self._cache.sizes.keys() & batch.keys():
                    if (values := _as_field(batch.pop(name), self.fields[name])) is not None:
                        self._cache.put(name, block, values)


def _check_headers(first: Dialect, dialects: list[Dialect]) -> None:
    for dialect in dialects:
        if dialect.header and (odd := set(first.header or ()) ^ set(dialect.header)):
            message = f"only one of this file and {first.path} has this column."
            raise DataError(f"{message} Choose shared ones with fields=.", dialect.path, min(odd))


def _as_field(values: Values | None, field: Field) -> Values | None:
    """The values of one block in the form of the whole table's field, if they can take it."""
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
