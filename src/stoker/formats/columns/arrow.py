"""From Arrow's arrays to fields and values, with no value rounded, cut or invented."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.arrays import SECTION, DType, ints, slices
from stoker.batch.field import Field, unify
from stoker.batch.values import Blobs, Ragged, Text, Values, objects
from stoker.errors import DataError, no_such_field

_OBJECT = np.dtype(object)
_LARGEST_EXACT_INT = 2**53  # floats hold every int up to this
_MOST_AXES = 60  # NumPy has 64, and a batch and a window add theirs
_LIST_TESTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
_SCALAR_TESTS = (
    pa.types.is_floating,
    pa.types.is_boolean,
    pa.types.is_timestamp,
    pa.types.is_date,
    pa.types.is_duration,
)

_OFFSET_TYPES = dict.fromkeys([pa.string(), pa.binary()], np.dtype(np.int32))
_OFFSET_TYPES |= dict.fromkeys([pa.large_string(), pa.large_binary()], np.dtype(np.int64))

ArrowColumn = Any  # an Arrow array, or a list of values that fit none


@dataclass(frozen=True)
class ColumnType:
    """The type of a column, as inferred from some rows. `dtype` is None if they have no value."""

    dtype: DType | None = None
    shape: tuple[int | None, ...] = ()
    kind: Any = "array"
    missing: bool = False
    big: bool = False  # an int that a float would round

    @property
    def is_nothing(self) -> bool:
        """Whether all rows were missing. `==` alone cannot tell: NumPy takes None for float64."""
        return self.dtype is None and self == NOTHING

    def field(self, ragged: bool = False) -> Field:
        """Return the field that holds such values exactly: Python objects if no array can."""
        dtype, shape = self.dtype, self.shape
        if dtype is None:
            if not shape or self.missing or len(shape) > _MOST_AXES:
                return ANYTHING.field()
            return Field(np.dtype(float), (None, *shape[1:]))
        if self.missing and dtype.kind in "biu":
            if dtype.kind == "b" or self.big:
                return ANYTHING.field()
            dtype = np.dtype(float)
        if shape and (ragged or dtype.hasobject or not shape[0]):
            shape = (None, *shape[1:])
        most_axes = 0 if self.kind == "object" else 1  # that text or objects can have
        if (
            None in shape[1:]
            or len(shape) > _MOST_AXES
            or (dtype.hasobject and len(shape) > most_axes)
        ):
            return ANYTHING.field()
        return Field(dtype, shape, self.kind, optional=self.missing and dtype.hasobject)


ANYTHING = ColumnType(_OBJECT, (), "object")
WORDS = ColumnType(_OBJECT, (), "text")
NOTHING = ColumnType(missing=True)


@contextmanager
def reporting_damage(path: str) -> Iterator[None]:
    """Turn Arrow's failures to read a file into `DataError`s."""
    try:
        yield
    # Other libraries' extension types parse their own metadata, which is JSON.
    except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        remedy = "If it is truncated or damaged, copy it again."
        if isinstance(error, pa.ArrowNotImplementedError):
            remedy += " Else read it with the library that wrote it, and open the frame."
        raise DataError(f"Arrow cannot read the file ({error}). {remedy}", path or None) from error


def seen(column: ArrowColumn, is_whole: bool = False) -> ColumnType:
    """Infer the type of a column from its Arrow type, its nulls and the lengths of its lists.

    If it `is_whole`, no other rows can make floats of its ints, so those are not read for `big`.
    """
    if isinstance(column, list):
        return ANYTHING
    column = _decoded(column)
    kind, missing = column.type, column.null_count > 0
    if pa.types.is_null(kind):
        return ColumnType(missing=missing)
    if is_list(kind):
        size = getattr(kind, "list_size", None)
        size = _common_length(column) if size is None else size
        inner = seen(pc.list_flatten(column), is_whole)
        return ANYTHING if missing else replace(inner, shape=(size, *inner.shape))
    if text_kind(kind):
        return ColumnType(_OBJECT, (), text_kind(kind), missing)
    if pa.types.is_integer(kind) and (kind.bit_width < 64 or (is_whole and not missing)):
        return ColumnType(np.dtype(str(kind)), missing=missing)
    if pa.types.is_integer(kind):
        extremes = pc.min_max(column).as_py()
        big = max(abs(extremes["min"] or 0), abs(extremes["max"] or 0)) > _LARGEST_EXACT_INT
        return ColumnType(np.dtype(str(kind)), missing=missing, big=big)
    if any(test(kind) for test in _SCALAR_TESTS):
        return ColumnType(pa.array([], kind).to_numpy(zero_copy_only=False).dtype, missing=missing)
    return ANYTHING


