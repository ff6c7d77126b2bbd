"""Parquet files as a table, whose row groups are kept if they fit, and as a stream."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.arrays import Ints, groups, offsets_of
from stoker.batch.box import Box, Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, Values, concatenate, merge, private, size_of, take
from stoker.formats.columns import arrow
from stoker.formats.columns.frames.declared import Declared
from stoker.formats.columns.frames.features import PLAIN
from stoker.formats.columns.parquet.access import opened, pieces
from stoker.formats.columns.parquet.footers import Footer, fields_of, read_footer
from stoker.formats.options import Options, for_each_file
from stoker.runtime.block_cache import BlockCache
from stoker.runtime.threads import check_stopped, parallel_map
from stoker.sources.chunked_values import KeptColumns
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.sources.stream_source import Block, StreamSource
from stoker.storage.files import File
from stoker.storage.paths import Paths

# The most stored bytes and rows in a block of a stream. Ranks that share a file split it by
# blocks, so saved states depend on both.
_BLOCK, _BLOCK_ROWS = 1 << 22, 8192
_LARGEST_BLOCK = 1 << 27  # decoded bytes, which a dictionary can make far more than the stored


def open_source(paths: Paths, options: Options) -> Source:
    return Parquet(paths, options)


def open_stream(paths: Paths, options: Options) -> StreamSource:
    source = Parquet(paths, options, lengths_vary=True)
    firsts = dict(zip(paths, source.segments.offsets.tolist(), strict=False))
    return StreamSource(source.fields, partial(_blocks, source.stored, source.declared, firsts))


class Parquet(Source):
    """Random access to Parquet files. Decoded columns are cached if they fit the budget."""

    effort = 256
    copies = 2  # the rows from each row group, and then all of them joined

    def __init__(self, paths: Paths, options: Options, lengths_vary: bool = False) -> None:
        footers = for_each_file(partial(read_footer, options, lengths_vary), paths, parallel=True)
        self.stored = stored = fields_of(footers, options)
        self.segments = Segments.of(paths, [footer.metadata.num_rows for footer in footers])
        self.declared = _declared(footers, stored, self.segments, options)
        self.fields = stored | {name: each.field for name, each in self.declared.items()}
        self._files = [footer.file for footer in footers]
        self._groups = [(f, n) for f in footers for n in range(f.metadata.num_row_groups)]
        self._edges = offsets_of([f.metadata.row_group(n).num_rows for f, n in self._groups])
        sizes = {name: field.size * self.segments.length for name, field in stored.items()}
        self._cache = BlockCache[Values](sizes, size_of)
        self._kept = KeptColumns(self._cache, len(self._groups))

    def explain(self, name: str) -> str:
        kept = "decoded once and kept" if self._cache.would_keep(name) else "not kept"
        return f"{len(self._groups):,} row groups through Arrow, {kept}"

    def wasted(self, name: str) -> int:
        return 0 if self._cache.keeps(name) else self._cache.sizes[name]

    def room_to_keep(self) -> int:
        return sum(map(self._cache.lacking, self._cache.sizes))

    def cost(self, name: str, rows: Ints, box: Box) -> int:
        touched = np.unique(np.searchsorted(self._edges, rows, "right") - 1)
        return int(np.diff(self._edges)[touched].sum()) * self.fields[name].size

    def contents(self) -> list[object]:
        return [*self._files]

    def chunk_edges(self) -> Ints:
        return self._edges

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch = self._kept.take(rows, wanted)
        if names := [name for name in wanted if name not in batch]:
            batch |= self._read_groups(rows, names)
        for name in wanted.keys() & self.declared.keys():
            batch[name] = self.declared[name].finish(batch[name], rows)
        return {name: box.cut(batch[name]) for name, box in wanted.items()}

    def _read_groups(self, rows: Ints, names: list[str]) -> Batch:
        if not len(rows):
            return {name: arrow.values_of(pa.nulls(0), self.stored[name]) for name in names}
        shares = list(groups(np.searchsorted(self._edges, rows, "right") - 1))

        def read_share(share: tuple[int, Ints]) -> Batch:
            group, places = share
            return self._read_group(group, rows[places] - self._edges[group], names)

        if all(len(self._cache.blocks(name)) == len(self._groups) for name in names):
            parts = list(map(read_share, shares))
        else:
            parts = parallel_map(read_share, shares, "Decoding row groups")
        batch, places = {}, [own for _, own in shares]
        for name in names:
            values = merge([part.pop(name) for part in parts], places)
            batch[name] = private(values, self.stored[name])
        return batch

    def _read_group(self, group: int, rows: Ints, names: list[str]) -> Batch:
        kept = self._cache.get(
            filter(self._cache.keeps, names), group, partial(self._decode_group, group)
        )
        batch = {name: take(values, rows) for name, values in kept.items()}
        others = [name for name in names if name not in kept]
        return batch | self._decode_rows(group, rows, others) if others else batch

    def _decode_group(self, group: int, names: list[str]) -> Batch:
        decoded = list(self._pieces(group, names))
        return {name: concatenate([piece.pop(name) for piece in decoded]) for name in names}

    def _decode_rows(self, group: int, rows: Ints, names: list[str]) -> Batch:
        """Decode some rows of a row group, without ever holding all of it."""
        parts, places, start = [], [], 0
        for piece in self._pieces(group, names):
            stop = start + len(piece[names[0]])
            if len(own := np.flatnonzero((start <= rows) & (rows < stop))):
                parts.append(
                    {name: take(values, rows[own] - start) for name, values in piece.items()}
                )
                places.append(own)
            if (start := stop) > rows.max():
                break
        return {name: merge([part[name] for part in parts], places) for name in names}

    def _pieces(self, group: int, names: list[str]) -> Iterator[Batch]:
        footer, inside = self._groups[group]
        footer.file.check()
        with opened(footer.file, metadata=footer.metadata) as handle:
            for piece in pieces(handle, inside, names, footer.height(names)):
                check_stopped()
                footer.file.check()  # again, so that nothing read during a rewrite is kept
                yield {name: arrow.values_of(piece[name], self.stored[name]) for name in names}


def _declared(
    footers: list[Footer], stored: dict[str, Field], segments: Segments, options: Options
) -> dict[str, Declared]:
    """Return the columns for which Hugging Face's features add something."""
    found = {}
    for name, field in stored.items():
        features = [footer.features.get(name, PLAIN) for footer in footers]
        if any(feature != PLAIN for feature in features):
            images = footers if any(feature.is_image for feature in features) else []
            gaps = any(parallel_map(partial(Footer.lacks_images, name=name), images))
            found[name] = Declared(name, field, features, segments, options, gaps)
    return found


def _blocks(
    fields: dict[str, Field], declared: dict[str, Declared], firsts: dict[str, int], path: str
) -> Iterator[Block]:
    """Yield the rows of one file in blocks, for a stream. `firsts` has each file's first row."""

    def parse(piece: dict[str, Any], first: int, rows: slice) -> Batch:
        batch = {name: arrow.values_of(piece[name][rows], field) for name, field in fields.items()}
        numbers = np.arange(first + rows.start, first + rows.stop)
        return batch | {name: each.finish(batch[name], numbers) for name, each in declared.items()}

    first = firsts[path]
    most = _LARGEST_BLOCK // max(sum(field.size for field in fields.values()), 1)
    with opened(File(path)) as handle:
        for number in range(handle.metadata.num_row_groups if handle.metadata.num_rows else 0):
            group = handle.metadata.row_group(number)
            fitting = _BLOCK * group.num_rows // max(group.total_byte_size, 1)
            for piece in pieces(
                handle, number, list(fields), max(min(fitting, most, _BLOCK_ROWS), 1)
            ):
                yield Block(count := len(next(iter(piece.values()))), partial(parse, piece, first))
                first += count
