"""A batch, and the forms that the values of one field take in it. Rows are on axis 0 of each."""

import copy
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np

from stoker import kernels
from stoker.arrays import Array, DType, Ints, address, ints, offsets_of, ranges
from stoker.batch import buffers
from stoker.batch.field import Field
from stoker.errors import BadItem, DataError

_SAMPLE_SIZE = 64  # the most nested objects that `size_of` measures


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of differing length, stored end to end.

    Row `i` is `values[offsets[i]:offsets[i + 1]]`.
    """

    values: Any  # Values
    offsets: Ints

    @staticmethod
    def of_lists(rows: Sequence[Any]) -> "Ragged":
        return Ragged(objects(chain.from_iterable(rows)), offsets_of([len(row) for row in rows]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> Self:
        offsets = self.offsets[rows.start : rows.stop + 1]
        return type(self)(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    def tolist(self) -> list[Any]:
        """Return an array for each row, or a list if the rows hold text or other objects."""
        flat = self.values
        if isinstance(flat, Ragged) or flat.dtype.hasobject:
            flat = flat.tolist()
        return [flat[start:stop] for start, stop in pairwise(self.offsets.tolist())]


class Blobs(Ragged):
    """Byte strings stored end to end, which become Python objects only in `tolist`."""

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Self:
        data = np.frombuffer(bytearray().join(items), np.uint8)
        return cls(data, offsets_of([len(item) for item in items]))

    def tolist(self) -> list[Any]:
        data = self.values.tobytes()
        return [data[start:stop] for start, stop in pairwise(self.offsets.tolist())]


class Text(Blobs):
    """Strings stored end to end, as UTF-8."""

    def tolist(self) -> list[Any]:
        try:
            return [item.decode("utf-8", "surrogatepass") for item in super().tolist()]
        except UnicodeDecodeError as error:  # Arrow's text is not checked until now
            near = error.object[max(error.start - 30, 0) : error.end + 30]
            message = f"a text is not UTF-8, near {near!r}. Its file is damaged: write it again."
            raise DataError(message) from None


class FilePath(str):
    """The path of a file that holds a row's bytes, which are read only if they are needed."""


class FilePaths(Blobs):
    """`FilePath`s stored end to end, each with a NUL after it."""

    def tolist(self) -> list[Any]:
        return [FilePath(os.fsdecode(item[:-1])) for item in super().tolist()]


# An array of objects holds what fits no other form, such as images of differing sizes.
Values = Array | Ragged
Batch = dict[str, Values]


@dataclass(frozen=True, eq=False)
class ByBatch:
    """The rows of several batches, where each batch has a shape of its own.

    It stands in for `Values` only until it is cut, which must be where the batches start.
    """

    arrays: dict[int, Array]  # by their first row

    def __getitem__(self, rows: slice) -> Array:
        return self.arrays[rows.start]


def map_items(function: Callable[[Values], Values], rows: Ragged) -> Ragged:
    """Apply `function` to the items of all rows at once. A `BadItem` then names the item's row."""
    try:
        return Ragged(function(rows.values), rows.offsets)
    except BadItem as error:
        error.position = int(np.searchsorted(rows.offsets, error.position, "right")) - 1
        raise


def objects(items: Iterable[Any]) -> Array:
    """Make a 1-D array of objects, even of sequences that `np.array` would turn into axes."""
    return np.fromiter(items, object)


def no_rows(shape: tuple[int | None, ...], dtype: DType) -> Array:
    """Return the values of an empty batch: an array of objects if the shape is ragged."""
    return objects([]) if None in shape else no_dense_rows(shape, dtype)


def no_dense_rows(shape: tuple[int | None, ...], dtype: DType) -> Array:
    """Return an empty array that keeps the dtype and all axes. A ragged axis gets length 0."""
    return np.empty((0, *(size or 0 for size in shape)), dtype)


def as_array(values: Values) -> Array:
    """Return the values as an array. Ragged rows become one object each."""
    return objects(values.tolist()) if isinstance(values, Ragged) else values


def as_ragged(values: Values) -> Values:
    """Convert rows to a `Ragged`, or leave them if they differ in more than their first axis."""
    if isinstance(values, Ragged) or not len(values):
        return values
    if values.ndim > 1:
        flat = values.reshape(len(values) * values.shape[1], *values.shape[2:])
        return Ragged(flat, np.arange(len(values) + 1) * values.shape[1])
    rows = values.tolist()
    arrays = all(isinstance(row, np.ndarray) and row.ndim for row in rows)
    if arrays and len({(row.shape[1:], row.dtype) for row in rows}) == 1:
        return Ragged(np.concatenate(rows), offsets_of([len(row) for row in rows]))
    return values


def stacked_if_alike(items: Array) -> Array:
    """Turn an array of objects into a plain one with more axes, if all have one shape."""
    arrays = [np.asarray(item) for item in items.flat]
    if len({array.shape for array in arrays}) != 1:
        return items
    return np.stack(arrays).reshape(*items.shape, *arrays[0].shape)


def take(values: Values, rows: Ints) -> Values:
    """Return a copy of the given rows, which must be in range."""
    if not isinstance(values, Ragged):
        out = buffers.empty((len(rows), *values.shape[1:]), values.dtype)
        if values.flags.c_contiguous and values.flags.aligned:  # else `take` copies it all first
            # With the default mode, "raise", NumPy writes to a temporary buffer and then to `out`.
            return np.take(values, rows, axis=0, out=out, mode="wrap")
        return values[rows]
    starts, stops = values.offsets[rows], values.offsets[rows + 1]
    return type(values)(_take_ranges(values.values, starts, stops), offsets_of(stops - starts))


