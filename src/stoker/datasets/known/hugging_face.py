"""Converts a Hugging Face `Dataset` to steps that give the samples of its own format.

Numbers, lists of them and text are gathered from its Arrow table. The library is asked for the
other columns, a batch at a time.
"""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from stoker.arrays import DType, Ints
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.field import OBJECTS, Field
from stoker.batch.values import Blobs, Ragged, Values, as_array, objects
from stoker.datasets.equality import identical
from stoker.errors import NoFastPath
from stoker.formats.options import Options
from stoker.query import plan
from stoker.query.step import Needs, Reading, Request, Step
from stoker.steps.stored import Stored

_CHECKED_ROWS = 4
_checked: set[object] = set()  # the forms and types of column that have been compared


@dataclass(frozen=True)
class Form:
    """How a dataset's samples are asked for and used."""

    format_type: str | None
    one_by_one: bool  # whether each is needed as a Python object, where numbers could stay arrays
    by_getitem: bool  # whether they come from `__getitem__`, and not from `__getitems__`

    @property
    def keeps_scalars(self) -> bool:
        """NumPy's format casts arrays, but gives the numbers of a single row as they are stored."""
        return self.by_getitem and self.format_type == "numpy"

    def dtype_of(self, stored: Field) -> DType:
        """Python's floats collate to float64. The other formats make float32 of all floats."""
        if self.keeps_scalars and not stored.shape:
            return stored.dtype
        if stored.dtype.kind == "f":
            return np.dtype(np.float64 if self.format_type is None else np.float32)
        return np.dtype(np.int64) if stored.dtype.kind in "iu" else stored.dtype


def is_dataset(dataset: Any) -> bool:
    return type(dataset) is getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)


def convert(dataset: Any, names: Iterator[str], form: Form) -> tuple[Step, dict[str, str]]:
    """Return a step, and the name of its field for each key of a sample."""
    from stoker.formats.columns.frames.hugging_face import open_dataset

    style = dataset.format
    if style["type"] not in (None, "torch", "numpy") or style["format_kwargs"]:
        raise NoFastPath("it has a transform, or a format other than Python's, torch's or NumPy's")
    if style["output_all_columns"] or not len(dataset):
        raise NoFastPath("its columns are in two formats, or it has no rows")
    columns = [name for name in dataset.column_names if name in style["columns"]]
    features = dataset.info.features
    plain = tuple(x for x in columns if _is_plain(dataset.data.column(x), features[x], form))
    if not plain:
        raise NoFastPath("none of its columns holds plain numbers or text")
    fields = {column: next(names) for column in columns}
    stored = Stored(open_dataset(dataset, Options(plain)))
    _check(stored, dataset, form)
    return Formatted(stored, dataset, fields, form), fields


