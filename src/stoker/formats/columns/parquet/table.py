"""Parquet files as a table, whose row groups are kept if they fit, and as a stream."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Ints, offsets_of
from stoker.batch.box import Box
from stoker.batch.field import Field
from stoker.batch.values import Batch, concatenate, merge, take
from stoker.formats.columns import arrow
from stoker.formats.columns.chunked import ChunkedColumns
from stoker.formats.columns.features.declared import Declared
from stoker.formats.columns.features.parsing import PLAIN
from stoker.formats.columns.parquet.access import opened, pieces
from stoker.formats.columns.parquet.footers import Footer, fields_of, read_footer
from stoker.formats.options import Options, for_each_file
from stoker.runtime.threads import check_stopped, parallel_map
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


class Parquet(ChunkedColumns):
    """Random access to Parquet files. Each row group is a chunk."""

    effort = 256
    copies = 2  # the rows from each row group, and then all of them joined

    def __init__(self, paths: Paths, options: Options, lengths_vary: bool = False) -> None:
        footers = for_each_file(partial(read_footer, options, lengths_vary), paths, parallel=True)
        stored = fields_of(footers, options)
        self.segments = Segments.of(paths, [footer.metadata.num_rows for footer in footers])
        self.declared = _declared(footers, stored, self.segments, options)
        self.fields = stored | {name: each.field for name, each in self.declared.items()}
        self._files = [footer.file for footer in footers]
        self._groups = [(f, n) for f in footers for n in range(f.metadata.num_row_groups)]
        heights = [footer.metadata.row_group(n).num_rows for footer, n in self._groups]
        super().__init__(stored, offsets_of(heights))

    def explain(self, name: str) -> str:
        kept = "decoded once and kept" if self.kept[name].would_fit() else "not kept"
        return f"{len(self._groups):,} row groups through Arrow, {kept}"

    def wasted_bytes(self, name: str) -> int:
        return 0 if self.kept[name].reserve() else self.kept[name].size

    def room_to_keep(self) -> int:
        return sum(kept.lacking() for kept in self.kept.values())

    def decoded_bytes(self, name: str, rows: Ints, box: Box) -> int:
        touched = np.unique(self.chunks_of(rows))
        return int(np.diff(self.edges)[touched].sum()) * self.fields[name].size

    def contents(self) -> list[object]:
        return [*self._files]

    def chunk_edges(self) -> Ints:
        return self.edges

    def read_whole_rows(self, rows: Ints, names: Collection[str]) -> Batch:
        batch = super().read_whole_rows(rows, names)
        for name in batch.keys() & self.declared.keys():
            batch[name] = self.declared[name].finish(batch[name], rows)
        return batch

    def decode_chunk(self, chunk: int, names: list[str]) -> Batch:
        decoded = list(self._pieces(chunk, names))
        return {name: concatenate([piece.pop(name) for piece in decoded]) for name in names}

    def decode_rows(self, rows: Ints, names: list[str]) -> Batch:
        return self.read_by_chunk(rows, names, self._decode_some)

    def _decode_some(self, chunk: int, rows: Ints, names: list[str]) -> Batch:
        """Decode some rows of a row group, without ever holding all of it."""
        found, positions, start = [], [], 0
        for piece in self._pieces(chunk, names):
            stop = start + len(piece[names[0]])
            if len(inside := np.flatnonzero((start <= rows) & (rows < stop))):
                found.append({name: take(piece[name], rows[inside] - start) for name in names})
                positions.append(inside)
            if (start := stop) > rows.max():
                break
        return {name: merge([each[name] for each in found], positions) for name in names}

    def _pieces(self, chunk: int, names: list[str]) -> Iterator[Batch]:
        footer, inside = self._groups[chunk]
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
        with arrow.reporting_damage(path):
            batch = {n: arrow.values_of(piece[n][rows], field) for n, field in fields.items()}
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
