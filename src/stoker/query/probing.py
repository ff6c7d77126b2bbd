"""Chooses the few rows from which `map` learns what its function returns.

A result that varies in length shows that best on the shortest and the longest input.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Ints, ints
from stoker.batch.box import LOOSE
from stoker.batch.field import Field
from stoker.batch.nested import children
from stoker.batch.values import Batch, as_array, size_of
from stoker.query import plan
from stoker.query.step import Request, Step
from stoker.sources.segments import HIDDEN

TRIES = 16  # rows that may be unreadable before one shows what a field holds
_FIRST_ROWS = 64  # rows whose lengths are compared at first
_MOST_ROWS, _MOST_BYTES = 1 << 16, 1 << 24  # how far to search for a row of another length


@dataclass(frozen=True)
class Probe:
    """Rows on which to try the user's function.

    `ragged` names the inputs whose results stay ragged even if they agree on these rows.
    """

    rows: Ints
    ragged: frozenset[str]


def first_rows(step: Step) -> Ints:
    return np.arange(min(step.schema.length, _FIRST_ROWS))


def one_row(step: Step, row: int) -> Probe:
    return Probe(ints([row]), frozenset(_ragged(step)))


def probes(step: Step, given: Batch | None) -> list[Probe]:
    """Return the probes to try, the most informative first, or none if no field varies in size.

    The second has fewer rows, in case the function fails on a row that it will never be given.
    """
    fields = {name: step.schema.fields[name] for name in step.schema.visible if name not in HIDDEN}
    ragged = _ragged(step)
    varying = [name for name, field in fields.items() if name in ragged or _is_sized(field)]
    if not varying:
        return []
    first = first_rows(step)
    found = plan.read(step, Request(first, dict.fromkeys(varying, LOOSE), probe=True, given=given))
    columns = {name: as_array(values) for name, values in found.items()}
    lengths = {name: ints(list(map(_length, column))) for name, column in columns.items()}
    by_length = [row for name in varying for row in _extremes(lengths[name])]
    by_size = [row for name in varying for row in _extremes(ints(list(map(_size, columns[name]))))]

    # Results that agree prove nothing if the rows do too, or if Python has made the lengths.
    proves_nothing = step.schema.python or len(set(by_length)) == 1
    few = Probe(np.unique(by_length), frozenset(ragged if proves_nothing else ()))

    rows, stay_ragged = by_length + by_size, set(few.ragged)
    if given is None and not step.schema.python:
        for name in set(ragged) & set(varying):
            if (others := _other_length(step, name, lengths[name])) is None:
                stay_ragged.add(name)
            else:
                rows += others
    return [Probe(np.unique(rows), frozenset(stay_ragged)), few]


def _ragged(step: Step) -> list[str]:
    return [name for name, f in step.schema.fields.items() if f.ragged and not f.stacked]


def _is_sized(field: Field) -> bool:
    return field.kind in ("text", "bytes", "object")


def _extremes(sizes: Ints) -> list[int]:
    """The shortest row that is not empty, since an empty one shows no type, and the longest."""
    return [int(np.where(sizes > 0, sizes, sizes.max()).argmin()), int(sizes.argmax())]


def _length(row: Any) -> int:
    sized = row.ndim if isinstance(row, np.ndarray) else hasattr(row, "__len__")
    return len(row) if sized else 0


def _size(row: Any) -> int:
    """The characters and items in a row, at any depth."""
    if isinstance(row, np.ndarray) and not row.dtype.hasobject:
        return row.size
    if isinstance(row, Mapping | list | tuple):
        return len(row) + sum(map(_size, children(row)))
    return _length(row)


def _other_length(step: Step, name: str, lengths: Ints) -> list[int] | None:
    """A later row of another length, if `lengths` all agree. None if the search is given up."""
    start, size = len(lengths), 0
    while (lengths == lengths[0]).all() and start < step.schema.length:
        if start >= _MOST_ROWS or size > _MOST_BYTES:
            return None
        rows = np.arange(start, min(2 * start, step.schema.length))
        values = plan.read_field(step, name, rows, LOOSE)
        if len(odd := np.flatnonzero(ints(list(map(_length, as_array(values)))) != lengths[0])):
            return [int(rows[odd[0]])]
        start, size = 2 * start, size_of(values)
    return []
