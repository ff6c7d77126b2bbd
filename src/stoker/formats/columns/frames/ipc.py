"""Arrow's own files and streams, Feather, and so the folders of Hugging Face's `save_to_disk`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.arrays import address
from stoker.errors import DataError
from stoker.formats.columns import arrow
from stoker.formats.columns.frames.columns import readers_of
from stoker.formats.columns.frames.source import Frame
from stoker.formats.options import Options
from stoker.runtime import settings
from stoker.runtime.progress import progress
from stoker.runtime.threads import check_stopped
from stoker.sources.segments import Segments
from stoker.storage import limits
from stoker.storage.files import File
from stoker.storage.paths import Paths
from stoker.storage.spool import Spool

_BARE_TYPE = re.compile(r"(: |=)null|struct<>|run_end_encoded|\[0\]")


def open_source(paths: Paths, options: Options) -> Frame:
    return open_files([File(path) for path in paths], options)


def open_files(files: list[File], options: Options) -> Frame:
    paths, tables = [file.path for file in files], []
    with progress("Opening", len(files)) as advance:
        for file in files:
            file.check()
            with arrow.reporting_damage(file.path):
                table = _mapped(file, options)
                tables.append(_decoded(file, options) if table is None else table)
            _check_bare_items(tables[-1], file)
            advance(1)
    _validate(tables, paths)
    segments = Segments.of(paths, [len(table) for table in tables])
    columns = readers_of(tables, paths, options)
    return Frame(columns, segments, partial(open_files, files, options), files=files)


def _batches(source: Any, file: File, options: Options) -> tuple[Any, Iterator[Any]]:
    """Return the schema and the record batches of the wanted columns, in either of the formats."""
    if file.head(6) == b"ARROW1":
        reader = pa.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = iter(reader := pa.ipc.open_stream(source))
        # Arrow takes a stream that was cut between two batches for a whole one.
        if file.read(file.size - 4, 4).any() or file.read(file.size - 8, 4).tolist() != [255] * 4:
            message = "the stream has no end marker, so it is truncated or still being written."
            raise DataError(f"{message} Copy it again, or close its writer.", file.path)
    names = options.pick(reader.schema.names, file.path) if options.fields else None
    if names is None:
        return reader.schema, batches
    schema = pa.schema(map(reader.schema.field, names), reader.schema.metadata)
    return schema, (batch.select(names) for batch in batches)


def _mapped(file: File, options: Options) -> Any:
    """Return a table in the file's memory map, or None if it is compressed or has no map."""
    if not settings.may_map() or (memory := file.mapped()) is None:
        return None
    schema, batches = _batches(pa.py_buffer(memory), file, options)
    kept, inside = list[Any](), range(address(memory), address(memory) + len(memory) + 1)
    for batch in batches:
        check_stopped()
        batch.validate()  # the sizes of its buffers, before anything looks into them
        # Buffers outside the map have been decompressed, and would escape the budget.
        buffers = (buffer for column in batch.columns for buffer in column.buffers() if buffer)
        if not kept and not all(buffer.address in inside for buffer in buffers):
            return None
        kept += [batch] if len(batch) else []
    return pa.Table.from_batches(kept, schema)


def _decoded(file: File, options: Options) -> Any:
    """Return a plain copy of the table: in memory, or beyond the budget in the cache folder."""
    with file.open() as stream, Spool(f"The decoded table of {file.path}") as spool:
        schema, batches = _batches(stream, file, options)
        ends = [0]
        for batch in batches:
            check_stopped()
            batch.validate(full=True)  # the writer trusts offsets, and aborts on a bad one
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), schema) as writer:
                writer.write_batch(batch)
            spool.write(np.frombuffer(sink.getvalue(), np.uint8))
            ends.append(spool.size)
        file.check()
        memory = pa.py_buffer(spool.finish())
    streams = (pa.ipc.open_stream(memory[start:stop]) for start, stop in pairwise(ends))
    return pa.Table.from_batches([next(stream) for stream in streams], schema)


def _check_bare_items(table: Any, file: File) -> None:
    """Some types take no bytes for an item, so that a small file can have lists of any length."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if _BARE_TYPE.search(str(column.type)):
            size = 8 * sum(map(_listed_items, column.chunks))
            limits.check_inflation(size, file.size, file.path, name, "leave it out with fields=")


def _listed_items(array: Any) -> int:
    """Count the items of an array's lists and dictionaries, at all depths."""
    if pa.types.is_struct(array.type):
        return sum(_listed_items(array.field(n)) for n in range(array.type.num_fields))
    inner = getattr(array, "dictionary" if pa.types.is_dictionary(array.type) else "values", None)
    return 0 if inner is None else len(inner) + _listed_items(inner)


def _validate(tables: list[Any], paths: list[str]) -> None:
    """Have Arrow check the offsets that it will trust.

    Text that is plain in all files is left out, since it is checked as it is gathered.
    """
    forms = defaultdict(set)
    for table in tables:
        for each, column in zip(table.schema, table.columns, strict=True):
            forms[each.name].add(None if column.null_count else str(each.type))
    for table, path in zip(tables, paths, strict=True):
        with arrow.reporting_damage(path):
            for name, column in zip(table.column_names, table.columns, strict=True):
                column.validate(full=forms[name] not in ({"string"}, {"large_string"}))
