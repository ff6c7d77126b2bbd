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
from stoker.datasets.lifting.array_rules import row_index
from stoker.datasets.lifting.purity import is_inert
from stoker.datasets.lifting.varying import MOST_ITEMS, Each, Stack, Varying, as_indices, varies
from stoker.errors import NoFastPath

METHODS = ("to_numpy", "astype", "drop", "tolist", "to_list")


def is_frame(value: object) -> bool:
    """Whether a value is exactly a `DataFrame` or a `Series`. This does not import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and type(value) in (pandas.DataFrame, pandas.Series)


def _is_key(key: Any) -> bool:
    """Whether indexing by it runs none of the user's code. A list of names may have any length."""
    pandas = sys.modules["pandas"]
    if type(key) in (pandas.Index, pandas.RangeIndex, np.ndarray) and key.ndim == 1:
        key = key.tolist()
    return (type(key) is list and set(map(type, key)) <= {str, int}) or is_inert(key)


class FrameValue(Varying):
    """Stands for an object of pandas. It refuses every use that its subclass does not define."""

    what = "a frame"

    def item(self, key: Any) -> Any:
        self.refuse()

    def attribute(self, name: str) -> Any:
        self.refuse()


def as_frame_value(value: object) -> FrameValue | None:
    if isinstance(value, FrameValue):
        return value
    return _WholeFrame(value) if is_frame(value) else None


@dataclass(eq=False)
class _WholeFrame(FrameValue):
    """The user's frame or series."""

    frame: Any

    def item(self, key: Any) -> Any:
        if self.frame.ndim == 1:
            return _Indexer(self.frame, self.frame, "loc").item(key)
        return self.frame[key] if _is_key(key) else self.refuse()

    def attribute(self, name: str) -> Any:
        frame = self.frame
        if name in ("iloc", "iat", "loc", "at"):
            return _Indexer(frame, getattr(frame, name), name)
        is_column = frame.ndim == 2 and not hasattr(type(frame), name) and name in frame.columns
        return getattr(frame, name) if is_column or name in ("values", "shape") else self.refuse()


@dataclass(eq=False)
class _Indexer(FrameValue):
    """A frame's `iloc`, `iat`, `loc` or `at`, by `name`. `real` is that, or a series itself."""

    frame: Any
    real: Any
    name: str

    @property
    def by_position(self) -> bool:
        return self.name in ("iloc", "iat")

    def item(self, key: Any) -> Any:
        rows, *columns = key if type(key) is tuple else [key]
        if varies(columns) or not all(map(_is_key, columns)):
            raise NoFastPath("it picks a frame's columns by something that varies")
        if not varies(rows):
            return self.real[key] if is_inert(rows) else self.refuse()
        if (numbers := as_indices(rows)) is not None:
            return self._rows(numbers, columns)
        index = row_index(rows, len(self.frame)) if self.name == "iloc" else None
        if index is None or index.window is None:
            raise NoFastPath("it picks a frame's rows by something other than ints or a window")
        windows = self.frame.take((index.starts[:, None] + np.arange(index.window)).ravel())
        return FrameWindows(windows.iloc[:, *columns] if columns else windows, index.window)

    def _rows(self, numbers: Ints, columns: list[Any]) -> Varying:
        frame = self.frame
        rows = self._positions_of(numbers)
        first = int(numbers[0])
        example = self.real[first, *columns] if columns else self.real[first]
        if frame.ndim == 1:
            return _cells(frame, rows, example)
        if not frame.columns.is_unique or frame.columns.nlevels > 1:
            raise NoFastPath("the frame's columns repeat or have levels")
        if not is_frame(example):
            name = frame.columns[columns[0]] if self.by_position else columns[0]
            return _cells(frame[name], rows, example)
        # With categories or pandas' own missing values, a row's type depends on its values.
        if example.dtype != object and not _has_only_fixed_types(frame):
            raise NoFastPath("the frame's rows are numbers with categories or missing values")
        return FrameRows(frame, rows, example)

    def _positions_of(self, numbers: Ints) -> Ints:
        labels = self.frame.index
        if self.by_position:
            return positions(numbers, len(labels))
        if labels.dtype.kind != "i" or not labels.is_unique:
            raise NoFastPath("it picks rows by label, from an index that is not of distinct ints")
        found: Ints = labels.get_indexer(numbers)
        if found.min() < 0:
            raise NoFastPath("a label is missing")
        return found