def _take_ranges(values: Values, starts: Ints, stops: Ints) -> Values:
    """Concatenate ranges of rows, copying each range in one piece at every level of nesting."""
    lengths = stops - starts
    if isinstance(values, Ragged):
        lows, highs = values.offsets[starts], values.offsets[stops]
        offsets = _take_ranges(values.offsets, starts, stops)
        moved = offsets_of(highs - lows)
        offsets = np.append(offsets + np.repeat(moved[:-1] - lows, lengths), moved[-1])
        return type(values)(_take_ranges(values.values, lows, highs), offsets)
    if values.dtype.hasobject or not values.flags.c_contiguous:
        return values[ranges(starts, lengths)]
    offsets, size = offsets_of(lengths), values[:1].nbytes
    out = buffers.empty((int(offsets[-1]), *values.shape[1:]), values.dtype)
    sources, targets = address(values) + starts * size, address(out) + offsets[:-1] * size
    kernels.io.copy.copy_ranges(sources, lengths * size, targets)
    return out


def private(values: Values, field: Field) -> Values:
    """Give each row of a fresh array its own copy of mutable objects, in place.

    Gathering objects copies references only. A row would then share them with what the source
    keeps, and with itself if it is drawn twice, and a function that changes it would change both.
    """
    mutable = isinstance(values, np.ndarray) and values.dtype.hasobject
    if isinstance(values, Ragged) or not mutable:
        return values
    if values.dtype.names:
        for name in values.dtype.names:
            private(values[name], field)
    elif field.shape or field.kind not in ("text", "bytes"):
        values[...] = objects(map(_deep_copy, values.flat)).reshape(values.shape)
    return values


def _deep_copy(item: Any) -> Any:
    """Copy like `copy.deepcopy`, but several times faster for the types that files hold."""
    kind = type(item)
    if item is None or kind in (str, bytes, int, float, bool):
        return item
    if kind is dict:
        return {key: _deep_copy(value) for key, value in item.items()}
    if kind is list:
        return [_deep_copy(each) for each in item]
    if kind is np.ndarray and not item.dtype.hasobject:
        return item.copy()
    with suppress(TypeError):  # handles, such as h5py's references, cannot be copied
        return copy.deepcopy(item)
    return item


def concatenate(pieces: Sequence[Values]) -> Values:
    """Join the rows of all pieces. Pieces that differ in shape give an array of objects."""
    first = pieces[0]
    if len(pieces) == 1:
        return first
    ragged = [piece for piece in pieces if isinstance(piece, Ragged) and type(piece) is type(first)]
    if len(ragged) == len(pieces):
        bases = offsets_of([piece.offsets[-1] for piece in ragged])
        edges = offsets_of([len(piece) for piece in ragged])
        offsets = np.empty(edges[-1] + 1, np.int64)
        for piece, base, edge in zip(ragged, bases, edges, strict=False):
            np.add(piece.offsets, base, out=offsets[edge : edge + len(piece) + 1])
        return type(ragged[0])(concatenate([piece.values for piece in ragged]), offsets)
    arrays = [as_array(piece) for piece in pieces]
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    if len({(array.shape[1:], array.dtype.hasobject) for array in arrays}) > 1:
        return objects(row for array in arrays for row in array)
    return np.concatenate(arrays)


def merge(pieces: Sequence[Values], positions: Sequence[Ints]) -> Values:
    """Interleave pieces, so that row `j` of `pieces[i]` becomes row `positions[i][j]`."""
    if len(pieces) == 1 and (np.diff(positions[0]) == 1).all():
        return pieces[0]
    dense = [piece for piece in pieces if isinstance(piece, np.ndarray)]
    if len(dense) == len(pieces) and len({(piece.shape[1:], piece.dtype) for piece in dense}) == 1:
        out = buffers.empty((sum(map(len, dense)), *dense[0].shape[1:]), dense[0].dtype)
        for piece, targeted in zip(dense, positions, strict=True):
            if piece.flags.c_contiguous and not piece.dtype.hasobject:
                size, rows = out[:1].nbytes, np.arange(len(piece))
                sources = address(piece) + rows * size
                targets = address(out) + ints(targeted) * size
                kernels.io.copy.copy_ranges(sources, np.full_like(rows, size), targets)
            else:
                out[targeted] = piece
        return out
    order, values = np.concatenate(positions), concatenate(pieces)
    return values if (np.diff(order) == 1).all() else take(values, np.argsort(order))


def size_of(values: Values) -> int:
    """Estimate the bytes that the values hold. Nested objects are slow to walk, so are sampled."""
    if isinstance(values, Ragged):
        return size_of(values.values) + values.offsets.nbytes
    if values.dtype != object or not values.size:
        return values.nbytes
    items = values.ravel()
    nested = any(type(item) in (dict, list) for item in items[:: len(items) // 8 + 1])
    sample = items[:: len(items) // _SAMPLE_SIZE + 1] if nested else items
    return values.nbytes + sum(map(size_of_object, sample)) * len(items) // len(sample)


def size_of_object(item: Any, depth: int = 8) -> int:
    """Estimate an object's bytes, following containers down to `depth` levels.

    This includes Python's own overhead, which for small strings and numbers is most of it.
    """
    size: int = sys.getsizeof(item)
    if type(item) in (dict, list, tuple) and depth:
        members = item.values() if type(item) is dict else item
        return size + sum(size_of_object(each, depth - 1) for each in members)
    return max(size, nbytes) if type(nbytes := getattr(item, "nbytes", 0)) is int else size
