"""Finds the types and sizes of Parquet columns, from the footers or else from the data."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.batch.field import Field
from stoker.batch.values import size_of
from stoker.formats.columns import arrow
from stoker.formats.columns.features.parsing import Feature, feature_of, in_schema
from stoker.formats.columns.parquet.access import opened, pieces
from stoker.formats.options import Options, check_same_columns, holder
from stoker.runtime import settings
from stoker.runtime.threads import parallel_map
from stoker.storage.files import File

_PIECE_BYTES = 1 << 24  # decoded bytes that are read at a time. An Arrow array holds at most 2 GiB.
_SAMPLE_ROWS = 16  # rows that are decoded to measure them


@dataclass(frozen=True)
class ColumnSize:
    """A column's estimated decoded size in bytes: in total, and to allow for each row."""

    total: int
    row: int


@dataclass(frozen=True)
class Footer:
    """One file's Parquet metadata, with the type and size of each wanted column."""

    file: File
    metadata: Any
    columns: frozenset[str]  # all that are stored
    features: dict[str, Feature]
    types: dict[str, arrow.ColumnType]
    sizes: dict[str, ColumnSize]

    def lacks_images(self, name: str) -> bool:
        """Whether a record of bytes and path is missing. Only the paths are read to find out."""
        top = holder(name, self.columns)
        leaf = f"{top}{name[len(top) :].replace('/', '.')}"
        chunks = _chunks_by_column(self.metadata, {f"{leaf}.bytes", f"{leaf}.path"})
        if not chunks or any(all(map(_free_of_nulls, each)) for each in chunks.values()):
            return False
        with opened(self.file, metadata=self.metadata) as handle:
            paths = handle.read([f"{leaf}.path"], use_threads=False)
        return bool(arrow.member_of(paths[top], top, name).null_count)

    def height(self, names: list[str]) -> int:
        """How many rows of these columns to decode at a time."""
        piece = min(_PIECE_BYTES, max(settings.memory() // 32, 1 << 20))
        return max(piece // max(sum(self.sizes[name].row for name in names), 1), 1)

    def scan(self, names: list[str]) -> dict[str, arrow.ColumnType]:
        """Read some columns in full, and return the types that their values show."""
        found: dict[str, arrow.ColumnType] = {}
        with opened(self.file, metadata=self.metadata) as handle:
            for group in range(self.metadata.num_row_groups):
                for piece in pieces(handle, group, names, self.height(names)):
                    for name, seen in zip(piece, map(arrow.seen, piece.values()), strict=True):
                        found[name] = arrow.widen(found[name], seen) if name in found else seen
        return found


def read_footer(options: Options, lengths_vary: bool, path: str) -> Footer:
    """Read a file's footer, and scan the columns whose type depends on their values.

    With `lengths_vary`, lists count as ragged, and are not read to see whether they are.
    """
    file, types, sizes, unsure = File(path), {}, {}, []
    with opened(file) as handle:
        metadata, schema = handle.metadata, handle.schema_arrow
        stored = {each.name: each for each in schema}
        chunks = _chunks_by_column(metadata, stored)
    for name in options.fields or options.pick(stored, path):
        top = holder(name, stored, path)
        empty = arrow.member_of(pa.nulls(0, stored[top].type), top, name, path)
        types[name] = declared = arrow.seen(empty)
        nullable = declared.shape or stored[top].nullable or name != top
        may_have_nulls = bool(nullable) and not all(map(_free_of_nulls, chunks[top]))
        if metadata.num_rows and _depends_on_values(declared, may_have_nulls, lengths_vary):
            unsure.append(name)
        elif may_have_nulls and declared.kind in ("text", "bytes") and not declared.shape:
            types[name] = replace(declared, missing=True)  # the field is the same, but has Nones
        sizes[name] = _stored_size(declared, chunks[top], metadata.num_rows)
    in_file = in_schema(schema)
    features = {name: feature_of(name, in_file, schema) for name in types}
    footer = Footer(file, metadata, frozenset(stored), features, types, sizes)
    coded = [
        name for name in types if _may_understate_size(types[name], chunks[holder(name, stored)])
    ]
    if coded and metadata.num_rows:
        with arrow.reporting_damage(path):
            sizes |= _measure_dictionaries(footer, coded)
    for name, seen in footer.scan(unsure).items() if unsure else ():
        ragged = lengths_vary and seen.shape
        types[name] = (
            replace(seen, shape=types[name].shape[:1] + seen.shape[1:]) if ragged else seen
        )
    return footer


def fields_of(footers: list[Footer], options: Options) -> dict[str, Field]:
    """The fields that hold the rows of all files."""
    # A file without rows shows no lengths of lists, and often not even the right types.
    footers = [footer for footer in footers if footer.metadata.num_rows] or footers
    first, rows = footers[0], sum(footer.metadata.num_rows for footer in footers)
    for footer in footers:
        check_same_columns(footer.types, footer.file.path, first.types, first.file.path)
    fields = {}
    for name in first.types:
        size = sum(footer.sizes[name].total for footer in footers)
        fields[name] = (
            _common_type(footers, name).field(name in options.ragged).with_measured_size(size, rows)
        )
    return fields


def _common_type(footers: list[Footer], name: str) -> arrow.ColumnType:
    """Return the type that holds a column's values in all files, or raise if they conflict."""
    paths = [footer.file.path for footer in footers]
    known = arrow.common_type([footer.types[name] for footer in footers], paths, name)
    if known.field().dtype.kind == "f":
        # Nulls or floats in one file make floats of the ints in all, unless that would round any.
        wide = [footer for footer in footers if footer.types[name].dtype in (np.int64, np.uint64)]
        scans = parallel_map(partial(Footer.scan, names=[name]), wide)
        if any(found.big for scan in scans for found in scan.values()):
            return arrow.ANYTHING
    return known


def _chunks_by_column(metadata: Any, stored: Collection[str]) -> dict[str, list[Any]]:
    """Group the metadata of column chunks by top-level column.

    A nested column has a chunk for each leaf, under a dotted path. A name may have dots too.
    """
    chunks: dict[str, list[Any]] = defaultdict(list)
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    schema, heights = metadata.schema, [group.num_rows for group in groups]
    if sum(heights) != metadata.num_rows or min(heights, default=0) < 0:
        raise pa.ArrowInvalid(f"its row groups do not add up to its {metadata.num_rows:,} rows")
    if any(group.num_columns != metadata.num_columns for group in groups):
        raise pa.ArrowInvalid("a row group has other columns than its schema")
    for number in range(metadata.num_columns if groups else 0):
        of_leaf = [group.column(number) for group in groups]
        # Asked for the statistics of a chunk of another type, Arrow would abort the process.
        if {chunk.physical_type for chunk in of_leaf} != {schema.column(number).physical_type}:
            raise pa.ArrowInvalid(f"column {number} has chunks of another type")
        names = of_leaf[0].path_in_schema.split(".")
        for top in filter(
            stored.__contains__, (".".join(names[: n + 1]) for n in range(len(names)))
        ):
            chunks[top] += of_leaf
    return chunks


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


def _stored_size(declared: arrow.ColumnType, chunks: list[Any], rows: int) -> ColumnSize:
    """Estimate a column's decoded size from the footer alone."""
    items = sum(chunk.num_values for chunk in chunks)
    if declared.dtype is None or not declared.dtype.hasobject:
        width = 8 if declared.dtype is None else declared.dtype.itemsize
        total = items * width + 8 * rows * bool(declared.shape)
    else:
        overhead = 64 if declared.kind == "object" else 8
        total = sum(chunk.total_uncompressed_size for chunk in chunks) + overhead * items
    return ColumnSize(total, -(-total // max(rows, 1)))


def _may_understate_size(declared: arrow.ColumnType, chunks: list[Any]) -> bool:
    """Whether the footer may understate a column's size: a dictionary stores each value once."""
    textual = declared.dtype is not None and declared.dtype.hasobject
    return textual and any(chunk.has_dictionary_page for chunk in chunks)


def _measure_dictionaries(footer: Footer, names: list[str]) -> dict[str, ColumnSize]:
    """Estimate the sizes of dictionary-encoded columns from the start of the file."""
    metadata, sizes = footer.metadata, {}
    group = next(n for n in range(metadata.num_row_groups) if metadata.row_group(n).num_rows)
    flat = [
        n
        for n in names
        if footer.types[n].kind != "object" and not footer.types[n].shape and "/" not in n
    ]
    with opened(footer.file, metadata=metadata, read_dictionary=flat) as handle:
        sample = next(pieces(handle, group, names, _SAMPLE_ROWS))
    for name, column in sample.items():
        field = arrow.seen(column).field(ragged=True)
        mean = longest = size_of(arrow.values_of(column, field)) // len(column)
        if pa.types.is_dictionary(column.type) and len(column.dictionary):
            lengths = pc.binary_length(column.dictionary).to_numpy(zero_copy_only=False)
            mean, longest = max(mean, int(lengths.mean())), int(lengths.max())
        known = footer.sizes[name]
        sizes[name] = ColumnSize(
            max(known.total, mean * metadata.num_rows), max(known.row, mean, longest // 16)
        )
    return sizes
