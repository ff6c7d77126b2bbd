"""Numbers the distinct values of fields, for the steps that treat equal values as a group."""

from collections.abc import Sequence

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch.values import Blobs, Values, as_array
from stoker.errors import DataError
from stoker.query.plan import read_field
from stoker.query.step import Step


def group_numbers(step: Step, names: Sequence[str]) -> Ints:
    """Return each row's group. Rows are in one group if they agree in all of these fields.

    Groups are numbered in order of appearance, so the result does not depend on how values sort.
    """
    if not names:
        raise ValueError("expected the name of at least one field")
    for name in names:
        if step.schema.field(name).shape not in ((), (1,)):
            raise DataError("grouping needs one value a row. Choose another field.", field=name)
    numbers = number_values(read_field(step, names[0]))
    for name in names[1:]:
        others = number_values(read_field(step, name))
        numbers = number_values(numbers * (others.max(initial=0) + 1) + others)
    return numbers


def number_values(values: Values) -> Ints:
    """Number values in order of appearance. All missing ones get the same number."""
    if isinstance(values, Blobs):
        return _number_strings(values)
    array = as_array(values).ravel()
    if array.dtype.kind in "biufMm":
        return _number_by_sorting(array)
    seen: dict[object, int] = {}
    numbers = (seen.setdefault(x if x == x else None, len(seen)) for x in array.tolist())
    return np.fromiter(numbers, np.int64, len(array))


def _number_by_sorting(array: Array) -> Ints:
    _, first_rows, sorted_numbers = np.unique(array, return_index=True, return_inverse=True)
    return ints(np.argsort(np.argsort(first_rows))[sorted_numbers])


def _number_strings(strings: Blobs) -> Ints:
    import pyarrow as pa

    memory = [None, pa.py_buffer(ints(strings.offsets)), pa.py_buffer(strings.values)]
    column = pa.Array.from_buffers(pa.large_binary(), len(strings), memory)
    return ints(column.dictionary_encode().indices.to_numpy())
