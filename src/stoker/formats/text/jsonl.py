"""JSON Lines, and JSON documents of records.

The values are those of `json`, which parses whatever `flat_records` and then Arrow leave to it.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from stoker import kernels
from stoker.arrays import Ints
from stoker.batch.field import Field
from stoker.errors import DataError, NoFastPath, listing
from stoker.formats.columns import arrow
from stoker.formats.options import Options
from stoker.formats.text import documents, flat_records
from stoker.formats.text.decoding import UTF, DecodedText, not_text
from stoker.formats.text.records import ColumnRequest, Dialect, Records, record_chunks
from stoker.formats.text.streamed import streamed
from stoker.formats.text.table import TextTable
from stoker.sources.source import Source
from stoker.sources.stream_source import StreamSource
from stoker.storage.files import File
from stoker.storage.paths import Paths

DEEPEST = 200
MOST_FIELDS = 1000  # if each record has under a hundredth of them


def open_source(paths: Paths, options: Options) -> Source:
    dialect_of = partial(JsonLines, options.extra.get("encoding"), options.group)
    table = TextTable(paths, options, dialect_of)
    if table.segments.length == 1:
        _refuse_wrapped_records(paths, options, dialect_of(paths[0]))
    return table


def open_stream(paths: Paths, options: Options) -> StreamSource:
    dialect_of = partial(JsonLines, options.extra.get("encoding"), options.group)
    stream = streamed(paths, options, dialect_of)
    if any(field.kind == "object" or field.shape for field in stream.fields.values()):
        _refuse_wrapped_records(paths, options, dialect_of(paths[0]))
    return stream


def _refuse_wrapped_records(paths: Paths, options: Options, dialect: "JsonLines") -> None:
    """Refuse a document that is one object around many records, which would be a single row."""
    is_lines = re.search(r"(?i)\.(jsonl|ndjson)(\.\w+)?$", dialect.path)
    if len(paths) > 1 or is_lines or options.fields or options.group is not None:
        return
    found = list(islice(record_chunks(dialect.decoded(), dialect), 2))
    if sum(map(len, found)) != 1:
        return
    record = _parse_record(found[0].at(0), found[0], 0)
    lists = [
        key
        for key, value in record.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if {"images", "annotations"} <= set(lists):
        remedy = "For COCO's images and boxes pass format='coco', or for one list group='images'."
    elif lists:
        remedy = (
            f"If its records are under {listing(map(repr, lists), 5)}, pass group={lists[0]!r}."
        )
    elif record and all(isinstance(value, dict | list) for value in record.values()):
        remedy = "If its members are rows or columns, open what pandas.read_json makes of it."
    else:
        return
    as_one = f"To read it as one row, pass fields={list(record)!r:.200}."
    raise DataError(f"it holds a single object. {remedy} {as_one}", dialect.path)


@dataclass
class JsonLines(Dialect):
    """One JSON file. `group` is the key under which it has its records, if any."""

    encoding: str | None
    group: str | None
    path: str
    clash = arrow.ANYTHING
    _is_flat = True  # until some records are not, so that a file loses time on the attempt once

    def decoded(self, limited: bool = False) -> "_Lines":
        return _Lines(self, limited)

    def columns(
        self, records: Records, wanted: ColumnRequest | None
    ) -> dict[str, arrow.ArrowColumn]:
        deep = kernels.text.lines.nesting(records.text, records.starts, records.ends, DEEPEST)
        if deep >= 0:
            message = f"it is nested deeper than the limit of {DEEPEST}. Flatten it."
            raise records.error(deep, message)
        found = self._parse_natively(records, wanted)
        if found is None or any(map(_may_be_rounded, found.values())):
            return _parse_with_json(records, wanted)
        if wanted is None:
            return found
        return {name: found[name] if name in found else pa.nulls(len(records)) for name in wanted}

    def _parse_natively(
        self, records: Records, wanted: ColumnRequest | None
    ) -> dict[str, Any] | None:
        """Return the wanted columns that occur, or None where they might differ from `json`'s."""
        for name, field in (wanted or {}).items():
            if "/" in name or (field and field.kind == "object"):
                return None
        if (braces := _closing_braces(records)) is None:
            return None
        if self._is_flat:
            try:
                return flat_records.columns(records, braces, wanted)
            except NoFastPath:
                self._is_flat = False
        return _parse_with_arrow(records, wanted)


class _Lines:
    """The text of a file, with a line for each record."""

    def __init__(self, dialect: JsonLines, limited: bool) -> None:
        self._dialect = dialect
        # JSON allows no code page.
        self._text = DecodedText(File(dialect.path), dialect.encoding, limited, UTF)

    @property
    def changed(self) -> bool:
        return self._text.changed or not self._dialect.numbered

    def __iter__(self) -> Iterator[bytes | bytearray]:
        dialect, pieces = self._dialect, iter(self._text)
        if dialect.group is not None:
            dialect.numbered = False
            yield from documents.under_key(pieces, dialect.group, dialect.path)
            return
        for piece in pieces:
            if not documents.is_blank(piece):
                dialect.numbered = not documents.has_other_lines(piece)
                pieces = chain([piece], pieces)
                break
            yield piece
        yield from pieces if dialect.numbered else documents.as_lines(pieces, dialect.path)