def _common_length(column: Any) -> int | None:
    """Return the length that all lists have, if any, without making an array of all lengths."""
    found = set()
    for section in slices(len(column), SECTION):
        found |= set(pc.min_max(pc.list_value_length(column[section])).as_py().values()) - {None}
        if len(found) > 1:
            return None
    return found.pop() if found else None


def widen(first: ColumnType, second: ColumnType, clash: ColumnType = ANYTHING) -> ColumnType:
    """Return a type that holds the values of both, or `clash` if they are of different kinds."""
    if first.dtype is second.dtype and first == second:
        return first
    if first.dtype is None and (second.dtype is not None or len(first.shape) < len(second.shape)):
        first, second = second, first
    shallow = second.dtype is None and not second.missing and len(second.shape) < len(first.shape)
    if len(first.shape) != len(second.shape) and not shallow:
        return clash
    dtype, big = first.dtype, first.big or second.big
    if dtype is not None and second.dtype is not None:
        # Only float64 takes in other numbers, and only those that it holds exactly.
        exact = float in (dtype, second.dtype) and not big and bool not in (dtype, second.dtype)
        common = unify(
            Field(dtype, kind=first.kind), Field(second.dtype, kind=second.kind), widen=exact
        )
        if common is None:
            return clash
        dtype = common.dtype
    sizes = zip_longest(first.shape, second.shape, fillvalue=-1)
    shape = tuple(a if b in (a, -1) else None for a, b in sizes)
    return ColumnType(dtype, shape, first.kind, first.missing or second.missing, big)


def common_type(types: Sequence[ColumnType], paths: Sequence[str], name: str) -> ColumnType:
    """Return the type that holds a column's values in all files, or raise if they conflict."""
    known = types[0]
    for found, path in zip(types, paths, strict=True):
        # float64 goes with any other type, since pandas turns a column with a gap into that.
        lenient = any(
            t.dtype is None or t.dtype == float or t.kind == "object" for t in (known, found)
        )
        wider = widen(known, found)
        if wider is ANYTHING and not lenient:
            message = f"expected {known.field()} like the first file, found {found.field()}."
            raise DataError(f"{message} Write it with the same schema.", path, name)
        known = wider
    return known


def view_of(array: Any, field: Field) -> Values | None:
    """Return an array's values in Arrow's own memory, or None if they must be converted.

    The result is for `ChunkedValues`, since its offsets keep Arrow's type.
    """
    permuted = isinstance(array, pa.FixedShapeTensorArray) and array.type.permutation
    if field.kind == "object" or array.null_count or permuted or pa.types.is_dictionary(array.type):
        return None
    array = _decoded(array)
    if field.shape:
        inner = None
        if is_list(array.type):
            inner = view_of(array.flatten(), replace(field, shape=field.shape[1:]))
        if field.shape[0] is not None and isinstance(inner, np.ndarray):
            return inner.reshape(len(array), field.shape[0], *inner.shape[1:])
        if inner is None or pa.types.is_fixed_size_list(array.type):
            return None
        offsets = array.offsets.to_numpy()
        return Ragged(inner, offsets - offsets[0] if offsets[0] else offsets)
    if field.kind != "array":
        return _string_view(array, Text if field.kind == "text" else Blobs)
    with suppress(pa.ArrowInvalid):  # for booleans, which are bits, and for dates
        if (values := array.to_numpy()).dtype == field.dtype:
            return values  # type: ignore[no-any-return]
    return None


def values_of(column: ArrowColumn, field: Field) -> Values:
    """Copy a column into a batch's values. `field` must be wide enough for all of them."""
    if field.kind == "object":
        return objects(items_of(column))
    column = _to_plain_array(column)
    if field.shape and pa.types.is_null(column.type):  # the items of lists that are all empty
        column = pa.array([], pa.list_(pa.null()))
    if field.shape:
        inner = values_of(column.flatten(), replace(field, shape=field.shape[1:]))
        if field.shape[0] is None:
            lengths = pc.list_value_length(column).to_numpy()
            return Ragged(inner, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))
        assert isinstance(inner, np.ndarray)
        return inner.reshape(len(column), field.shape[0], *inner.shape[1:])
    if field.kind == "array":
        if pa.types.is_null(column.type):
            return np.full(len(column), math.nan if len(column) else 0).astype(field.dtype)
        return np.array(column.to_numpy(zero_copy_only=False), field.dtype)
    if column.null_count or not len(column):
        return objects(column.to_pylist())
    return _strings(column, Text if field.kind == "text" else Blobs)


