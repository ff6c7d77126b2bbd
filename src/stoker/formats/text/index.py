"""One pass over a text file: where its records start, and what its columns hold."""

import hashlib
import os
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
from stoker.storage import cache, crew

_VERSION = 1
_WORTH_CACHING = 1 << 16

Columns = dict[str, arrow.Seen]
Parsed = dict[str, tuple[arrow.Seen, Values | None]]


@dataclass
class Index:
    """`starts` has, for each block, the offset in it of each record, and then the block's size."""

    starts: Ints
    counts: list[int]  # of records, by block
    offsets: list[int]  # of blocks in the decoded text
    columns: Columns
    in_place: bool  # whether that text is the file itself
    parsed: list[Parsed] = field(default_factory=list)


def merged(first: Columns, second: Columns, clash: arrow.Seen) -> Columns:
    """A column that one side lacks is missing there."""
    names = first | second
    return {
        n: arrow.widen(first.get(n, arrow.NOTHING), second.get(n, arrow.NOTHING), clash)
        for n in names
    }


def scan(dialect: Dialect, options: Options, keep: bool, store: Callable[[Array], None]) -> Index:
    """`store` gets each block's text if that is not the file's own. `keep` keeps the values too."""
    text, index, starts = dialect.decoded(), Index(ints([]), [], [], {}, True), []
    wanted: Any = options.fields and dict.fromkeys(options.fields)

    def survey(records: Records) -> tuple[Records, Parsed]:
        parsed: Parsed = {}
        for name, column in dialect.columns(records, wanted).items():
            seen = arrow.seen(column)
            plain = keep and seen.field().kind != "object"
            parsed[name] = seen, arrow.values_of(column, seen.field(ragged=True)) if plain else None
        return records, parsed

    with crew.at_hand() as threads:
        for records, parsed in threads.ahead(
            (partial(survey, r) for r in blocks(text, dialect)), threads.size
        ):
            columns = {name: seen for name, (seen, _) in parsed.items()}
            index.columns = (
                merged(index.columns, columns, dialect.clash) if index.counts else columns
            )
            index.counts.append(len(records))
            index.offsets.append(records.offset)
            index.parsed += [parsed] * keep
            starts += [records.starts, ints([len(records.text)])]
            if text.changed:
                store(records.text)
    index.starts, index.in_place = np.concatenate([index.starts, *starts]), not text.changed
    return index


def cached(path: str, options: Options, make: Callable[[], Index]) -> Index:
    """The index of a plain file, from the cache folder if it is there."""
    status, made = os.stat(path), list[Index | None]()
    if status.st_size < _WORTH_CACHING:
        return make()
    stamp = (
        _VERSION,
        path,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
        options.fields,
        options.extra,
    )

    def build(new_spool: cache.NewSpool) -> dict[str, Any]:
        made.append(None)
        made[0] = index = make()
        new_spool().write(index.starts)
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

    entry = None
    try:
        entry = cache.get(
            hashlib.blake2b(ascii(stamp).encode(), digest_size=16).hexdigest(),
            f"The line index of {path}",
            build,
        )
    except DataError:  # without a cache folder, the file is indexed each time
        if made == [None]:
            raise
    if made or entry is None:
        return (made[0] if made else None) or make()
    notes = entry.notes
    columns = {
        name: arrow.Seen(dtype and np.dtype(dtype), tuple(shape), *rest)
        for name, dtype, shape, *rest in notes["columns"]
    }
    return Index(
        entry.arrays[0].view(np.int64).copy(),
        notes["counts"],
        notes["offsets"],
        columns,
        notes["in_place"],
    )
