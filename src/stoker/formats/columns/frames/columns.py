"""Readers for one column: of a NumPy array, or of Arrow's arrays, in place wherever possible."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.arrays import Ints, groups, offsets_of
from stoker.batch.field import Field
from stoker.batch.values import Values, concatenate, private, size_of, take
from stoker.errors import DataError
from stoker.formats.columns import arrow
from stoker.formats.columns.features.declared import Declared
from stoker.formats.columns.features.parsing import PLAIN, Features, feature_of, in_schema
from stoker.formats.columns.frames import categories
from stoker.formats.columns.frames.categories import Categories
from stoker.formats.columns.frames.column_reader import ColumnReader
from stoker.formats.options import Options, check_same_columns, holder
from stoker.runtime.kept import Kept
from stoker.sources.chunked_values import ChunkedValues
from stoker.sources.segments import Segments


@dataclass(frozen=True, eq=False)
class ArrayColumn(ColumnReader):
    """Values in memory, which may be the user's. Numbers are widened to the field's dtype."""

    values: Values
    field: Field

    def take(self, rows: Ints) -> Values:
        found = take(self.values, rows)
        if isinstance(found, np.ndarray) and found.dtype != object:
            return found.astype(self.field.dtype, copy=False)
        return private(found, self.field)


class ArrowChunks(ColumnReader):
    """A column of Arrow arrays, end to end.

    Numbers and text without nulls are gathered where they lie. Other values are converted once if
    the budget has room. Python objects are made for each batch, since the caller may change them.
    """

    def __init__(self, columns: Sequence[Any], paths: Sequence[str], field: Field) -> None:
        self._segments = Segments.of(paths, [len(column) for column in columns])
        self._chunks = [chunk for column in columns for chunk in column.chunks if len(chunk)]
        self._edges = offsets_of([len(chunk) for chunk in self._chunks])
        length = int(self._edges[-1])
        self.field = field.with_measured_size(sum(map(_stored_size, self._chunks)), length)
        views = [arrow.view_of(chunk, field) for chunk in self._chunks]
        found = [view for view in views if view is not None]
        self._views = ChunkedValues.of(found) if len(found) == len(views) else None
        self._kept = Kept[Values](self.field.size * length, allowed=field.kind != "object")

    def explain(self) -> str:
        if self._views is not None:
            return "gathered from Arrow's memory"
        kept = self._kept.would_fit()
        return "converted from Arrow " + ("once, and kept" if kept else "a batch at a time")

    def take(self, rows: Ints) -> Values:
        if not len(rows):
            return arrow.values_of(pa.nulls(0), self.field)
        if self._views is not None:
            return self._views.take(rows)
        if (values := self._kept.get(self._convert_all)) is not None:
            return take(values, rows)
        try:
            return self._convert(self._slices(rows))
        except pa.ArrowInvalid:  # the files' rows were joined, so each is tried again by itself
            for file, positions in groups(self._segments.locate(rows)[0]):
                with arrow.reporting_damage(self._segments.paths[file]):
                    self._convert(self._slices(rows[positions]))
            raise

    def lengths(self, rows: Ints) -> Ints | None:
        views = self._views
        return views.lengths(rows) if views is not None and views.is_ragged else None

    def _convert_all(self) -> Values:
        values = concatenate([self._convert([chunk]) for chunk in self._chunks])
        self._kept.count(size_of(values))
        return values

    def _slices(self, rows: Ints) -> list[Any]:
        """Return a slice for each run of rows. Arrow's `take` would join all chunks first."""
        numbers = np.searchsorted(self._edges, rows, "right") - 1
        firsts = np.flatnonzero(np.append(True, (np.diff(rows) != 1) | (np.diff(numbers) != 0)))
        starts, lengths = (rows - self._edges[numbers])[firsts], np.diff(firsts, append=len(rows))
        runs = zip(numbers[firsts].tolist(), starts.tolist(), lengths.tolist(), strict=True)
        return [self._chunks[number].slice(start, length) for number, start, length in runs]

    def _convert(self, arrays: list[Any]) -> Values:
        # Joining is quicker, but an array holds at most 2 GiB, and files may differ in type.
        if len(arrays) > 1:
            with suppress(pa.ArrowException):
                arrays = [pa.concat_arrays(arrays)]
        return concatenate([arrow.values_of(array, self.field) for array in arrays])