def _strings(column: Any, form: type[Blobs]) -> Blobs:
    view = _string_view(column, form)
    view = _string_view(column.cast(pa.large_binary()), form) if view is None else view
    assert view is not None
    start, stop = view.offsets[[0, -1]]
    return form(view.values[start:stop].copy(), ints(view.offsets) - start)


def _string_view(column: Any, form: type[Blobs]) -> Blobs | None:
    """Return strings where they lie, or None if they are not stored end to end."""
    if (dtype := _OFFSET_TYPES.get(column.type)) is None:
        return None
    _, offsets, data = column.buffers()
    offsets = np.frombuffer(offsets, dtype, len(column) + 1, column.offset * dtype.itemsize)
    return form(np.frombuffer(data or b"", np.uint8), offsets)


def items_of(column: ArrowColumn) -> Any:
    """Return a column as a list of Python objects."""
    return column if isinstance(column, list) else to_python(_to_plain_array(column))


def to_python(array: Any) -> Any:
    try:
        return array.to_pylist()
    except (OverflowError, LookupError, ValueError) as error:  # such as a year beyond 9999
        raise pa.ArrowInvalid(f"a value has no form in Python: {error!r}") from error


def column_of(items: list[Any]) -> ArrowColumn:
    """Return an Arrow array if one holds the items exactly, and otherwise the list itself."""
    leaves = items
    while (kinds := set(map(type, leaves)) - {type(None)}) == {list}:
        leaves = [leaf for item in leaves for leaf in item or ()]
    if kinds <= {int, float} or kinds in ({str}, {bool}):
        try:
            return pa.array(items)
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
    return items


def member_of(column: Any, top: str, name: str, path: str | None = None) -> Any:
    """Return the column `top` itself, or the member of its structs that a name like "a/b" means."""
    for member in name[len(top) :].split("/")[1:]:
        members = [each.name for each in column.type] if pa.types.is_struct(column.type) else []
        if member not in members:
            raise no_such_field(name, [f"{top}/{each}" for each in members] or [top], path)
        column = pc.struct_field(column, [members.index(member)])
        top = f"{top}/{member}"
    return column


def leaves_of(column: Any) -> Any:
    """Flatten all levels of lists in an Arrow array."""
    while is_list(column.type):
        column = column.flatten()
    return column


def _to_plain_array(column: Any) -> Any:
    """Return a plain Arrow array, without chunks, an extension type or dictionary encoding."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return _decoded(column)


def _decoded(column: Any) -> Any:
    """Return a column without an extension type or dictionary encoding. Its chunks stay apart."""
    if isinstance(column, pa.ChunkedArray):
        is_coded = pa.types.is_dictionary(column.type) or isinstance(
            column.type, pa.BaseExtensionType
        )
        chunks = column.chunks or [pa.nulls(0, column.type)] if is_coded else ()
        return pa.chunked_array(list(map(_decoded, chunks))) if is_coded else column
    if isinstance(column, pa.FixedShapeTensorArray):
        return _tensors_to_lists(column)
    if isinstance(column, pa.ExtensionArray):
        is_bool = column.type.extension_name == "arrow.bool8"
        column = column.storage.cast(pa.bool_()) if is_bool else column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _tensors_to_lists(tensors: Any) -> Any:
    """Turn tensors into nested lists. Arrow stores each flat, with its axes in any order."""
    storage, shape, order = tensors.storage, tensors.type.shape, tensors.type.permutation
    count, size = len(storage), math.prod(shape)
    items = storage.values.slice(storage.offset * size, count * size)
    if order and order != sorted(order):
        positions = np.arange(count * size).reshape(count, *shape)
        items = items.take(positions.transpose(0, *np.add(order, 1)).ravel())
        shape = [shape[axis] for axis in order]
    for length in reversed(shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, length)
    missing = storage.is_null() if storage.null_count else None
    return pa.FixedSizeListArray.from_arrays(items, shape[0], mask=missing) if shape else items


def is_list(kind: Any) -> bool:
    return any(test(kind) for test in _LIST_TESTS)


def text_kind(kind: Any) -> str | None:
    name = str(kind).removeprefix("large_").removeprefix("fixed_size_")
    if name.startswith("string"):
        return "text"
    return "bytes" if name.startswith("binary") else None
