"""JSON Lines, and JSON arrays of records. Arrow parses what it can exactly, and `json` the rest."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from stoker import kernels
from stoker.batch.field import Field
from stoker.columns.source import Source
from stoker.errors import DataError
from stoker.formats import arrow
from stoker.formats.blocks import Streamed
from stoker.formats.options import Options
from stoker.formats.text.decoding import Decoded, not_text
from stoker.formats.text.records import Records
from stoker.formats.text.streamed import streamed
from stoker.formats.text.table import TextTable
from stoker.storage.paths import Paths

DEEPEST = 200


def open_source(paths: Paths, options: Options) -> Source:
    return TextTable(paths, options, partial(JsonLines, options.extra.get("encoding")))


def open_stream(paths: Paths, options: Options) -> Streamed:
    return streamed(paths, options, partial(JsonLines, options.extra.get("encoding")))


@dataclass
class JsonLines:
    encoding: str | None
    path: str
    delimiter: int = -1
    skipped: int = 0
    numbered: bool = True
    clash: arrow.Seen = arrow.ANYTHING
    hidden: frozenset[str] = frozenset()
    header: tuple[str, ...] | None = None

    def decoded(self) -> "_Lines":
        return _Lines(self)

    def columns(
        self, records: Records, wanted: dict[str, Field | None] | None
    ) -> dict[str, arrow.Column]:
        if (
            deep := kernels.lines.nesting(records.text, records.starts, records.ends, DEEPEST)
        ) >= 0:
            raise records.error(
                deep, f"it is nested deeper than the limit of {DEEPEST}. Flatten it."
            )
        irregular = any(
            "/" in name or (field and field.kind == "object")
            for name, field in (wanted or {}).items()
        )
        found = None if irregular else _by_arrow(records, wanted)
        if found is not None:
            return found
        rows = [_by_json(line, records, place) for place, line in enumerate(records.each())]
        if wanted is None:
            wanted = dict.fromkeys(name for row in rows for name in row)
        found = {}
        for name, field in wanted.items():
            items = [row[name] if name in row else _member(row, name) for row in rows]
            found[name] = items if field and field.kind == "object" else arrow.column_of(items)
        return found


class _Lines:
    """The text of a file, with a line for each item if it is one array."""

    def __init__(self, dialect: JsonLines) -> None:
        self._dialect, self._text = dialect, Decoded(dialect.path, dialect.encoding)

    @property
    def changed(self) -> bool:
        return self._text.changed or not self._dialect.numbered

    def __iter__(self) -> Iterator[bytes]:
        state, begun = np.zeros(3, np.int64), False
        for chunk in self._text:
            if not begun and (start := chunk.lstrip(b"\xef\xbb\xbf \t\r\n")[:1]):
                begun, self._dialect.numbered = True, start != b"["
            if not self._dialect.numbered:
                chunk = bytearray(chunk)  # type: ignore[assignment]
                kernels.lines.unwrap(np.frombuffer(chunk, np.uint8), state)
            yield chunk
        if state.any():
            raise DataError(
                "the array has no end, so the file is truncated. Copy it again.", self._dialect.path
            )


def _by_json(line: bytes, records: Records, place: int) -> dict[str, Any]:
    try:
        row = json.loads(line.decode("utf-8", "surrogatepass"))
    except UnicodeError as error:
        raise not_text(records.path, records.line_of(place) or 1) from error
    except ValueError as error:
        problem = (
            f"{error.msg}, at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        message = (
            f"expected one JSON record on the line, found {line[:60]!r} ({problem}). Mend or "
            "remove it."
        )
        raise records.error(place, message) from None
    if not isinstance(row, dict):
        raise records.error(
            place, f"expected a record in braces, found {line[:60]!r}. Mend or remove it."
        )
    return row


def _member(value: Any, name: str) -> Any:
    for key in name.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _by_arrow(
    records: Records, wanted: dict[str, Field | None] | None
) -> dict[str, arrow.Column] | None:
    """None wherever Arrow might differ from `json`."""
    text, lasts = records.text, records.ends - 1
    lasts -= text[lasts] == ord("\r")
    # With these and the right count, no record shares a line or spans two, which Arrow would allow.
    if (text[records.starts] != ord("{")).any() or (text[lasts] != ord("}")).any():
        return None
    types = {name: _type_of(field) for name, field in (wanted or {}).items() if field}
    table = _parsed(records, types, wanted is None or len(types) < len(wanted))
    if table is None:
        return None
    names = (
        table.schema.names
        if wanted is None
        else [name for name in wanted if name in table.schema.names]
    )
    dates = {name: table[name].type for name in names if "timestamp" in str(table[name].type)}
    if dates:  # a date stays text
        shapes = {name: arrow.seen(table[name]).shape for name in dates}
        plain = (
            name
            for name in dates
            if pa.types.is_timestamp(arrow.leaves_of(table[name].chunk(0)).type)
        )
        table = _parsed(
            records,
            {name: _type_of(Field(np.dtype(object), shapes[name], "text")) for name in plain},
            True,
        )
        if table is None:
            return None
    columns = {name: table[name].chunk(0) for name in names}
    for column in columns.values():
        leaves = arrow.leaves_of(column)
        if pa.types.is_float64(leaves.type) and (pc.max(pc.abs(leaves)).as_py() or 0) >= 2**53:
            return None  # it may have been an int
    return (
        columns
        if wanted is None
        else {name: columns.get(name, pa.nulls(len(records))) for name in wanted}
    )


def _parsed(records: Records, types: dict[str, Any], infer: bool) -> Any:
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
