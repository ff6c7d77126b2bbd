"""Converts a Hugging Face `Dataset` to steps that give the samples of its own format.

Numbers, lists of them and text are gathered from its Arrow table. The library is asked for the
other columns, a batch at a time.
"""

import copy
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from stoker.arrays import DType
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.field import OBJECTS, Field
from stoker.batch.values import Blobs, Ragged, Values, as_array, objects
from stoker.datasets.lifting.equality import identical
from stoker.errors import NoFastPath
from stoker.formats.options import Options
from stoker.query import plan
from stoker.query.step import Needs, Reading, Request, Step
from stoker.steps.stored import Stored

_CHECKED_ROWS = 4


def is_dataset(dataset: Any) -> bool:
    return type(dataset) is getattr(sys.modules.get("datasets.arrow_dataset"), "Dataset", None)


def convert(dataset: Any, names: Iterator[str], one_by_one: bool) -> tuple[Step, dict[str, str]]:
    """Return a step, and the name of its field for each key of a sample."""
    from stoker.formats.columns.frames.hugging_face import open_dataset

    style = dataset.format
    if style["type"] not in (None, "torch", "numpy") or style["format_kwargs"]:
        raise NoFastPath("it has a transform, or a format other than Python's, torch's or NumPy's")
    if style["output_all_columns"] or not len(dataset):
        raise NoFastPath("its columns are in two formats, or it has no rows")
    columns = [name for name in dataset.column_names if name in style["columns"]]
    plain = tuple(name for name in columns if _is_plain(dataset, name))
    if not plain:
        raise NoFastPath("none of its columns holds plain numbers or text")
    fields = {column: next(names) for column in columns}
    stored = Stored(open_dataset(dataset, Options(plain)))
    step = Formatted(stored, dataset, fields, one_by_one)
    _check(Formatted(stored, dataset.select_columns(list(step.plain.values())), fields, True))
    return step, fields


def have_different_formats(steps: Iterable[Step]) -> bool:
    parts = (part for step in steps for part in step.walk() if isinstance(part, Formatted))
    return len({part.dataset.format["type"] for part in parts}) > 1


class Formatted(Step):
    """Gives the columns of a dataset under the names in `fields`, as its format would.

    With `one_by_one` it gives a Python object for each sample. Otherwise, numbers that collate
    would stack stay together in one array.
    """

    is_rowwise = True

    def __init__(
        self, stored: Stored, dataset: Any, fields: dict[str, str], one_by_one: bool
    ) -> None:
        self.inputs, self._style, self.dataset = (stored,), dataset.format["type"], dataset
        known = {c: f for c, f in stored.source.fields.items() if f.kind in ("array", "text")}
        shown = {fields[c]: c for c in dataset.column_names if c in fields}
        self.plain = {name: column for name, column in shown.items() if column in known}
        self._others = {name: column for name, column in shown.items() if column not in known}
        self._library = copy.copy(dataset)
        self._library.set_format(self._style, list(self._others.values()))
        made = dict.fromkeys(shown, OBJECTS)
        for name, column in self.plain.items():
            field = known[column]
            # A Python list is collated item by item, and not into one tensor.
            stacks = not field.ragged and not (field.shape and self._style is None)
            if field.kind == "array" and stacks and not one_by_one:
                made[name] = replace(field, dtype=self._dtype(field.dtype))
            else:
                made[name] = OBJECTS.with_measured_size(8 * field.size)
        hidden = {name: stored.schema.fields[name] for name in stored.schema.hidden}
        self.schema = stored.schema.next(fields=made | hidden, python=bool(self._others))

    def read(self, request: Request) -> Reading:
        own = request.wanted.keys() & self.plain.keys()
        others = request.wanted.keys() & self._others.keys()
        wanted = {name: box for name, box in request.wanted.items() if name not in own | others}
        wanted |= {self.plain[name]: LOOSE for name in own}
        [found] = yield Needs([(self.inputs[0], request.of(wanted))], python=bool(others))
        batch = {name: found[name] for name in request.wanted.keys() - own - others}
        for name in own:
            batch[name] = self._formatted(found[self.plain[name]], self.schema.fields[name])
        if others:
            columns = self._library[request.rows.tolist()]
            batch |= {name: objects(iter(columns[self._others[name]])) for name in others}
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "by the Dataset itself" if wanted.keys() & self._others.keys() else ""

    def parameters(self) -> object:
        return self.dataset

    def _dtype(self, stored: DType) -> DType:
        """Python's floats collate to float64. The other formats make float32 of all floats."""
        if stored.kind == "f":
            return np.dtype(np.float64 if self._style is None else np.float32)
        return np.dtype(np.int64) if stored.kind in "iu" else stored

    def _formatted(self, values: Values, field: Field) -> Values:
        flat = values.values if isinstance(values, Ragged) else values
        if isinstance(values, Blobs) or flat.dtype.hasobject:
            return as_array(values)
        if field.kind == "array":
            return flat.astype(field.dtype, copy=False)
        items: Any = flat.tolist() if self._style is None else flat.astype(self._dtype(flat.dtype))
        if self._style == "torch":
            tensor = torch.from_numpy(items)
            lengths = values.lengths.tolist() if isinstance(values, Ragged) else None
            return objects(tensor.unbind() if lengths is None else tensor.split_with_sizes(lengths))
        if isinstance(values, Ragged):
            return objects(items[a:b] for a, b in pairwise(values.offsets.tolist()))
        return objects(iter(items))


def _is_plain(dataset: Any, name: str) -> bool:
    """Whether a column holds nothing whose form depends on the other rows of its batch."""
    import pyarrow as pa
    import pyarrow.compute as pc

    column, feature, depth = dataset.data.column(name), dataset.features[name], 0
    while hasattr(feature, "feature") and not column.null_count:
        column, feature, depth = pc.list_flatten(column), feature.feature, depth + 1
    if column.null_count or type(feature).__name__ not in ("Value", "ClassLabel"):
        return False
    if column.type in (pa.string(), pa.large_string()):
        return not depth and dataset.format["type"] != "numpy"  # which has strings of its own
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    # Empty lists of lists have no type, and uint64 has none that the formats agree on.
    is_list_of_numbers = depth <= 1 or dataset.format["type"] is None
    return (
        is_list_of_numbers
        and column.type != pa.uint64()
        and (is_number or column.type == pa.bool_())
    )


def _check(step: Formatted) -> None:
    """Compare a few rows with the library's, in case another version formats them otherwise."""
    rows = np.linspace(0, step.schema.length - 1, _CHECKED_ROWS).astype(np.int64)
    found = plan.read(step, Request(rows, dict.fromkeys(step.plain, LOOSE)))
    expected = step.dataset[rows.tolist()]
    for name, column in step.plain.items():
        if not identical(found[name].tolist(), list(expected[column])):
            raise NoFastPath(f"its column {column!r} is formatted in a way that is not known")