class Formatted(Step):
    """Gives the columns of a dataset under the names in `fields`, as its format would."""

    is_rowwise = True

    def __init__(self, stored: Stored, dataset: Any, fields: dict[str, str], form: Form) -> None:
        self.inputs = (stored,)
        self._form = form
        self._stored = _plain_fields(stored)
        self._plain = {name: column for column, name in fields.items() if column in self._stored}
        self._others = {name: column for column, name in fields.items() if name not in self._plain}
        if self._others:
            self._library = _with_columns(dataset, list(self._others.values()))
        made = dict.fromkeys(fields.values(), OBJECTS)
        made |= {name: self._field_for(self._stored[x]) for name, x in self._plain.items()}
        hidden = {name: stored.schema.fields[name] for name in stored.schema.hidden}
        self.schema = stored.schema.next(fields=made | hidden, python=bool(self._others))

    def read(self, request: Request) -> Reading:
        plain = request.wanted.keys() & self._plain.keys()
        others = request.wanted.keys() & self._others.keys()
        hidden = {name: request.wanted[name] for name in request.wanted.keys() - plain - others}
        wanted = hidden | {self._plain[name]: LOOSE for name in plain}
        [found] = yield Needs([(self.inputs[0], request.of(wanted))], python=bool(others))
        batch = {name: found[name] for name in hidden}
        for name in plain:
            batch[name] = self._formatted(name, found[self._plain[name]])
        if others:
            columns = _ask(self._library, request.rows, self._form)
            batch |= {name: objects(iter(columns[self._others[name]])) for name in others}
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "by the Dataset itself" if wanted.keys() & self._others.keys() else ""

    def _field_for(self, stored: Field) -> Field:
        # A Python list is collated item by item, and not into one tensor.
        is_list = stored.ragged or (stored.shape and self._form.format_type is None)
        if stored.kind != "array" or is_list or self._form.one_by_one:
            return OBJECTS.with_measured_size(8 * stored.size)
        return replace(stored, dtype=self._form.dtype_of(stored))

    def _formatted(self, name: str, values: Values) -> Values:
        flat = values.values if isinstance(values, Ragged) else values
        if isinstance(values, Blobs) or flat.dtype.hasobject:
            return as_array(values)
        dtype = self._form.dtype_of(self._stored[self._plain[name]])
        if self.schema.fields[name].kind == "array":
            return flat.astype(dtype, copy=False)
        items: Any = flat.tolist() if self._form.format_type is None else flat.astype(dtype)
        if self._form.format_type == "torch":
            tensor = torch.from_numpy(items)
            lengths = values.lengths.tolist() if isinstance(values, Ragged) else None
            return objects(tensor.unbind() if lengths is None else tensor.split_with_sizes(lengths))
        if isinstance(values, Ragged):
            return objects(items[a:b] for a, b in pairwise(values.offsets.tolist()))
        return objects(iter(items))


def _plain_fields(stored: Stored) -> dict[str, Field]:
    return {
        x: field for x, field in stored.source.fields.items() if field.kind in ("array", "text")
    }


def _with_columns(dataset: Any, columns: list[str]) -> Any:
    """Unlike `with_format`, this makes no deep copy."""
    clone = copy.copy(dataset)
    clone.set_format(dataset.format["type"], columns)
    return clone


def _ask(dataset: Any, rows: Ints, form: Form) -> Any:
    """Return the library's values of some rows, by column."""
    if not form.by_getitem or not len(rows):
        return dataset[rows.tolist()]
    samples = [dataset[row] for row in rows.tolist()]
    return {column: [sample[column] for sample in samples] for column in samples[0]}


def _is_plain(column: Any, feature: Any, form: Form) -> bool:
    """Whether a column holds nothing whose form depends on the other rows of its batch."""
    import pyarrow as pa
    import pyarrow.compute as pc

    depth = 0
    while hasattr(feature, "feature") and not column.null_count:
        column, feature, depth = pc.list_flatten(column), feature.feature, depth + 1
    if column.null_count or type(feature).__name__ not in ("Value", "ClassLabel"):
        return False
    if column.type in (pa.string(), pa.large_string()):
        return not depth and form.format_type != "numpy"  # which has strings of its own
    # Empty lists of lists have no type, and uint64 has none that the formats agree on.
    if (depth > 1 and form.format_type is not None) or column.type == pa.uint64():
        return False
    if column.type == pa.bool_():  # one by itself becomes an array without axes
        return bool(depth) or not form.keeps_scalars
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def _check(stored: Stored, dataset: Any, form: Form) -> None:
    """Compare a few rows with the library's, in case another version formats them otherwise."""
    types = {name: dataset.data.column(name).type for name in _plain_fields(stored)}
    columns = [name for name, kind in types.items() if (form, kind) not in _checked]
    if not columns:
        return
    step = Formatted(stored, dataset, {x: x for x in columns}, replace(form, one_by_one=True))
    rows = np.linspace(0, step.schema.length - 1, _CHECKED_ROWS).astype(np.int64)
    found = plan.read(step, Request(rows, dict.fromkeys(columns, LOOSE)))
    expected = _ask(_with_columns(dataset, columns), rows, form)
    for name in columns:
        if not identical(found[name].tolist(), list(expected[name])):
            raise NoFastPath(f"its column {name!r} is formatted in a way that is not known")
        _checked.add((form, types[name]))
