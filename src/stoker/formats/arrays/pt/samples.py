"""Turns the lists in a `.pt` file that have an item for each row into an array for each field."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.batch.rows import field_of, from_rows
from stoker.batch.values import as_array
from stoker.errors import DataError, listing
from stoker.formats.arrays.pt.pickles import Number
from stoker.formats.options import Options
from stoker.runtime.threads import check_stopped
from stoker.sources.layouts import Compressed, InFile, InMemory, Layout, read_whole
from stoker.storage.files import File


def columns(samples: list[dict[str, Layout]], options: Options, file: File) -> dict[str, Layout]:
    """Return a layout for each wanted field, with the samples along its first axis."""
    names = options.pick(samples[0], file.path)
    for row, sample in enumerate(samples):
        if odd := set(names) - sample.keys() if options.fields else sample.keys() ^ set(names):
            message = f"only one of this sample and the first has {listing(sorted(odd), 5)}."
            remedy = "Save lists as tensors, or choose shared fields with fields=."
            raise DataError(f"{message} {remedy}", file.path, None, row)
    return {name: _column([sample[name] for sample in samples], file) for name in names}


def plain_column(items: Sequence[Any]) -> Layout | None:
    """Return the layout of numbers or text, or of flat lists of those. None for other items."""

    def plain(value: Any) -> Any:
        return value.value if isinstance(value, Number) else value

    rows = [list(map(plain, item)) if type(item) is list else plain(item) for item in items]
    values = (value for row in rows for value in (row if type(row) is list else [row]))
    is_plain = all(isinstance(value, int | float | str | bytes | None) for value in values)
    return _in_memory(rows) if is_plain else None


def _column(rows: list[Layout], file: File) -> Layout:
    first = rows[0]
    if all(
        isinstance(x, InFile) and (x.dtype, x.shape) == (first.dtype, first.shape) for x in rows
    ):
        # They lie at no regular steps, so they are copied together on first use, within the budget.
        return Compressed(
            first.dtype, (len(rows), *first.shape), False, partial(_pieces, rows, file), file
        )
    return _in_memory([_array(row)[()] for row in rows])


def _in_memory(rows: list[Any]) -> Layout:
    values = from_rows(rows)
    array = as_array(values)
    return InMemory(array, field_of(values) if array.dtype == object else None)


def _pieces(rows: list[Layout], file: File) -> Iterator[bytes]:
    for row in rows:
        check_stopped()
        yield _array(row).tobytes()
    file.check()


def _array(layout: Layout) -> np.ndarray:
    assert isinstance(layout, InFile | InMemory)
    return read_whole(layout)
