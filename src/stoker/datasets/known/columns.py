"""Reads labels, paths and indices from a dataset's own lists and arrays, as rows are asked for.

Nothing is copied or checked beforehand, so a million rows are converted as quickly as ten. A lookup
that fails raises `NoFastPath` before any of the user's code has run for the batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, Ints, ints
from stoker.batch.box import Wanted, positions
from stoker.batch.field import OBJECTS, TEXT, Decoding, Field
from stoker.batch.values import Batch, FilePaths, objects
from stoker.datasets.known.wrappers import rows_in_parent
from stoker.errors import NoFastPath
from stoker.media.image.operations.registry import name_of
from stoker.query.step import Needs, Reading, Request, Step
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.paths import Paths


@dataclass(frozen=True)
class Column:
    """A value for each row: `entries[row]`, or `entries[row][position]`."""

    entries: list[Any] | tuple[Any, ...] | Array | torch.Tensor
    position: int | None = None
    calls_int: bool = False  # whether the dataset passes each value through `int`

    def __post_init__(self) -> None:
        if type(self.entries) not in (list, tuple, np.ndarray, torch.Tensor):
            raise NoFastPath(f"its samples or labels are in a {type(self.entries).__name__}")

    def items(self, rows: Ints) -> list[Any]:
        """Return the objects that the dataset would."""
        entries, position = self.entries, self.position
        if self.calls_int and not isinstance(entries, list | tuple):
            return list(self.array(rows).tolist())
        if position is None:
            found = [entries[row] for row in rows.tolist()]
        else:
            found = [entries[row][position] for row in rows.tolist()]
        return list(map(int, found)) if self.calls_int else found

    def array(self, rows: Ints) -> Array:
        """Return the values as `default_collate` would stack them, or raise `NoFastPath`."""
        if isinstance(self.entries, list | tuple):
            items = self.items(rows)
            if not set(map(type, items)) <= {int, np.int64}:
                raise NoFastPath("its labels are not all ints")
            return np.fromiter(items, np.int64, len(items))
        whole = np.asarray(self.entries)
        found = whole[rows] if self.position is None else whole[rows, self.position]
        if found.dtype.kind not in "biuf" or (self.calls_int and found.ndim > 1):
            raise NoFastPath("its labels are not numbers")
        return ints(found) if self.calls_int else found

    def field(self) -> Field:
        """Describe the result of `array`, to judge by the first row. Or else that of `items`."""
        with suppress(NoFastPath, TypeError, RuntimeError):  # NumPy refuses some tensors
            first = self.array(np.arange(min(len(self.entries), 1)))
            return Field(first.dtype, first.shape[1:])
        return OBJECTS


class WithColumn(Step):
    """Adds a column as the field `name`: as Python objects if `one_by_one` or with a `function`."""

    def __init__(
        self,
        inner: Step,
        name: str,
        column: Column,
        one_by_one: bool,
        function: Callable[[Any], Any] | None = None,
    ) -> None:
        self.inputs = (inner,)
        self._name = name
        self._column = column
        self._function = function
        field = OBJECTS if one_by_one or function is not None else column.field()
        self._has_objects = field is OBJECTS
        python = inner.schema.python or function is not None
        self.schema = inner.schema.changing({name: field}, python=python)

    def read(self, request: Request) -> Reading:
        others = dict(request.wanted)
        if (box := others.pop(self._name, None)) is None:
            [batch] = yield Needs([(self.inputs[0], request)])
            return batch
        with _refusing_on_error():
            values = self._look_up(request.rows)
        function = self._function
        [batch] = yield Needs([(self.inputs[0], request.of(others))], python=function is not None)
        if function is not None:
            values = objects(map(function, values))
        batch[self._name] = values if self._has_objects else box.cut(values)
        return batch

    def _look_up(self, rows: Ints) -> Array:
        if not self._has_objects:
            return self._column.array(rows)
        items = self._column.items(rows)
        if type(None) in map(type, items):  # timm makes -1 of it
            raise NoFastPath("some of its images have no class")
        return objects(items)

    def describe(self, wanted: Wanted) -> str:
        if self._name not in wanted:
            return ""
        return "looked up" if self._function is None else f"{name_of(self._function)} in Python"

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        return None if name == self._name else self.inputs[0].scaling(name)


class AtIndices(Step):
    """Gives the rows that the indices of a `Subset` name."""

    is_rowwise = passes_boxes_on = True

    def __init__(self, inner: Step, indices: Any) -> None:
        if type(indices) not in (list, tuple, range, np.ndarray, torch.Tensor):
            raise NoFastPath(f"the indices of its Subset are in a {type(indices).__name__}")
        self.inputs = (inner,)
        self._indices = indices
        self.schema = replace(inner.schema, length=len(indices))

    def read(self, request: Request) -> Reading:
        [inner] = self.inputs
        with _refusing_on_error():
            rows = positions(rows_in_parent(self._indices, request.rows), inner.schema.length)
        [batch] = yield Needs([(inner, request.at(rows))])
        return batch

    def describe(self, wanted: Wanted) -> str:
        return ""

    def takes_many_batches(self) -> bool:
        return True

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        return self.inputs[0].scaling(name)


class ListedImages(Source):
    """A row for each path in a column, which the field `name` holds."""

    def __init__(self, name: str, paths: Column) -> None:
        self._paths = paths
        self.fields = {name: replace(TEXT, decoding=Decoding("image"))}
        self.segments = Segments(_FileNames(paths), np.arange(len(paths.entries) + 1))

    def explain(self, name: str) -> str:
        return "a file a row"

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        with _refusing_on_error():
            paths = Paths(self._paths.items(rows))
        if len(paths) != len(rows):
            raise NoFastPath("a path has a NUL in it")
        return dict.fromkeys(wanted, FilePaths(paths.text, paths.starts))


@dataclass(frozen=True)
class _FileNames:
    """A column of paths as text, for error messages."""

    paths: Column

    def __len__(self) -> int:
        return len(self.paths.entries)

    def __getitem__(self, row: int) -> str:
        return str(self.paths.items(ints([row]))[0])

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


@contextmanager
def _refusing_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the dataset itself copes, or raises what the user expects
        raise NoFastPath(str(error)) from error