def _parse_with_json(
    records: Records, wanted: ColumnRequest | None
) -> dict[str, arrow.ArrowColumn]:
    """Parse records with Python's `json`, which also pinpoints any error."""
    rows = [_parse_record(line, records, position) for position, line in enumerate(records.each())]
    if wanted is None:
        wanted = dict.fromkeys(name for row in rows for name in row)
        if len(wanted) > MOST_FIELDS and len(wanted) * len(rows) > 100 * sum(map(len, rows)):
            message = (
                f"the records have over {MOST_FIELDS:,} different keys, the limit for sparse ones."
            )
            raise records.error(0, f"{message} Choose some with fields=, or nest them under one.")
    columns = {}
    for name, field in wanted.items():
        items = [row[name] if name in row else _member(row, name) for row in rows]
        columns[name] = items if field and field.kind == "object" else arrow.column_of(items)
    return columns


def _parse_record(line: bytes, records: Records, position: int) -> dict[str, Any]:
    try:
        row = json.loads(line.decode("utf-8", "surrogatepass"))
    except UnicodeError as error:
        raise not_text(records.path, records.line_of(position) or 1) from error
    except ValueError as error:
        problem = str(error)
        if isinstance(error, json.JSONDecodeError):
            problem = f"{error.msg}, at column {error.colno}"
        message = f"expected one JSON record on the line, found {line[:60]!r} ({problem})."
        raise records.error(position, f"{message} Mend or remove it.") from None
    if not isinstance(row, dict):
        message = f"expected a record in braces, found {line[:60]!r}."
        raise records.error(position, f"{message} Mend or remove it.")
    return row


def _member(value: Any, name: str) -> Any:
    for key in name.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _parse_with_arrow(
    records: Records, wanted: ColumnRequest | None
) -> dict[str, arrow.ArrowColumn] | None:
    types = {name: _type_of(field) for name, field in (wanted or {}).items() if field}
    infer = wanted is None or len(types) < len(wanted)
    table = None if infer and _has_sparse_keys(records) else _read_table(records, types, infer)
    if table is None:
        return None
    present = table.schema.names
    names = present if wanted is None else [name for name in wanted if name in present]
    if dated := [name for name in names if "timestamp" in str(table[name].type)]:
        table = _read_table(records, _dates_as_text(table, dated), infer=True)
        if table is None:
            return None
    return {name: table[name].chunk(0) for name in names}


def _has_sparse_keys(records: Records) -> bool:
    """Whether the records have many different keys, of which each record uses few.

    Arrow gives each key a column of all rows, so such records take quadratic memory.
    """
    text = records.text[records.starts[0] : records.ends[-1]]
    # The array is a hash set of the keys, and 65,521 is the largest prime below 2**16.
    keys, distinct = kernels.text.lines.count_keys(text, np.zeros(65_521, bool))
    return distinct * len(records) > max(16 * keys, 1 << 16)


def _closing_braces(records: Records) -> Ints | None:
    """Return the position of each line's last brace, if all lines start and end with one.

    With that and the right count, no record shares a line or spans two, which Arrow would allow.
    """
    text, lasts = records.text, records.ends - 1
    lasts -= text[lasts] == ord("\r")
    are_objects = (text[records.starts] == ord("{")).all() and (text[lasts] == ord("}")).all()
    return lasts if are_objects else None


def _dates_as_text(table: Any, names: list[str]) -> dict[str, Any]:
    """Types that keep Arrow from taking the text in these columns for dates."""
    types = {}
    for name in names:
        if pa.types.is_timestamp(arrow.leaves_of(table[name].chunk(0)).type):
            types[name] = _type_of(Field(np.dtype(object), arrow.seen(table[name]).shape, "text"))
    return types


def _may_be_rounded(column: Any) -> bool:
    """Whether it has a float so large that the file may have held another int."""
    leaves = arrow.leaves_of(column)
    return bool(pa.types.is_float64(leaves.type) and (pc.max(pc.abs(leaves)).as_py() or 0) >= 2**53)


def _read_table(records: Records, types: dict[str, Any], infer: bool) -> Any:
    """Return Arrow's table, or None if it fails or finds another number of records."""
    text = records.joined()
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=min(len(text) + 1, 2**31 - 1))
    parsing = pyarrow.json.ParseOptions(
        pa.schema(types), unexpected_field_behavior="infer" if infer else "ignore"
    )
    try:
        table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(text.data)), reading, parsing)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    return table.combine_chunks() if table.num_rows == len(records) else None


def _type_of(field: Field) -> Any:
    kind = pa.string() if field.kind == "text" else pa.from_numpy_dtype(field.dtype)
    for _ in field.shape:
        kind = pa.list_(kind)
    return kind
