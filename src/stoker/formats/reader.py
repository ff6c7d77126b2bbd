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
from stoker.errors import DataError, listing
from stoker.formats.blocks import Block, Streamed
from stoker.formats.options import Options
from stoker.storage.paths import Paths

_ROWS, _BYTES = 256, 1 << 22  # the most in a block

Reader = Callable[[str], Iterable[Any]]


def open_stream(paths: Paths, options: Options, reader: Reader) -> Streamed:
    with generators.untouched():
        for path in paths:
            if rows := next(_groups(reader, path), None):
                break
        else:
            raise DataError("the reader yields no record for any file. Check both.", paths[0])
    names = options.pick(rows[0], path)
    block = next(_blocks(lambda _: rows, names, options.fields is not None, path)).parse(
        slice(0, len(rows))
    )
    fields = {name: replace(field_of(block[name]), guessed=True) for name in names}
    # A Python list is ragged by nature, whatever the first rows show.
    for name, field in fields.items():
        if isinstance(rows[0][name], list) and field.shape:
            fields[name] = replace(field, shape=(None, *field.shape[1:]))
    return Streamed(
        fields, partial(_blocks, reader, names, options.fields is not None), python=True
    )


def _own(record: Any) -> Mapping[str, Any]:
    """A copy, since a reader may fill one dict or array again and again."""
    items = record.items() if isinstance(record, Mapping) else [("data", record)]
    return {
        name: value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
        for name, value in items
    }


def _groups(reader: Reader, path: str) -> Iterator[list[Mapping[str, Any]]]:
    records = map(_own, reader(path))
    while rows := list(islice(records, 1)):
        size = sum(
            len(v) if isinstance(v, str | bytes) else getattr(v, "nbytes", 64)
            for v in rows[0].values()
        )
        yield rows + list(islice(records, min(_BYTES // max(size, 1), _ROWS - 1)))


def _blocks(reader: Reader, names: list[str], chosen: bool, path: str) -> Iterator[Block]:
    first = 0
    for rows in _groups(reader, path):
        for place, row in enumerate(rows):
            if not (row.keys() >= set(names) if chosen else row.keys() == set(names)):
                message = (
                    f"expected the fields {listing(names)} from the reader, found {listing(row)}."
                )
                raise DataError(
                    f"{message} Yield the same ones, or choose with fields=.",
                    path,
                    None,
                    first + place,
                )
        yield Block.ready(
            {name: from_rows([row[name] for row in rows]) for name in names}, len(rows)
        )
        first += len(rows)
