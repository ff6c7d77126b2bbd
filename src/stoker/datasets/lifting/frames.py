"""Rows, cells and windows of pandas frames, for all rows of a batch at once.

What type a cell has depends on the way to it: in a row of ints and floats an int becomes a float.
So each rule asks pandas for the first row, and gives the others that row's types.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Ints
from stoker.batch.box import positions
from stoker.batch.tensors import is_numeric
from stoker.datasets.lifting.array_rules import window_of
from stoker.datasets.lifting.purity import are_inert, is_inert
from stoker.datasets.lifting.varying import Each, Stack, Varying, as_indices, varies
from stoker.errors import NoFastPath

_INDEXERS = ("iloc", "iat", "loc", "at")
METHODS = ("to_numpy", "astype", "drop")
_ATTRIBUTES = ("values", "shape")


def is_frame(value: Any) -> bool:
    """Whether a value is exactly a `DataFrame` or a `Series`. This does not import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


@dataclass(frozen=True)
class Indexer:
    """Stands for `frame.iloc`, `.iat`, `.loc` or `.at`. `name` is None for `series[label]`."""

    frame: Any
    name: str | None

    def real(self, key: Any) -> Any:
        return (getattr(self.frame, self.name) if self.name else self.frame)[key]

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if type(key) is tuple else [key]
        if varies(rest) or not is_inert(rest):
            raise NoFastPath("it picks a frame's columns by something that varies")
        if not varies(first):
            return self.real(key) if is_inert(first) else _refuse()
        if self.name == "iloc" and (window := window_of(first, len(self.frame))):
            starts, size = window
            rows = self.frame.take((starts[:, None] + np.arange(size)).ravel())
            return FrameWindows(rows.iloc[(slice(None), *rest)] if rest else rows, size)
        if (numbers := as_indices(first)) is None:
            raise NoFastPath("it picks a frame's rows by something other than ints")
        index, by_position = self.frame.index, self.name in ("iloc", "iat")
        if not by_position and not (index.dtype.kind == "i" and index.is_unique):
            raise NoFastPath("it picks rows by label, from an index that is not of distinct ints")
        rows = positions(numbers, len(index)) if by_position else index.get_indexer(numbers)
        if rows.min() < 0:
            raise NoFastPath("a label is missing")
        example = self.real((int(numbers[0]), *rest) if rest else int(numbers[0]))
        if self.frame.ndim == 1:
            return _cells(self.frame, rows, example)
        columns = self.frame.columns
        if not columns.is_unique or columns.nlevels > 1:
            raise NoFastPath("the frame's columns repeat or have levels")
        if is_frame(example):
            # With categories or pandas' own missing values, a row's type depends on its values.
            if example.dtype != object and not _has_only_fixed_types(self.frame):
                raise NoFastPath("the frame's rows are numbers with categories or missing values")
            return FrameRows(self.frame, rows, example)
        return _cells(self.frame[columns[rest[0]] if by_position else rest[0]], rows, example)


@dataclass(eq=False)
class FrameRows(Varying):
    """The `Series` of some or all of a frame's columns, in each row. `example` is the first."""

    frame: Any
    positions: Ints
    example: Any

    what = "a frame's row"

    def item(self, key: Any, by_position: bool = False) -> Varying:
        """`row[key]` or `row.iloc[key]`."""
        if varies(key) or not is_inert(key):
            raise NoFastPath("it picks from a frame's row by something that varies")
        example = (self.example.iloc if by_position else self.example)[key]
        if is_frame(example):
            return FrameRows(self.frame, self.positions, example)
        return _cells(
            self.frame[self.example.index[key] if by_position else key], self.positions, example
        )

    def values(self, convert: Callable[[Any], Any]) -> Stack:
        """`row.values` or `row.to_numpy(...)`, which `convert` makes of a `Series`."""
        example, columns = convert(self.example), self.frame.columns.get_indexer(self.example.index)
        if (
            not isinstance(self.example.dtype, np.dtype)
            or type(example) is not np.ndarray
            or not is_numeric(example)
        ):
            raise NoFastPath("a frame's row is not all numbers")
        rows = self.frame.take(self.positions)
        if self.example.dtype == object:
            # Python objects are cast one by one: to a float through float64, but to an int exactly.
            picked = rows.take(columns, axis=1)
            if example.dtype.kind != "f" or not _is_all_numbers(picked):
                raise NoFastPath(
                    "it makes ints of a row of mixed types, or casts other than numbers"
                )
            block = picked.to_numpy(np.float64)
        else:
            # pandas gives a row the type that all its columns share, before it picks some of them.
            block = rows.to_numpy()
            has_own_type = block.dtype != self.example.dtype
            block = rows.take(columns, axis=1).to_numpy() if has_own_type else block[:, columns]
            if not is_numeric(block):
                raise NoFastPath("a frame's row is not all numbers")
            block = block.astype(self.example.dtype, copy=False)
        return Stack(np.array(block, example.dtype, order="C"), "numpy", is_copy=True)