@dataclass(eq=False)
class FrameRows(FrameValue):
    """The `Series` of some or all of a frame's columns, in each row. `example` is the first."""

    frame: Any
    positions: Ints
    example: Any

    what = "a frame's row"

    def item(self, key: Any, by_position: bool = False) -> Varying:
        """`row[key]` or `row.iloc[key]`."""
        if varies(key) or not _is_key(key):
            raise NoFastPath("it picks from a frame's row by something that varies")
        example = (self.example.iloc if by_position else self.example)[key]
        if is_frame(example):
            return FrameRows(self.frame, self.positions, example)
        name = self.example.index[key] if by_position else key
        return _cells(self.frame[name], self.positions, example)

    def attribute(self, name: str) -> Varying:
        if name == "values":
            is_mixed = self.example.dtype == object
            return MixedValues(self) if is_mixed else self.values(lambda row: row.values)
        if name in ("iloc", "loc"):
            return _RowIndexer(self, name == "iloc")
        return self.refuse() if hasattr(type(self.example), name) else self.item(name)

    def values(self, convert: Callable[[Any], Any]) -> Stack:
        """`row.values` or `row.to_numpy(...)`, which `convert` makes of a `Series`."""
        example, dtype = convert(self.example), self.example.dtype
        is_array = isinstance(dtype, np.dtype) and type(example) is np.ndarray
        if not is_array or not is_numeric(example):
            raise NoFastPath("a frame's row is not all numbers")
        rows = self.frame.take(self.positions)
        columns = self.frame.columns.get_indexer(self.example.index)
        if dtype.hasobject:
            # Python objects are cast one by one: to a float through float64, but to an int exactly.
            picked = rows.take(columns, axis=1)
            if example.dtype.kind != "f" or not _is_all_numbers(picked):
                raise NoFastPath(
                    "it makes ints of a row of mixed types, or casts other than numbers"
                )
            cells = picked.to_numpy(np.float64)
        else:
            # pandas gives a row the type that all its columns share, before it picks some of them.
            cells = rows.to_numpy()
            is_shared_type = cells.dtype == dtype
            cells = cells[:, columns] if is_shared_type else rows.take(columns, axis=1).to_numpy()
            if not is_numeric(cells):
                raise NoFastPath("a frame's row is not all numbers")
            cells = cells.astype(dtype, copy=False)
        return Stack(np.array(cells, example.dtype, order="C"), "numpy", is_copy=True)


@dataclass(eq=False)
class _RowIndexer(FrameValue):
    """`row.iloc` or `row.loc`."""

    row: FrameRows
    by_position: bool

    def item(self, key: Any) -> Varying:
        # `row[0]` falls back on the position, and `row.loc[0]` raises.
        if not self.by_position and not varies(key) and _is_key(key):
            self.row.example.loc[key]
        return self.row.item(key, self.by_position)


@dataclass(eq=False)
class FrameWindows(FrameValue):
    """`frame.iloc[start:stop]` in each row. `frame` has all the windows, end to end."""

    frame: Any
    size: int

    what = "a frame's window"

    def item(self, key: Any) -> "FrameWindows":
        """`window[key]`, for the name of a column or a list of names."""
        is_many = _is_key(key) and np.ndim(key) == 1 and type(key) is not tuple
        if not all(type(name) is str for name in (key if is_many else [key])):
            raise NoFastPath("it picks from a frame's window by something other than names")
        return FrameWindows(self.frame[key], self.size)

    def attribute(self, name: str) -> Stack:
        return self.values(lambda window: window.values) if name == "values" else self.refuse()

    def values(self, convert: Callable[[Any], Any]) -> Stack:
        """`window.values` or `window.to_numpy(...)`, which `convert` makes of a frame."""
        # With any other type, that of the result could depend on the values in a window.
        if not _is_all_numbers(self.frame):
            raise NoFastPath("a frame's window is not all numbers")
        cells = np.array(convert(self.frame), order="C")
        if not is_numeric(cells):
            raise NoFastPath("a frame's window is not made numbers")
        return Stack(cells.reshape(-1, self.size, *cells.shape[1:]), "numpy", is_copy=True)


