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
from stoker.batch.values import Batch, Values, merge, private, size_of, take
from stoker.columns.segments import Segments
from stoker.columns.source import Source
from stoker.errors import DataError, notice
from stoker.formats import arrow
from stoker.formats.blocks import Block, Streamed
from stoker.formats.options import Options, holder
from stoker.storage import budget, crew
from stoker.storage.files import File
from stoker.storage.once import Once
from stoker.storage.paths import Paths

_BLOCK = 1 << 22


def open_source(paths: Paths, options: Options) -> Source:
    return Parquet(paths, options)


def open_stream(paths: Paths, options: Options) -> Streamed:
    fields = Parquet(paths, options, lengths_vary=True).fields
    return Streamed(fields, partial(_blocks, fields))


@dataclass(frozen=True)
class _Footer:
    file: File
    metadata: Any
    columns: dict[str, arrow.Seen]
    sizes: dict[str, int]  # about, once decoded


class _Kept(dict[int, Once[Values]]):
    """The decoded row groups of one column."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Parquet(Source):
    effort = 256

    def __init__(self, paths: Paths, options: Options, lengths_vary: bool = False) -> None:
        self._footers = crew.each(partial(_footer, options, lengths_vary), list(paths), "Opening")
        first, self.fields = self._footers[0], {}
        if options.folder and "=" in os.path.dirname(paths[0][len(options.folder) :]):
            notice(
                f"{options.folder}: partition keys in folder names are not fields. The "
                "hidden field _file has them."
            )
        for footer in self._footers:
            for name in first.columns.keys() ^ footer.columns.keys():
                message = f"only one of this file and {paths[0]} has this column."
                raise DataError(
                    f"{message} Choose shared ones with fields=.", footer.file.path, name
                )
        for name, known in first.columns.items():
            for footer in self._footers:
                found = footer.columns[name]
                if None not in (known.dtype, found.dtype) and "object" not in (
                    known.kind,
                    found.kind,
                ):
                    if (known.dtype, known.kind, len(known.shape)) != (
                        found.dtype,
                        found.kind,
                        len(found.shape),
                    ):
                        message = (
                            f"expected {known.field()} like the first file, found {found.field()}."
                        )
                        raise DataError(
                            f"{message} Write it with the same schema.", footer.file.path, name
                        )
                known = arrow.widen(known, found)
            self.fields[name] = known.field(name in options.ragged)
        self.segments = Segments.of(paths, [footer.metadata.num_rows for footer in self._footers])
        self._groups = [(f, n) for f in self._footers for n in range(f.metadata.num_row_groups)]
        self._edges = offsets_of([f.metadata.row_group(n).num_rows for f, n in self._groups])
        self._sizes = {
            name: sum(footer.sizes[name] for footer in self._footers) for name in self.fields
        }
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

    def chunk_edges(self) -> Ints:
        return self._edges

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        shares, batch = list(groups(np.searchsorted(self._edges, rows, "right") - 1)), {}
        for name, box in wanted.items():
            kept = (
                None if self.wasted(name) else self._kept[name].get(partial(self._make_room, name))
            )

            def part(
                share: tuple[int, Ints], name: str = name, kept: _Kept | None = kept
            ) -> Values:
                decode = partial(self._decode, name, share[0])
                values = decode() if kept is None else kept.setdefault(share[0], Once()).get(decode)
                return take(values, rows[share[1]] - self._edges[share[0]])

            known = kept is not None and len(kept) == len(self._groups)
            parts = (
                list(map(part, shares)) if known else crew.each(part, shares, f"Decoding {name}")
            )
            values = (
                merge(parts, [places for _, places in shares])
                if shares
                else arrow.values_of(pa.nulls(0), self.fields[name])
            )
            batch[name] = box.cut(private(values, self.fields[name]))
        return batch

    def _make_room(self, name: str) -> _Kept | None:
        kept = _Kept()
        return kept if budget.admit(kept, self._sizes[name]) else None

    def _decode(self, name: str, number: int) -> Values:
        footer, inside = self._groups[number]
        footer.file.check()
        with _opened(footer.file.path, footer.metadata) as file:
            return arrow.values_of(_read(file, inside, name), self.fields[name])


@contextmanager
def _opened(path: str, metadata: Any = None) -> Iterator[Any]:
    try:
        with pq.ParquetFile(
            path, metadata=metadata, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        message = (
            f"Arrow cannot read the file ({error}). If it is truncated or damaged, copy it again."
        )
        raise DataError(message, path) from error


def _read(file: Any, group: int, name: str) -> Any:
    top = holder(name, file.schema_arrow.names)
    return _member(file.read_row_group(group, [top], use_threads=False), name)


def _member(table: Any, name: str) -> Any:
    top = holder(name, table.schema.names)
    return reduce(pc.struct_field, name[len(top) :].split("/")[1:], table[top])


def _footer(options: Options, lengths_vary: bool, path: str) -> _Footer:
    """Where the statistics do not settle a column's type, its values are looked at."""
    stamp, columns, sizes = File(path), {}, {}
    with _opened(path) as file:
        metadata, schema = file.metadata, file.schema_arrow
        empty = pa.table([pa.nulls(0, column.type) for column in schema], schema=schema)
        chunks = [
            metadata.row_group(group).column(number)
            for group in range(metadata.num_row_groups)
            for number in range(metadata.num_columns)
        ]
        for name in options.fields or options.pick(empty.schema.names, path):
            top = holder(name, empty.schema.names, path)
            own = [
                c
                for c in chunks
                if c.path_in_schema == top or c.path_in_schema.startswith(f"{top}.")
            ]
            known = arrow.seen(_member(empty, name))
            whole = all(
                c.statistics and c.statistics.has_null_count and not c.statistics.null_count
                for c in own
            )
            whole = whole or not (known.shape or empty.schema.field(top).nullable or name != top)
            plain = known.kind == "object" or (
                not known.shape and (known.dtype is None or known.dtype.kind not in "biu")
            )
            lists = None in known.shape[lengths_vary:] and known.kind == "array"
            if not plain and (not whole or lists) and metadata.num_rows:
                groups_ = (
                    n for n in range(metadata.num_row_groups) if metadata.row_group(n).num_rows
                )
                shape = known.shape
                known = reduce(arrow.widen, (arrow.seen(_read(file, n, name)) for n in groups_))
                known = (
                    replace(known, shape=shape[:1] + known.shape[1:])
                    if lengths_vary and known.shape
                    else known
                )
            columns[name] = known
            sizes[name] = _decoded_size(file, name, known, own)
    return _Footer(stamp, metadata, columns, sizes)


