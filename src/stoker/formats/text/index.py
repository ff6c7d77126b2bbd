"""One pass over a text file: where its records start, and what its columns hold."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np

from stoker.arrays import Ints, ints
from stoker.batch.values import Batch, size_of
from stoker.formats.columns import arrow
from stoker.formats.options import Options
from stoker.formats.text.records import ColumnRequest, Dialect, Records, record_chunks
from stoker.runtime.threads import current_pool
from stoker.storage import file_indexes
from stoker.storage.file_indexes import FileIndex
from stoker.storage.files import File

_VERSION = 6
_SAMPLE = 16  # Python objects of a chunk that are measured
# The index of a file with fewer bytes is not saved.
_SMALLEST_CACHED = 1 << 16

Columns = dict[str, arrow.ColumnType]


@dataclass
class Index:
    """Where the records of one text file are, and the types of its columns.

    `starts` has, for each chunk, the offset in it of each record, and then the chunk's size.
    """

    starts: Ints
    counts: list[int]  # of records, by chunk
    offsets: list[int]  # of chunks in the decoded text
    columns: Columns
    sizes: dict[str, int]  # the bytes of each column, once parsed
    in_place: bool  # whether that text is the file itself


@dataclass(frozen=True)
class ScannedChunk:
    """The types, sizes and values of one chunk's columns. `values` omits Python objects."""

    records: Records
    columns: Columns
    sizes: dict[str, int]
    values: Batch


def merged(first: Columns, second: Columns, clash: arrow.ColumnType) -> Columns:
    """Combine the column types of two sets of rows. A column that one lacks has missing values."""
    return {
        name: arrow.widen(first.get(name, arrow.NOTHING), second.get(name, arrow.NOTHING), clash)
        for name in first | second
    }


def scan(dialect: Dialect, options: Options, store: Callable[[ScannedChunk, bool], None]) -> Index:
    """Parse a whole file and return its index.

    `store` gets each chunk, and whether the decoded text is by now known to differ from the file.
    """
    text = dialect.decoded(limited=True)
    wanted = dict.fromkeys(options.fields) if options.fields else None
    index = Index(starts=ints([]), counts=[], offsets=[], columns={}, sizes={}, in_place=True)
    starts = [index.starts]
    with current_pool() as pool:
        jobs = (
            partial(_scan_chunk, dialect, wanted, records)
            for records in record_chunks(text, dialect)
        )
        for scanned in pool.prefetch(jobs, pool.size):
            records, before = scanned.records, index.columns if index.counts else scanned.columns
            index.columns = merged(before, scanned.columns, dialect.clash)
            index.counts.append(len(records))
            index.offsets.append(records.offset)
            starts += [records.starts, ints([len(records.text)])]
            for name, size in scanned.sizes.items():
                index.sizes[name] = index.sizes.get(name, 0) + size
            store(scanned, text.changed)
    index.starts, index.in_place = np.concatenate(starts), not text.changed
    return index


def _scan_chunk(dialect: Dialect, wanted: ColumnRequest | None, records: Records) -> ScannedChunk:
    scanned = ScannedChunk(records, {}, {}, {})
    for name, column in dialect.columns(records, wanted).items():
        scanned.columns[name] = seen = arrow.seen(column)
        if (field := seen.field(ragged=True)).kind == "object":
            sample = arrow.values_of(column[:_SAMPLE], field)
            scanned.sizes[name] = size_of(sample) * len(column) // len(sample)
        else:
            scanned.values[name] = arrow.values_of(column, field)
            scanned.sizes[name] = size_of(scanned.values[name])
    return scanned


def cached(file: File, dialect: Dialect, options: Options, make: Callable[[], Index]) -> Index:
    """Load an uncompressed file's index from the cache folder, or `make` and save it."""
    if file.size < _SMALLEST_CACHED:
        return make()
    recipe = _VERSION, type(dialect).__name__, options.fields, options.group, options.extra
    return _unpack(file_indexes.saved(file, "The line index", lambda: _pack(make()), recipe))


def _pack(index: Index) -> FileIndex:
    columns = [
        (name, None if seen.dtype is None else seen.dtype.str, *astuple(seen)[1:])
        for name, seen in index.columns.items()
    ]
    notes = index.counts, index.offsets, columns, index.sizes, index.in_place
    return FileIndex([index.starts], notes)


def _unpack(saved: FileIndex) -> Index:
    counts, offsets, columns, sizes, in_place = saved.notes
    types = {
        name: arrow.ColumnType(dtype and np.dtype(dtype), tuple(shape), *rest)
        for name, dtype, shape, *rest in columns
    }
    return Index(saved.arrays[0], counts, offsets, types, sizes, in_place)
