"""Reads the length of every row of some fields, for packing and for batches by length."""

from collections.abc import Sequence

import numpy as np

from stoker.arrays import SECTION, Array, Ints, ints, narrow_type, slices
from stoker.batch.box import LOOSE, SHAPE, Box
from stoker.batch.field import Field
from stoker.batch.values import Ragged, Values, as_array
from stoker.errors import DataError
from stoker.query.plan import Plan
from stoker.query.step import PYTHON_ROWS, Request, Step, bytes_per_row
from stoker.runtime import settings
from stoker.runtime.notices import notice
from stoker.runtime.progress import progress
from stoker.runtime.threads import current_pool

_MOST_BYTES = 1 << 25  # of values in one read, should the format have no offsets


def read_lengths(
    step: Step, names: Sequence[str], axis: int = 0, skips_bad_rows: bool = False
) -> dict[str, Array]:
    """Return the size of an axis of each row, as `narrow_type`. Of offsets, nothing else is read.

    With `skips_bad_rows`, a row that cannot be read gets the length of another. Bad rows are
    then spread over the batches, each of which has good ones to replace them.
    """
    schema = step.schema
    wanted = {name: SHAPE if axis else _box_for(name, schema.field(name)) for name in names}
    rows_per_read = min(_MOST_BYTES, settings.memory() // 32) // max(bytes_per_row(step, names), 1)
    rows_per_read = min(rows_per_read, PYTHON_ROWS if schema.python else SECTION)
    sections = slices(schema.length, rows_per_read)
    if schema.python:
        notice(
            f"To learn the lengths of {names[0]!r}, your function is run on all rows now, and "
            "again in every epoch. Put .cache() after the .map to run it once."
        )
    lengths: dict[str, Array] = {name: np.full(schema.length, -1, np.int32) for name in names}

    def read(section: slice) -> None:
        try:
            plan = Plan(step, Request(np.arange(section.start, section.stop), wanted))
            batch = pool.run(plan.finish)
        except DataError:
            if not skips_bad_rows:
                raise
            if (middle := (section.start + section.stop) // 2) > section.start:
                read(slice(section.start, middle))
                read(slice(middle, section.stop))
            return
        for name, values in batch.items():
            found = as_array(values)[:, axis] if wanted[name] is SHAPE else lengths_of(values)
            if narrow_type(found.max(initial=0)) != np.int32:
                lengths[name] = ints(lengths[name])
            lengths[name][section] = found

    with current_pool() as pool, progress("Reading lengths", len(sections)) as advance:
        for section in sections:
            read(section)
            advance(1)
    for found in lengths.values() if skips_bad_rows else ():
        bad, good = np.flatnonzero(found < 0), found[found >= 0]
        found[bad] = good[bad % len(good)] if len(good) else 0
    # `read` refers to itself, and so would hold the arrays until the collector runs.
    return {name: lengths.pop(name) for name in list(lengths)}


def lengths_of(values: Values) -> Ints:
    """Return the size of each row's first axis."""
    return values.lengths if isinstance(values, Ragged) else ints(list(map(len, values)))


def _box_for(name: str, field: Field) -> Box:
    if not field.shape:
        remedy = "Name a field of lists, such as the token ids that a tokenizer in .map returns."
        raise DataError(f"expected rows that have a length, found {field}. {remedy}", field=name)
    # A list of lists that differ in length has no shape.
    is_uneven = field.dtype.hasobject or (None in field.shape[1:] and not field.decoding)
    return LOOSE if is_uneven else SHAPE