@dataclass(eq=False)
class FrameWindows(Varying):
    """`frame.iloc[start:stop]` in each row. `frame` has all the windows, end to end."""

    frame: Any
    size: int

    what = "a frame's window"

    def item(self, key: Any) -> "FrameWindows":
        """`window[key]`, for the name of a column or a list of names."""
        if not all(type(name) is str for name in (key if type(key) is list else [key])):
            raise NoFastPath("it picks from a frame's window by something other than names")
        return FrameWindows(self.frame[key], self.size)

    def values(self, convert: Callable[[Any], Any]) -> Stack:
        """`window.values` or `window.to_numpy(...)`, which `convert` makes of a frame."""
        # With any other type, that of the result could depend on the values in a window.
        if not _is_all_numbers(self.frame):
            raise NoFastPath("a frame's window is not all numbers")
        with np.errstate(all="raise"):  # fall back, so that the user's code gives the warning
            block = np.array(convert(self.frame), order="C")
        if not is_numeric(block):
            raise NoFastPath("a frame's window is not made numbers")
        return Stack(block.reshape(-1, self.size, *block.shape[1:]), "numpy", is_copy=True)


@dataclass(eq=False)
class MixedValues(Varying):
    """`row.values` of a frame that also has text: Python objects, which are of use once cast."""

    row: FrameRows

    what = "a frame's row of mixed types"


@dataclass(eq=False)
class CastRows(Varying):
    """`row.astype(...)`, which is of use for its `values`."""

    stack: Stack

    what = "a frame's row after a cast"


@dataclass(frozen=True)
class RowIndexer:
    """`row.iloc`."""

    row: FrameRows


def attribute_of(owner: Any, name: str) -> Any:
    """Return an attribute of a frame, of a series, or of their rows or windows."""
    if isinstance(owner, CastRows):
        return owner.stack if name == "values" else _refuse()
    if isinstance(owner, FrameWindows):
        return owner.values(lambda window: window.values) if name == "values" else _refuse()
    if isinstance(owner, FrameRows):
        if name == "values" and owner.example.dtype == object:
            return MixedValues(owner)
        if name == "values":
            return owner.values(lambda row: row.values)
        if name == "iloc":
            return RowIndexer(owner)
        return owner.item(name) if not hasattr(type(owner.example), name) else _refuse()
    if name in _INDEXERS:
        return Indexer(owner, name)
    is_column = owner.ndim == 2 and not hasattr(type(owner), name) and name in owner.columns
    return getattr(owner, name) if is_column or name in _ATTRIBUTES else _refuse()


def item_of(owner: Any, key: Any) -> Any:
    """Return `owner[key]` for any of the things that `attribute_of` takes or gives."""
    if isinstance(owner, FrameRows | FrameWindows):
        return owner.item(key)
    if isinstance(owner, CastRows):
        return _refuse()
    if isinstance(owner, RowIndexer):
        return owner.row.item(key, by_position=True)
    if isinstance(owner, Indexer) or owner.ndim == 1:
        return (owner if isinstance(owner, Indexer) else Indexer(owner, None))[key]
    return owner[key] if is_inert(key) else _refuse()


def method_of(owner: Any, name: str, args: list[Any], keywords: dict[str, Any]) -> Varying:
    """Call one of `METHODS`. Each takes one option at most: a type, or the labels to drop."""
    options = [*args, *keywords.values()]
    if len(options) > 1 or keywords.keys() - {"dtype", "labels"} or not are_inert(options):
        raise NoFastPath(f"it calls {name} on a part of a frame, with unusual options")
    match owner, name:
        case FrameRows() | FrameWindows(), "to_numpy":
            return owner.values(lambda part: part.to_numpy(*args, **keywords))
        case FrameRows(frame, rows, example), "drop":
            return FrameRows(frame, rows, example.drop(*args, **keywords))
        case FrameRows(), "astype":
            cast = owner.values(lambda row: row.astype(*args, **keywords).values)
            if cast.array.dtype.kind == "f":  # to ints, pandas refuses what NumPy would garble
                return CastRows(cast)
        case MixedValues(row), "astype":
            return row.values(lambda each: each.values.astype(*args, **keywords))
        case CastRows(stack), "to_numpy" if not options:
            return stack
    raise NoFastPath(f"it calls {name} on {owner.what}")


def unpacked(value: Any) -> list[Varying] | None:
    """Return the cells of `path, label = row`, or None if the value is no row of mixed types.

    Looping over a row of numbers would give Python's numbers, where indexing gives NumPy's.
    """
    row = value.row if isinstance(value, MixedValues) else value
    if not isinstance(row, FrameRows) or row.example.dtype != object:
        return None
    return [row.item(place, by_position=True) for place in range(len(row.example))]


def _is_all_numbers(frame: Any) -> bool:
    dtypes = frame.dtypes.tolist() if frame.ndim == 2 else [frame.dtype]
    return all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)


def _has_only_fixed_types(frame: Any) -> bool:
    kinds = set(map(type, frame.dtypes.to_numpy()))
    return all(issubclass(kind, np.dtype) or kind.__name__ == "StringDtype" for kind in kinds)


def _cells(column: Any, rows: Ints, example: Any) -> Varying:
    """Return the cells of a column, with the type that pandas has given the first."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        cells = column.to_numpy()[rows]
        if isinstance(example, np.generic):
            return Stack(cells.astype(example.dtype, copy=False), "numpy")
        items = cells.tolist()
    else:
        items = column.take(rows).tolist()
    if set(map(type, items)) != {type(example)} or (
        column.dtype != object and type(example) not in (str, int, float, bool)
    ):
        raise NoFastPath("a frame's column has cells of mixed or unusual types")
    return Each(items)


def _refuse() -> Any:
    raise NoFastPath("it uses a frame in a way that is not known")