def _decoded_size(file: Any, name: str, known: arrow.Seen, chunks: list[Any]) -> int:
    items = sum(chunk.num_values for chunk in chunks)
    if not known.field().dtype.hasobject:
        return int(
            items * known.field().dtype.itemsize + 8 * file.metadata.num_rows * bool(known.shape)
        )
    stored = (
        sum(chunk.total_uncompressed_size for chunk in chunks)
        + (64 if known.kind == "object" else 8) * items
    )
    if not any(chunk.has_dictionary_page for chunk in chunks):
        return int(stored)
    # A dictionary hides how long the values are, so a few are measured.
    sample = next(
        file.iter_batches(64, columns=[holder(name, file.schema_arrow.names)], use_threads=False),
        None,
    )
    each = (
        size_of(arrow.values_of(_member(sample, name), known.field())) / len(sample)
        if sample
        else 0
    )
    return int(max(stored, each * file.metadata.num_rows))


def _blocks(fields: dict[str, Field], path: str) -> Iterator[Block]:
    def parse(rows: Any, part: slice) -> Batch:
        return {
            name: arrow.values_of(_member(rows[part], name), field)
            for name, field in fields.items()
        }

    with _opened(path) as file:
        tops = list(dict.fromkeys(holder(name, file.schema_arrow.names) for name in fields))
        for number in range(file.metadata.num_row_groups):
            group = file.metadata.row_group(number)
            height = min(max(_BLOCK * group.num_rows // max(group.total_byte_size, 1), 1), 8192)
            for rows in file.iter_batches(height, [number], tops, use_threads=False):
                yield Block(len(rows), partial(parse, rows))
