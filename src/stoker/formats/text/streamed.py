"""Text files as a stream. Its fields are those of the first rows, since no more is known."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from stoker.batch.field import Field
from stoker.batch.values import Batch
from stoker.errors import DataError, no_such_field
from stoker.formats.columns import arrow
from stoker.formats.options import Options
from stoker.formats.text.index import Columns, merged
from stoker.formats.text.records import ColumnRequest, Dialect, Records, no_records, record_chunks
from stoker.sources.stream_source import Block, StreamSource
from stoker.storage.paths import Paths

_SAMPLE_CHUNKS = 16  # chunks that are looked at, at most, to learn the fields


def streamed(paths: Paths, options: Options, dialect_of: Callable[[str], Dialect]) -> StreamSource:
    """Open text files as a stream, whose fields are inferred from the first chunks."""
    names = dict.fromkeys(options.fields) if options.fields else None
    columns, dialect, records = _sample(paths, dialect_of, names)
    if names and dialect.header is None:
        _check_spelling(columns, dialect, records)
    known = {}
    for name, seen in columns.items():
        if seen.is_nothing and dialect.header is not None:
            seen = replace(seen, dtype=np.dtype(float))  # empty cells are missing numbers
        if name not in dialect.hidden or names:
            known[name] = replace(seen, shape=(None, *seen.shape[1:])) if seen.shape else seen
    fields = {
        name: seen.field().with_measured_size(len(records.text), len(records))
        for name, seen in known.items()
    }
    return StreamSource(fields, partial(_blocks, dialect_of, known, fields, bool(names)))


def _sample(
    paths: Paths, dialect_of: Callable[[str], Dialect], names: ColumnRequest | None
) -> tuple[Columns, Dialect, Records]:
    """What the first chunks show of each column, and the last one that had to be read."""
    columns: Columns | None = None
    everything = (
        (d, chunk) for d in map(dialect_of, paths) for chunk in record_chunks(d.decoded(), d)
    )
    samples = islice(everything, _SAMPLE_CHUNKS)
    for dialect, records in samples:
        parsed = dialect.columns(records, names)
        found = {name: arrow.seen(column) for name, column in parsed.items()}
        columns = found if columns is None else merged(columns, found, dialect.clash)
        if all(seen.dtype is not None for seen in columns.values()):
            break
    if columns is None:
        raise no_records(paths[0])
    if dialect.marks.delimiter:
        columns = _widened(columns, samples)
    return columns, dialect, records


def _widened(columns: Columns, samples: Iterator[tuple[Dialect, Records]]) -> Columns:
    """The types after more chunks. Cells have no type, so one `007` makes text of their column."""
    with suppress(DataError):  # which is raised again when that chunk's turn comes
        while numbers := [name for name, seen in columns.items() if seen.kind != "text"]:
            if (sample := next(samples, None)) is None:
                break
            dialect, records = sample
            for name, column in dialect.columns(records, dict.fromkeys(numbers)).items():
                columns[name] = arrow.widen(columns[name], arrow.seen(column), dialect.clash)
    return columns


def _check_spelling(columns: Columns, dialect: Dialect, records: Records) -> None:
    """Refuse chosen fields that look like typos. Any other may first appear in later rows."""
    present = dialect.columns(records, None)
    empty = [name for name, seen in columns.items() if seen.is_nothing]
    for name in empty:
        if name not in present and (len(empty) == len(columns) or get_close_matches(name, present)):
            raise no_such_field(name, present, dialect.path)


def _blocks(
    dialect_of: Callable[[str], Dialect],
    known: Columns,
    fields: dict[str, Field],
    chosen: bool,
    path: str,
) -> Iterator[Block]:
    dialect = dialect_of(path)
    # Text and objects are asked for as such. Numbers may turn out to need a wider type.
    kinds = ("object", "text") if dialect.header else ("object",)
    exact: ColumnRequest = {name: field for name, field in fields.items() if field.kind in kinds}

    def parse(chunk: Records, rows: slice) -> Batch:
        records, batch = chunk[rows], {}
        columns = dialect.columns(records, dict.fromkeys(fields) if chosen else None)
        for name in columns.keys() - fields.keys():
            if name not in dialect.hidden or arrow.seen(columns[name]).dtype is not None:
                raise _new_field_error(records, name, columns[name])
        if dialect.header and (lacking := fields.keys() - columns.keys()):
            raise no_such_field(min(lacking), columns, path)
        if exact:
            columns |= dialect.columns(records, exact)
        for name, field in fields.items():
            column = columns.get(name, pa.nulls(len(records)))
            wide = arrow.widen(known[name], arrow.seen(column), dialect.clash).field()
            if wide.dtype.hasobject and wide != field:
                if wide.kind == "object" or not field.dtype.hasobject:
                    raise _type_error(dialect, records, name, known[name])
                column = dialect.columns(records, {name: wide})[name]
            batch[name] = arrow.values_of(column, wide)
        return batch

    for records in record_chunks(dialect.decoded(), dialect):
        yield Block(len(records), partial(parse, records))


def _new_field_error(records: Records, name: str, column: arrow.ArrowColumn) -> DataError:
    """Make the error for a field that the first rows did not have."""
    position = next((n for n, item in enumerate(arrow.items_of(column)) if item is not None), 0)
    message = "the first rows lack this field, and a stream cannot look ahead."
    return records.error(position, f"{message} Name all that you want in fields=[...].", name)


def _type_error(
    dialect: Dialect, records: Records, name: str, known: arrow.ColumnType
) -> DataError:
    """Make the error for the first value that does not fit the type of the first rows."""
    field = known.field()

    def clashes(count: int) -> bool:
        seen = arrow.seen(dialect.columns(records[: count + 1], {name: None})[name])
        wide = arrow.widen(known, seen, dialect.clash).field()
        return (wide.kind, len(wide.shape)) != (field.kind, len(field.shape))

    position = min(bisect_left(range(len(records)), True, key=clashes), len(records) - 1)
    [item] = arrow.items_of(dialect.columns(records[position : position + 1], {name: None})[name])
    problem = f"expected {field} as in the first rows, found {item!r:.60}."
    option = (
        f"pass text=[{name!r}] to keep words and leading zeros, " if dialect.marks.delimiter else ""
    )
    remedy = f"Mend it, {option}or use stoker.open, which looks at all rows first."
    return records.error(position, f"{problem} {remedy}", name)
