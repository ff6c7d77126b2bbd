"""How a batch is handed over: its structure, its batch axes, and NumPy or torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, overload

import numpy as np
import torch

from stoker.batch import buffers
from stoker.batch.box import LOOSE, WHOLE, Box, Wanted
from stoker.batch.nested import map_leaves
from stoker.batch.rows import to_rows
from stoker.batch.tensors import collatable, is_numeric, to_torch
from stoker.batch.values import Batch, Ragged, Values, as_array
from stoker.errors import DataError
from stoker.query.step import Schema


@dataclass(frozen=True)
class Output:
    """Arranges a batch for the user.

    `structure` is field names in nested tuples, lists and dicts, or None for a dict of all visible
    fields. `axes` has the batch axis of the fields for which one was chosen.
    """

    structure: Any = None
    axes: dict[str, int] = field(default_factory=dict)

    @property
    def plain(self) -> bool:
        return self.structure is None and not self.axes

    def with_axis(self, schema: Schema, name: str, axis: int) -> "Output":
        known = schema.field(name)
        if (known.ragged and not known.stacked) or known.dtype.kind in "OSU":
            raise DataError(
                f"rows of {known} form no tensor. Use .pad or .lookup first.", field=name
            )
        count = len(known.shape) + 1
        if not -count <= axis < count:
            raise ValueError(f"a batch of {name!r} has {count} axes, so {axis} is out of range")
        return replace(self, axes=self.axes | {name: axis % count})

    def with_tuple(self, schema: Schema, names: Sequence[str]) -> "Output":
        for name in names:
            schema.field(name)
        return replace(self, structure=tuple(names or schema.visible))

    def names(self, schema: Schema) -> list[str]:
        """Return the fields that the output uses, each once."""
        names: list[str] = []
        self.arrange(schema, names.append)
        return list(dict.fromkeys(names))

    def wanted(self, schema: Schema, *, as_rows: bool = False) -> Wanted:
        """Return what to read for a batch, or with `as_rows` for rows that may differ in shape."""
        if as_rows:
            return dict.fromkeys(self.names(schema), LOOSE)
        axes = self.axes
        return {n: Box(batch_axis=axes[n]) if n in axes else WHOLE for n in self.names(schema)}

    def arrange(self, schema: Schema, value_of: Callable[[str], Any]) -> Any:
        """Return the structure, with `value_of(name)` in place of each name."""
        if self.structure is None:
            return {name: value_of(name) for name in schema.visible}
        return map_leaves(value_of, self.structure)

    def arrays(self, schema: Schema, batch: Batch) -> Any:
        """Return a batch as NumPy arrays, as `table[rows]` gives it."""
        return self.arrange(schema, lambda name: as_array(self._with_batch_axis(name, batch[name])))

    def tensors(self, schema: Schema, batch: Batch, cuts: list[int]) -> list[Any]:
        """Split a batch at `cuts`, and return the pieces as batches of tensors."""
        names = self.names(schema)
        bounds = list(pairwise(cuts))
        columns = []
        for name in names:
            values = batch[name]
            if name not in self.axes and is_numeric(values) and values.flags.c_contiguous:
                columns.append([torch.from_numpy(values[a:b]) for a, b in bounds])
            else:
                text = schema.fields[name].kind == "text"
                columns.append(
                    [to_torch(self._with_batch_axis(name, values[a:b]), text) for a, b in bounds]
                )
        batches = [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]
        if self.structure is None:
            return batches or [{} for _ in bounds]
        return [map_leaves(each.__getitem__, self.structure) for each in batches]

    def rows(self, schema: Schema, batch: Batch, count: int) -> list[Any]:
        """Return a batch as samples, as `table[row]` gives them and a `collate_fn` takes them."""
        batch = {n: v if isinstance(v, Ragged) else collatable(v) for n, v in batch.items()}
        return [self.arrange(schema, row.__getitem__) for row in to_rows(batch, count)]

    def _with_batch_axis(self, name: str, values: Values) -> Values:
        if isinstance(values, Ragged) or (name not in self.axes and values.flags.c_contiguous):
            return values
        values = np.moveaxis(values, 0, self.axes.get(name, 0))
        return values if values.flags.c_contiguous else buffers.copy(values)


class Rows(Sequence[Any]):
    """The rows of one batch, read when first looked at. `stoker.collate` takes the batch whole."""

    def __init__(
        self, output: Output, schema: Schema, read: Callable[[Wanted], Batch], count: int
    ) -> None:
        self._output, self._schema = output, schema
        self._read, self._count = read, count
        self._rows: list[Any] | None = None

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._as_list()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._as_list())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._as_list(),)

    def sort(self, **options: Any) -> None:
        """Sort in place like a list, as collate functions for sequences often do."""
        self._as_list().sort(**options)

    def collated(self) -> Any:
        """Read the rows as one batch of tensors.

        Returns None once the rows have been looked at, since they may have been changed.
        """
        if self._rows is not None:
            return None
        batch = self._read(self._output.wanted(self._schema))
        return self._output.tensors(self._schema, batch, [0, self._count])[0]

    def _as_list(self) -> list[Any]:
        if self._rows is None:
            batch = self._read(self._output.wanted(self._schema, as_rows=True))
            self._rows = self._output.rows(self._schema, batch, self._count)
        return self._rows
