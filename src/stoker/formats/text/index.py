"""One pass over a text file: where its records start, and what its columns hold."""

import hashlib
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch.values import Batch, size_of
from stoker.errors import DataError, shown
from stoker.formats.columns import arrow
from stoker.formats.options import Options
from stoker.formats.text.records import ColumnRequest, Dialect, Records, record_chunks
from stoker.runtime.threads import current_pool
from stoker.storage import cache
from stoker.storage.files import File

_VERSION = 5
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
class _ScannedChunk:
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


def scan(
    dialect: Dialect,
    options: Options,
    store_text: Callable[[Array], None],
    store_values: Callable[[Batch], None],
) -> Index:
    """Parse a whole file and return its index.

    `store_values` gets each chunk's values. `store_text` gets each chunk's text, from the point
    where the decoded text is known to differ from the file's bytes.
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
            store_values(scanned.values)
            if text.changed:
                store_text(records.text)
    index.starts, index.in_place = np.concatenate(starts), not text.changed
    return index


def _scan_chunk(dialect: Dialect, wanted: ColumnRequest | None, records: Records) -> _ScannedChunk:
    scanned = _ScannedChunk(records, {}, {}, {})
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
    # The key leaves out the file's version, so that a new index replaces the old one.
    stamp = (
        _VERSION,
        type(dialect).__name__,
        shown(file.path),
        options.fields,
        options.group,
        options.extra,
    )
    key = hashlib.blake2b(ascii(stamp).encode(), digest_size=16).hexdigest()
    made: Index | None = None
    scanning = False

    def build(new_spool: cache.NewSpool) -> dict[str, Any]:
        nonlocal made, scanning
        scanning = True
        made = make()
        scanning = False
        new_spool().write(made.starts)
        return _notes_of(made) | {"file": file.identity}

    try:
        entry = cache.get(
            key,
            f"The line index of {file.path}",
            build,
            lambda notes: notes["file"] == file.identity,
        )
    except DataError:
        if scanning:  # the fault is the file's
            raise
        entry = None  # without a cache folder, the file is indexed each time
    return made or (make() if entry is None else _index_from_entry(entry))


def _notes_of(index: Index) -> dict[str, Any]:
    columns = [
        (name, None if seen.dtype is None else seen.dtype.str, *astuple(seen)[1:])
        for name, seen in index.columns.items()
    ]
    return {
        "counts": index.counts,
        "offsets": index.offsets,
        "columns": columns,
        "sizes": index.sizes,
        "in_place": index.in_place,
    }


def _index_from_entry(entry: cache.Entry) -> Index:
    starts, notes = entry.arrays[0].view(np.int64).copy(), entry.notes
    columns = {
        name: arrow.ColumnType(dtype and np.dtype(dtype), tuple(shape), *rest)
        for name, dtype, shape, *rest in notes["columns"]
    }
    return Index(
        starts, notes["counts"], notes["offsets"], columns, notes["sizes"], notes["in_place"]
    )
