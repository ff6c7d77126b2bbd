"""The frames of pandas and polars, and Arrow's tables. Few columns need a copy."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.batch.field import INDEX, Field
from stoker.batch.rows import field_of, from_rows
from stoker.batch.values import objects
from stoker.formats.columns.frames.categories import Categories
from stoker.formats.columns.frames.column_reader import ColumnReader
from stoker.formats.columns.frames.columns import ArrayColumn, check_distinct, reader_of, readers_of
from stoker.formats.columns.frames.source import Frame
from stoker.formats.options import Options
from stoker.sources.segments import Segments


def open_arrow(table: Any, options: Options) -> Frame:
    table = pa.table(table) if isinstance(table, pa.RecordBatch) else table
    columns = readers_of([table], [""], options)
    return Frame(columns, Segments.of([""], [len(table)]), partial(open_arrow, table, options))


def open_polars(frame: Any, options: Options) -> Frame:
    frame, columns = frame.clone(), dict[str, ColumnReader]()
    for name in options.pick(frame.columns, None):
        columns[name] = _of_polars(frame.get_column(name), options)
    return Frame(columns, Segments.of([""], [len(frame)]), partial(open_polars, frame, options))


def _of_polars(series: Any, options: Options) -> ColumnReader:
    """Arrow has no 128-bit ints, and of Python objects it would get the addresses."""
    try:
        table = None if series.dtype.is_object() else series.to_frame().to_arrow()
    except pa.ArrowInvalid:
        table = None
    if table is None:
        return _of_objects(series.to_list())
    return readers_of([table], [""], Options(ragged=options.ragged))[series.name]


def open_pandas(frame: Any, options: Options) -> Frame:
    """The named levels of the index are hidden fields."""
    frame = frame.copy(deep=False)  # under copy-on-write, later changes to the user's then miss it
    check_distinct(names := list(map(str, frame.columns)))
    series = dict(zip(names, (column for _, column in frame.items()), strict=True))
    levels = {
        str(name): frame.index.get_level_values(number)
        for number, name in enumerate(frame.index.names)
        if name is not None and str(name) not in series
    }
    series |= levels
    columns = {
        name: _of_series(series[name], name, name in options.ragged)
        for name in options.pick(series, None)
    }
    reopen = partial(open_pandas, frame, options)
    return Frame(columns, Segments.of([""], [len(frame)]), reopen, frozenset(levels) & set(columns))


def _of_series(series: Any, name: str, ragged: bool) -> ColumnReader:
    if series.dtype.name == "category":
        field = replace(INDEX, names=series.array.categories.tolist(), ordered=series.array.ordered)
        return Categories(series.array.codes, field)
    if hasattr(series.array, "to_dense"):
        return ArrayColumn(dense := np.asarray(series.array.to_dense()), field_of(dense))
    if isinstance(series.dtype, np.dtype) and series.dtype != object:
        return ArrayColumn(series.to_numpy(), Field(series.dtype.newbyteorder("=")))
    if series.dtype != object or _is_uniform(series):
        with suppress(pa.ArrowException, OverflowError, UnicodeError, ValueError):
            column = pa.array(series, from_pandas=True)
            column = pa.chunked_array([column]) if isinstance(column, pa.Array) else column
            reader = reader_of([column], [""], name, ragged)
            if series.dtype != object or reader.field.kind != "object":
                return reader
    return _of_objects(series.tolist())


def _is_uniform(series: Any) -> bool:
    """Whether Arrow would keep Python objects as they are. It makes 1.0 of True among floats."""
    kinds = set(map(type, series.dropna()))
    return len(kinds) <= 1 or kinds <= {int, float} or kinds <= {list, tuple, np.ndarray}


def _of_objects(items: list[Any]) -> ArrayColumn:
    is_arrays = all(hasattr(item, "shape") for item in items)
    values = from_rows(items) if is_arrays else objects(items)
    return ArrayColumn(values, field_of(values))