class DeclaredColumn(ColumnReader):
    """Reads a column as Hugging Face's features declare it."""

    def __init__(self, stored: ColumnReader, declared: Declared) -> None:
        self.field = declared.field
        self._stored = stored
        self._declared = declared

    def take(self, rows: Ints) -> Values:
        return self._declared.finish(self._stored.take(rows), rows)

    def explain(self) -> str:
        return self._stored.explain()

    def for_sample(self) -> ColumnReader:
        """Saved states know lists by their stored values."""
        return self._stored if self._stored.field.shape else self


def reader_of(
    columns: Sequence[Any], paths: Sequence[str], name: str, ragged: bool = False
) -> ColumnReader:
    """Return the reader for a column that has a chunked array in each of some files."""
    # A file without rows shows no lengths of lists, and often not even the right types.
    filled = [number for number, column in enumerate(columns) if len(column)] or [0]
    if all(categories.is_categorical(columns[number].type) for number in filled):
        return categories.of_dictionaries([(paths[n], columns[n]) for n in filled], name)
    is_whole = len({column.type for column in columns}) == 1
    if is_whole:
        chunks = [chunk for column in columns for chunk in column.chunks]
        common = arrow.seen(pa.chunked_array(chunks, columns[0].type), is_whole)
    else:
        types = [arrow.seen(columns[number]) for number in filled]
        common = arrow.common_type(types, [paths[number] for number in filled], name)
    return ArrowChunks(columns, paths, common.field(ragged))


def readers_of(
    tables: Sequence[Any],
    paths: Sequence[str],
    options: Options,
    declared: Features | None = None,
    rows: Ints | None = None,
) -> dict[str, ColumnReader]:
    """Return a reader for each wanted column of Arrow tables. "a/b" names a struct's member.

    Hugging Face's features are those in the tables' schemas, unless they are `declared`. With
    `rows`, no other rows will be read.
    """
    readers, segments = {}, Segments.of(paths, [len(table) for table in tables])
    schemas = [(declared or in_schema(table.schema), table.schema) for table in tables]
    for table, path in zip(tables, paths, strict=True):
        check_distinct(table.column_names, path)
        if options.fields is None:
            check_same_columns(table.column_names, path, tables[0].column_names, paths[0])
    for name in options.fields or options.pick(tables[0].column_names, paths[0] or None):
        columns = [_column(table, name, path) for table, path in zip(tables, paths, strict=True)]
        reader = reader_of(columns, paths, name, name in options.ragged)
        if isinstance(reader, Categories) and categories.is_from_polars(tables[0].schema, name):
            reader = categories.numbered_for_polars(name, reader)
        features = [feature_of(name, *each) for each in schemas]
        if any(feature != PLAIN for feature in features):
            gaps = any(_has_nulls(column, rows) for column in columns)
            declaration = Declared(name, reader.field, features, segments, options, gaps)
            reader = DeclaredColumn(reader, declaration)
        readers[name] = reader
    return readers


def _has_nulls(column: Any, rows: Ints | None) -> bool:
    if rows is None or not column.null_count:
        return bool(column.null_count)
    return bool(column.is_null().to_numpy()[rows].any())


def check_distinct(names: Sequence[str], path: str = "") -> None:
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise DataError("two columns have this name. Rename or drop one.", path or None, name)


def _column(table: Any, name: str, path: str) -> Any:
    top = holder(name, table.column_names, path or None)
    return arrow.member_of(table[top], top, name, path or None)


def _stored_size(chunk: Any) -> int:
    """Estimate an array's bytes. `nbytes` knows of slices, but not of all types."""
    with suppress(pa.ArrowException):
        return int(chunk.nbytes)
    return int(chunk.get_total_buffer_size())
