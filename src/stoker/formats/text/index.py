"""One pass over a text file: where its records start, and what its columns hold."""

import hashlib
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch.values import Values
from stoker.errors import DataError
from stoker.formats import arrow
from stoker.formats.options import Options
from stoker.formats.text.records import Dialect, Records, blocks
from stoker.runtime.threads import current_pool
from stoker.storage import cache
from stoker.storage.files import File

_VERSION = 2
_WORTH_CACHING = 1 << 16

Columns = dict[str, arrow.ColumnType]
ParsedBlock = dict[str, tuple[arrow.ColumnType, Values | None]]


@dataclass
class Index:
    """`starts` has, for each block, the offset in it of each record, and then the block's size."""

    starts: Ints
    counts: list[int]  # of records, by block
    offsets: list[int]  # of blocks in the decoded text
    columns: Columns
    in_place: bool  # whether that text is the file itself
    parsed: list[ParsedBlock] = field(default_factory=list)  # by block, if values were kept


def merged(first: Columns, second: Columns, clash: arrow.ColumnType) -> Columns:
    """A column that one side lacks is missing there."""
    return {
        name: arrow.widen(first.get(name, arrow.NOTHING), second.get(name, arrow.NOTHING), clash)
        for name in first | second
    }


def scan(dialect: Dialect, options: Options, keep: bool, store: Callable[[Array], None]) -> Index:
    """`store` gets each block's text if that is not the file's own. `keep` keeps the values too."""
    text = dialect.decoded()
    wanted = dict.fromkeys(options.fields) if options.fields else None
    index = Index(starts=ints([]), counts=[], offsets=[], columns={}, in_place=True)
    starts = [index.starts]

    def survey(records: Records) -> tuple[Records, ParsedBlock]:
        parsed: ParsedBlock = {}
        for name, column in dialect.columns(records, wanted).items():
            seen = arrow.seen(column)
            plain = keep and seen.field().kind != "object"
            parsed[name] = seen, arrow.values_of(column, seen.field(ragged=True)) if plain else None
        return records, parsed

    with current_pool() as pool:
        surveys = (partial(survey, records) for records in blocks(text, dialect))
        for records, parsed in pool.prefetch(surveys, pool.size):
            columns = {name: seen for name, (seen, _) in parsed.items()}
            if index.counts:
                columns = merged(index.columns, columns, dialect.clash)
            index.columns = columns
            index.counts.append(len(records))
            index.offsets.append(records.offset)
            starts += [records.starts, ints([len(records.text)])]
            if keep:
                index.parsed.append(parsed)
            if text.changed:
                store(records.text)
    index.starts = np.concatenate(starts)
    index.in_place = not text.changed
    return index


def cached(file: File, options: Options, make: Callable[[], Index]) -> Index:
    """The index of a plain file, from the cache folder if it is there."""
    if file.size < _WORTH_CACHING:
        return make()
    stamp = _VERSION, file.identity, options.fields, options.extra
    key = hashlib.blake2b(ascii(stamp).encode(), digest_size=16).hexdigest()
    made: Index | None = None
    scanning = False

    def build(new_spool: cache.NewSpool) -> dict[str, Any]:
        nonlocal made, scanning
        scanning = True
        made = make()
        scanning = False
        new_spool().write(made.starts)
        return _notes_of(made)

    try:
        entry = cache.get(key, f"The line index of {file.path}", build)
    except DataError:
        if scanning:  # the fault is the file's
            raise
        entry = None  # without a cache folder, the file is indexed each time
    return made or (make() if entry is None else _index_in(entry))


def _notes_of(index: Index) -> dict[str, Any]:
    columns = [
        (name, None if seen.dtype is None else seen.dtype.str, *astuple(seen)[1:])
        for name, seen in index.columns.items()
    ]
    return {
        "counts": index.counts,
        "offsets": index.offsets,
        "columns": columns,
        "in_place": index.in_place,
    }


def _index_in(entry: cache.Entry) -> Index:
    starts, notes = entry.arrays[0].view(np.int64).copy(), entry.notes
    columns = {
        name: arrow.ColumnType(dtype and np.dtype(dtype), tuple(shape), *rest)
        for name, dtype, shape, *rest in notes["columns"]
    }
    return Index(starts, notes["counts"], notes["offsets"], columns, notes["in_place"])
