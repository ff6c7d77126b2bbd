"""The records that a function of the user's yields for each file, as a stream."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from stoker.batch import generators
from stoker.batch.rows import field_of, from_rows
from stoker.batch.values import Batch
from stoker.errors import DataError, listing
from stoker.formats.options import Options
from stoker.sources.stream_source import Block, StreamSource
from stoker.storage.files import File
from stoker.storage.paths import Paths

_ROWS, _BYTES = 256, 1 << 22  # the most in a block

RecordReader = Callable[[str], Iterable[Any]]
_Record = Mapping[str, Any]


def open_stream(paths: Paths, options: Options, reader: RecordReader) -> StreamSource:
    """Open a stream of what `reader` yields. Its first records decide the fields."""
    with generators.preserve_rng_state():
        for path in paths:
            if rows := next(_record_blocks(reader, path), None):
                break
        else:
            raise DataError("the reader yields no record for any file. Check both.", paths[0])
    names, chosen = options.pick(rows[0], path), options.fields is not None
    batch = _batch(rows, names, chosen, path, 0)
    fields = {name: replace(field_of(batch[name]), guessed=True) for name in names}
    # A Python list is ragged by nature, whatever the first rows show.
    for name, field in fields.items():
        if isinstance(rows[0][name], list) and field.shape:
            fields[name] = replace(field, shape=(None, *field.shape[1:]))
    return StreamSource(fields, partial(_blocks, reader, names, chosen), python=True)


def _copy_record(record: Any) -> _Record:
    """Copy a record, since a reader may fill one dict or array again and again."""
    items = record.items() if isinstance(record, Mapping) else [("data", record)]
    return {
        name: value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
        for name, value in items
    }


def _records_of(reader: RecordReader, path: str) -> Iterator[Any]:
    """Call the reader on a file, or on a copy of one that it could not open by its path."""
    with File(path).on_disk() as local:
        yield from reader(local)


def _record_blocks(reader: RecordReader, path: str) -> Iterator[list[_Record]]:
    """The rows of each block. The size of its first row decides how many there are."""
    records = map(_copy_record, _records_of(reader, path))
    for first in records:
        # Ranks that share a file split it by blocks, so saved states depend on these sizes.
        size = sum(
            len(v) if isinstance(v, str | bytes) else getattr(v, "nbytes", 64)
            for v in first.values()
        )
        yield [first, *islice(records, min(_BYTES // max(size, 1), _ROWS - 1))]


def _blocks(reader: RecordReader, names: list[str], chosen: bool, path: str) -> Iterator[Block]:
    first = 0
    for rows in _record_blocks(reader, path):
        yield Block.ready(_batch(rows, names, chosen, path, first), len(rows))
        first += len(rows)


def _batch(rows: list[_Record], names: list[str], chosen: bool, path: str, first: int) -> Batch:
    """Collate records. They may have further fields only if the user has `chosen` the `names`."""
    expected = set(names)
    for number, row in enumerate(rows, first):
        if not (row.keys() >= expected if chosen else row.keys() == expected):
            problem = f"expected the fields {listing(names)} from the reader, found {listing(row)}."
            remedy = "Yield the same ones, or choose with fields=."
            raise DataError(f"{problem} {remedy}", path, row=number)
    return {name: from_rows([row[name] for row in rows]) for name in names}
