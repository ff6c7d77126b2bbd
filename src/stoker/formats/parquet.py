"""Parquet, through Arrow. A row group is a chunk, and only the columns that are wanted are read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stoker.arrays import Ints, groups, offsets_of
from stoker.batch.box import Box, Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, Values, concatenate, merge, private, size_of, take
from stoker.errors import DataError
from stoker.formats import arrow
from stoker.formats.blocks import Block, StreamSource
from stoker.formats.options import Options, holder
from stoker.runtime import budget
from stoker.runtime.notices import notice
from stoker.runtime.once import Once
from stoker.runtime.threads import parallel_map
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.paths import Paths

_BLOCK, _BLOCK_ROWS = 1 << 22, 8192  # the most bytes and rows in a block of a stream
_PIECE = 1 << 28  # bytes of a row group that are decoded at a time


def open_source(paths: Paths, options: Options) -> Source:
    return Parquet(paths, options)


def open_stream(paths: Paths, options: Options) -> StreamSource:
    fields = Parquet(paths, options, lengths_vary=True).fields
    return StreamSource(fields, partial(_blocks, fields))


@dataclass(frozen=True)
class _Footer:
    file: File
    metadata: Any
    columns: dict[str, arrow.ColumnType]
    sizes: dict[str, int]  # an estimate of each column's bytes, once decoded


class _Kept(dict[int, Once[Values]]):
    """The decoded row groups of one column. The budget cannot refer weakly to a plain dict."""


class Parquet(Source):
    effort = 256

    def __init__(self, paths: Paths, options: Options, lengths_vary: bool = False) -> None:
        footers = parallel_map(partial(_footer, options, lengths_vary), list(paths), "Opening")
        if options.folder and "=" in os.path.dirname(paths[0][len(options.folder) :]):
            notice(
                f"{options.folder}: partition keys in folder names are not fields. The "
                "hidden field _file has them."
            )
        # A file without rows shows no lengths of lists, and often not even the right types.
        filled = [footer for footer in footers if footer.metadata.num_rows] or footers
        self.fields = {
            name: _across_files(filled, name).field(name in options.ragged)
            for name in _shared_names(filled)
        }
        self.segments = Segments.of(paths, [footer.metadata.num_rows for footer in footers])
        self._files = [footer.file for footer in footers]
        self._groups = [(f, n) for f in footers for n in range(f.metadata.num_row_groups)]
        self._edges = offsets_of([f.metadata.row_group(n).num_rows for f, n in self._groups])
        self._sizes = {name: sum(footer.sizes[name] for footer in filled) for name in self.fields}
        self._kept: dict[str, Once[_Kept | None]] = {name: Once() for name in self.fields}

    def explain(self, name: str) -> str:
        kept = "not kept" if self.wasted(name) else "decoded once and kept"
        return f"{len(self._groups):,} row groups through Arrow, {kept}"

    def wasted(self, name: str) -> int:
        keeps = self._kept[name].peek() is not None or budget.fits(self._sizes[name])
        return 0 if keeps else self._sizes[name]

    def cost(self, name: str, rows: Ints, box: Box) -> int:
        touched = np.unique(np.searchsorted(self._edges, rows, "right") - 1)
        return int(np.diff(self._edges)[touched].sum() * self._sizes[name] // self._edges[-1])

    def contents(self) -> list[object]:
        return [*self._files]

    def chunk_edges(self) -> Ints:
        return self._edges

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        shares = list(groups(np.searchsorted(self._edges, rows, "right") - 1))
        return {name: box.cut(self._values(name, rows, shares)) for name, box in wanted.items()}

    def _values(self, name: str, rows: Ints, shares: list[tuple[int, Ints]]) -> Values:
        """`shares` has each row group that is touched, with the places of its rows in `rows`."""
        if not shares:
            return arrow.values_of(pa.nulls(0), self.fields[name])
        kept = None if self.wasted(name) else self._kept[name].get(partial(self._make_room, name))

        def part(share: tuple[int, Ints]) -> Values:
            number, places = share
            decode = partial(self._decode, name, number)
            values = decode() if kept is None else kept.setdefault(number, Once()).get(decode)
            return take(values, rows[places] - self._edges[number])

        if kept is not None and len(kept) == len(self._groups):
            parts = list(map(part, shares))
        else:
            parts = parallel_map(part, shares, f"Decoding {name}")
        return private(merge(parts, [places for _, places in shares]), self.fields[name])

    def _make_room(self, name: str) -> _Kept | None:
        kept = _Kept()
        return kept if budget.admit(kept, self._sizes[name]) else None

    def _decode(self, name: str, number: int) -> Values:
        footer, inside = self._groups[number]
        footer.file.check()
        with _opened(footer.file.path, footer.metadata) as file:
            pieces = _pieces(file, inside, name)
            return concatenate([arrow.values_of(piece, self.fields[name]) for piece in pieces])


def _shared_names(footers: list[_Footer]) -> list[str]:
    first = footers[0]
    for footer in footers:
        for name in first.columns.keys() ^ footer.columns.keys():
            message = f"only one of this file and {first.file.path} has this column."
            raise DataError(f"{message} Choose shared ones with fields=.", footer.file.path, name)
    return list(first.columns)


def _across_files(footers: list[_Footer], name: str) -> arrow.ColumnType:
    known = footers[0].columns[name]
    for footer in footers:
        found = footer.columns[name]
        if _conflict(known, found):
            message = f"expected {known.field()} like the first file, found {found.field()}."
            raise DataError(f"{message} Write it with the same schema.", footer.file.path, name)
        known = arrow.widen(known, found)
    if known.field().dtype.kind == "f":
        # Nulls or floats in one file make floats of the ints in all, unless that would round any.
        wide = [footer for footer in footers if footer.columns[name].dtype in (np.int64, np.uint64)]
        if any(parallel_map(partial(_has_large_ints, name), wide)):
            return arrow.ANYTHING
    return known


def _has_large_ints(name: str, footer: _Footer) -> bool:
    with _opened(footer.file.path, footer.metadata) as file:
        return bool(footer.metadata.num_rows) and _scanned(file, name).big


def _conflict(a: arrow.ColumnType, b: arrow.ColumnType) -> bool:
    """Whether two files disagree about a column. One that holds float64 goes with any other."""
    if any(seen.dtype is None or seen.dtype == float or seen.kind == "object" for seen in (a, b)):
        return False
    return (a.dtype, a.kind, len(a.shape)) != (b.dtype, b.kind, len(b.shape))


@contextmanager
def _opened(path: str, metadata: Any = None) -> Iterator[Any]:
    settings = {"pre_buffer": False, "page_checksum_verification": True}
    try:
        with pq.ParquetFile(path, metadata=metadata, **settings) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        message = f"Arrow cannot read the file ({error})."
        raise DataError(f"{message} If it is truncated or damaged, copy it again.", path) from error


def _pieces(file: Any, group: int, name: str) -> Iterator[Any]:
    """One column of a row group. An Arrow array holds at most 2 GiB of text or bytes."""
    top, metadata = holder(name, file.schema_arrow.names), file.metadata.row_group(group)
    height = -(-metadata.num_rows // (1 + metadata.total_byte_size // _PIECE))
    for rows in file.iter_batches(height, [group], [top], use_threads=False):
        yield _member(rows, name)


def _member(table: Any, name: str) -> Any:
    """A column, or with a name such as "a/b" a member of a column of structs."""
    top = holder(name, table.schema.names)
    return reduce(pc.struct_field, name[len(top) :].split("/")[1:], table[top])


def _footer(options: Options, lengths_vary: bool, path: str) -> _Footer:
    """With `lengths_vary`, lists count as ragged, and are not read to see whether they are."""
    stamp, columns, sizes = File(path), {}, {}
    with _opened(path) as file:
        metadata, schema = file.metadata, file.schema_arrow
        empty = pa.table([pa.nulls(0, column.type) for column in schema], schema=schema)
        chunks = [
            metadata.row_group(group).column(number)
            for group in range(metadata.num_row_groups)
            for number in range(metadata.num_columns)
        ]
        for name in options.fields or options.pick(schema.names, path):
            top = holder(name, schema.names, path)
            own = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(f"{top}.")]
            known = arrow.seen(_member(empty, name))
            nullable = known.shape or schema.field(top).nullable or name != top
            may_have_nulls = bool(nullable) and not all(map(_free_of_nulls, own))
            if metadata.num_rows and _depends_on_values(known, may_have_nulls, lengths_vary):
                declared, known = known, _scanned(file, name)
                if lengths_vary and known.shape:
                    known = replace(known, shape=declared.shape[:1] + known.shape[1:])
            columns[name] = known
            sizes[name] = _decoded_size(file, name, known, own)
    return _Footer(stamp, metadata, columns, sizes)


def _free_of_nulls(chunk: Any) -> bool:
    statistics = chunk.statistics
    return bool(statistics and statistics.has_null_count and not statistics.null_count)


def _depends_on_values(
    declared: arrow.ColumnType, may_have_nulls: bool, lengths_vary: bool
) -> bool:
    """Whether nulls or the lengths of lists could change the field that a column becomes."""
    if declared.kind == "object":
        return False
    if not declared.shape:
        return declared.dtype is None or (may_have_nulls and declared.dtype.kind in "biu")
    axes = declared.shape[1:] if lengths_vary else declared.shape
    return may_have_nulls or (declared.kind == "array" and None in axes)


def _scanned(file: Any, name: str) -> arrow.ColumnType:
    filled = (n for n in range(file.num_row_groups) if file.metadata.row_group(n).num_rows)
    pieces = (piece for group in filled for piece in _pieces(file, group, name))
    return reduce(arrow.widen, map(arrow.seen, pieces))


def _decoded_size(file: Any, name: str, known: arrow.ColumnType, chunks: list[Any]) -> int:
    field, rows = known.field(), file.metadata.num_rows
    items = sum(chunk.num_values for chunk in chunks)
    if not field.dtype.hasobject:
        offsets = 8 * rows if known.shape else 0
        return int(items * field.dtype.itemsize + offsets)
    overhead = 64 if known.kind == "object" else 8
    stored = int(sum(chunk.total_uncompressed_size for chunk in chunks) + overhead * items)
    if not any(chunk.has_dictionary_page for chunk in chunks):
        return stored
    # A dictionary hides how long the values are, so a few are measured.
    top = holder(name, file.schema_arrow.names)
    sample = next(file.iter_batches(64, columns=[top], use_threads=False), None)
    if not sample:
        return stored
    per_row = size_of(arrow.values_of(_member(sample, name), field)) / len(sample)
    return max(stored, int(per_row * rows))


def _blocks(fields: dict[str, Field], path: str) -> Iterator[Block]:
    def parse(rows: Any, part: slice) -> Batch:
        return {
            name: arrow.values_of(_member(rows[part], name), field)
            for name, field in fields.items()
        }

    with _opened(path) as file:
        if not file.metadata.num_rows:
            return
        tops = list(dict.fromkeys(holder(name, file.schema_arrow.names) for name in fields))
        for number in range(file.metadata.num_row_groups):
            group = file.metadata.row_group(number)
            fitting = _BLOCK * group.num_rows // max(group.total_byte_size, 1)
            height = min(max(fitting, 1), _BLOCK_ROWS)
            for rows in file.iter_batches(height, [number], tops, use_threads=False):
                yield Block(len(rows), partial(parse, rows))
