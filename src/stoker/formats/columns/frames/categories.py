"""Gives the categories of Arrow's dictionaries one numbering, across chunks and files.

An `Enum` of polars lists its categories, but a `Categorical` does not: Arrow is given those of one
slice as they appear, and polars' own codes count the values of all columns in the order in which
its threads met them. So those are numbered here, by the column's name and for the whole process:
sorted, with those that a later frame brings after them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.arrays import Array, Ints, ints
from stoker.batch.field import INDEX, Field
from stoker.batch.reconciling import reconcile
from stoker.batch.values import Values
from stoker.formats.columns import arrow
from stoker.formats.columns.frames.column_reader import ColumnReader
from stoker.runtime import budget

_POLARS_NAMES: dict[str, list[str]] = {}  # by column


@dataclass(frozen=True, eq=False)
class Categories(ColumnReader):
    """Reads a column of categories. `codes` has the field's code for each stored one, and -1."""

    stored: Array
    field: Field
    codes: Ints | None = None

    def take(self, rows: Ints) -> Values:
        stored = self.stored[rows]
        return ints(stored) if self.codes is None else self.codes[stored]

    def for_sample(self) -> "Categories":
        """The stored codes, since the field's may depend on what else the process has opened."""
        return replace(self, codes=None)

    def numbered_as(self, names: list[Any]) -> "Categories":
        """Return the column with the codes of `names`, which include all of its present ones."""
        numbers = {name: code for code, name in enumerate(names)}
        codes = ints([*(numbers.get(name, -1) for name in self.field.names or ()), -1])
        codes = codes if self.codes is None else codes[self.codes]
        return Categories(self.stored, replace(self.field, names=names), codes)


def is_categorical(kind: Any) -> bool:
    return bool(pa.types.is_dictionary(kind) and not pa.types.is_nested(kind.value_type))


def of_dictionaries(columns: Sequence[tuple[str, Any]], name: str) -> Categories:
    """Number the categories of some files, given the path and chunked array of each."""
    runs: list[tuple[str, list[Any]]] = []  # of chunks with one type and dictionary
    for path, column in columns:
        for chunk in column.chunks:
            first = runs[-1][1][0] if runs and runs[-1][1][0].type == chunk.type else None
            if first is None or not first.dictionary.equals(chunk.dictionary):
                runs.append((path, []))
            runs[-1][1].append(chunk)
    found = [_of_one_dictionary(*run) for run in runs]
    found = found or [(replace(INDEX, names=[]), np.zeros(0, np.int32))]
    conversions = reconcile(name, [field for field, _ in found], [path for path, _ in runs])
    pairs = zip(conversions, found, strict=True)
    stored = np.concatenate(
        [each.convert_items(codes) for each, (_, codes) in pairs], dtype=np.int32
    )
    budget.hold(stored, stored.nbytes)
    return Categories(stored, conversions[0].field)


def _of_one_dictionary(path: str, chunks: list[Any]) -> tuple[Field, Array]:
    """A dictionary may repeat a value, or hold a null."""
    numbers: dict[Any, int] = {}
    with arrow.reporting_damage(path):
        names = arrow.to_python(chunks[0].dictionary)
    found = [-1 if name is None else numbers.setdefault(name, len(numbers)) for name in names]
    indices = pa.chunked_array([chunk.indices for chunk in chunks]).cast(pa.int64()).fill_null(-1)
    field = replace(INDEX, names=list(numbers), ordered=chunks[0].type.ordered)
    return field, np.array([*found, -1], np.int32)[indices.to_numpy()]


def is_from_polars(schema: Any, name: str) -> bool:
    """Whether a column of an Arrow schema was a `Categorical` of polars."""
    metadata = schema.field(name).metadata if name in schema.names else None
    return any(key.startswith(b"_PL_CATEGORICAL") for key in metadata or ())


def numbered_for_polars(name: str, column: Categories) -> Categories:
    known = _POLARS_NAMES.setdefault(name, [])
    known += sorted(set(column.field.names or ()).difference(known))
    return column.numbered_as(list(known))