@dataclass(eq=False)
class MixedValues(FrameValue):
    """`row.values` of a frame that also has text: Python objects, which are of use once cast."""

    row: FrameRows

    what = "a frame's row of mixed types"


@dataclass(eq=False)
class _CastRows(FrameValue):
    """`row.astype(...)`, which is of use for its `values`."""

    stack: Stack

    what = "a frame's row after a cast"

    def attribute(self, name: str) -> Stack:
        return self.stack if name == "values" else self.refuse()


def call_method(owner: FrameValue, name: str, args: list[Any], keywords: dict[str, Any]) -> Any:
    """Call one of `METHODS`. Each takes one option at most: a type, or the labels to drop."""
    options = [*args, *keywords.values()]
    if len(options) > 1 or keywords.keys() - {"dtype", "labels"} or not all(map(_is_key, options)):
        raise NoFastPath(f"it calls {name} on {owner.what}, with unusual options")
    match owner, name:
        case FrameRows() as row, "to_numpy" if not options:
            return row.attribute("values")
        case (FrameRows() as row, "tolist" | "to_list") | (MixedValues(row), "tolist"):
            if not options and row.example.dtype != object:
                return Each(row.values(lambda each: each.values).array.tolist())
            if not options and len(row.example) <= MOST_ITEMS:
                return unpacked(row)
        case ((FrameRows() | FrameWindows()) as rows, "to_numpy"):
            return rows.values(lambda each: each.to_numpy(*args, **keywords))
        case FrameRows(frame, found, example), "drop":
            return FrameRows(frame, found, example.drop(*args, **keywords))
        case FrameRows() as row, "astype":
            cast = row.values(lambda each: each.astype(*args, **keywords).values)
            if cast.array.dtype.kind == "f":  # to ints, pandas refuses what NumPy would garble
                return _CastRows(cast)
        case MixedValues(row), "astype":
            return row.values(lambda each: each.values.astype(*args, **keywords))
        case _CastRows(stack), "to_numpy" if not options:
            return stack
    raise NoFastPath(f"it calls {name} on {owner.what}")


def unpacked(value: object) -> list[Varying] | None:
    """Return the cells of `path, label = row`, or None if the value is no row of mixed types.

    Looping over a row of numbers would give Python's numbers, where indexing gives NumPy's.
    """
    row = value.row if isinstance(value, MixedValues) else value
    if not isinstance(row, FrameRows) or row.example.dtype != object:
        return None
    return [row.item(column, by_position=True) for column in range(len(row.example))]


def _is_all_numbers(frame: Any) -> bool:
    dtypes = frame.dtypes.tolist() if frame.ndim == 2 else [frame.dtype]
    return all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)


def _has_only_fixed_types(frame: Any) -> bool:
    kinds = set(map(type, frame.dtypes.to_numpy()))
    return all(issubclass(kind, np.dtype) or kind.__name__ == "StringDtype" for kind in kinds)


def _cells(column: Any, rows: Ints, example: object) -> Varying:
    """Return the cells of a column, with the type that pandas has given the first."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        cells = column.to_numpy()[rows]
        if isinstance(example, np.generic):
            return Stack(cells.astype(example.dtype, copy=False), "numpy")
        items = cells.tolist()
    else:
        items = column.take(rows).tolist()
    is_usual = column.dtype == object or type(example) in (str, int, float, bool)
    if not is_usual or set(map(type, items)) != {type(example)}:
        raise NoFastPath("a frame's column has cells of mixed or unusual types")
    return Each(items)
