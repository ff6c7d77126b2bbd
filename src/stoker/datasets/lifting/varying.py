"""The values that variables hold while `__getitem__` runs for all rows of a batch at once.

A value that is the same for every row is just that value. One that differs is a `Varying`, and
tuples, lists and dicts may hold both.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal, NoReturn

import numpy as np
import torch

from stoker.arrays import Array, DType, Ints, ints
from stoker.batch import buffers, transport
from stoker.batch.nested import children
from stoker.errors import NoFastPath
from stoker.media.image.pixels import as_kind

# What a row of a stack is to the user: a Python int, a NumPy array or scalar, a tensor, or one of
# torchvision's `Image` tensors.
RowKind = Literal["int", "numpy", "tensor", "image"]

CONTAINERS = (tuple, list, dict)
MOST_ITEMS = 64  # in a container that the lifted function builds
_IMMUTABLE_TYPES = {type(None), type(...), bool, int, float, str, bytes, range, type, np.str_}
_IMMUTABLE_BASES = (np.number, np.bool_, np.dtype, torch.dtype, PurePath)
_TENSOR_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


class Varying:
    """A value that differs from row to row."""

    what = "a value"  # in messages

    def rows(self) -> Sequence[Any]:
        """Return the very objects that the user's code would have had."""
        self.refuse()

    def refuse(self) -> NoReturn:
        raise NoFastPath(f"it uses {self.what} in a way that is not known")

    def resolved(self) -> "Varying":
        """Return the computed value if this one is lazy, and otherwise this one."""
        return self


@dataclass(eq=False)
class Each(Varying):
    """A real Python object for each row. `is_copy` is as for a `Stack`."""

    items: list[Any]
    is_copy: bool = False

    def rows(self) -> Sequence[Any]:
        return self.items


@dataclass(eq=False)
class Stack(Varying):
    """Rows of one shape and type, as one array.

    `is_copy` says that the rows have the user's values, but may share memory in another way, as
    when the user's are views of the dataset. Writing to them would then have another effect.
    """

    array: Array
    kind: RowKind
    is_copy: bool = False

    def rows(self) -> Sequence[Any]:
        if self.kind == "int":
            return list(self.array.tolist())
        if self.kind == "numpy":
            return list(self.array)
        return [as_kind(row, self.kind) for row in torch.from_numpy(self.array).unbind()]

    def first(self) -> Any:
        return Stack(self.array[:1], self.kind).rows()[0]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]


def kind_of(row: object) -> RowKind:
    if isinstance(row, torch.Tensor):
        return "tensor"
    return "int" if type(row) is int else "numpy"


def is_zero_dimensional(row: object) -> bool:
    """Whether a row is a 0-d NumPy array, which no stack can give."""
    return type(row) is np.ndarray and not row.ndim


def resolved(value: Any) -> Any:
    return value.resolved() if isinstance(value, Varying) else value


def varies(value: Any, depth: int = 4) -> bool:
    """Whether a value is or holds a `Varying`. Only the function's own small containers can."""
    if isinstance(value, Varying):
        return True
    if type(value) is slice:
        return varies(value.start) or varies(value.stop) or varies(value.step)
    if type(value) not in CONTAINERS or not depth:
        return False
    return len(value) <= MOST_ITEMS and any(varies(item, depth - 1) for item in children(value))


def values_in(value: Any) -> Iterator[Any]:
    """Yield a value, and if it is a container that varies, the values in it."""
    yield resolved(value)
    if type(value) in CONTAINERS and varies(value):
        for item in children(value):
            yield from values_in(item)


def rows_of(value: Any, count: int) -> Sequence[Any]:
    """Return what a value is in each of `count` rows."""
    if isinstance(value, Varying):
        return value.resolved().rows()
    if not varies(value):
        return [value] * count
    if type(value) is slice:
        return [slice(*row) for row in rows_of((value.start, value.stop, value.step), count)]
    rows = zip(*(rows_of(item, count) for item in children(value)), strict=True)
    if type(value) is dict:
        return [dict(zip(value, row, strict=True)) for row in rows]
    return list(map(type(value), rows))


def is_immutable(value: object) -> bool:
    """Whether nothing can change a value in any row, so that it does no harm to share it."""
    if type(value) in _IMMUTABLE_TYPES or isinstance(value, _IMMUTABLE_BASES):
        return True
    if isinstance(value, Stack):
        return value.kind in ("int", "numpy") and not value.row_shape
    if isinstance(value, Each):
        return all(map(is_immutable, value.items))
    if type(value) is slice:
        return is_immutable((value.start, value.stop, value.step))
    return type(value) is tuple and all(map(is_immutable, value))


def as_indices(value: object) -> Ints | None:
    """Return one integer for each row, if that is what the value is."""
    if isinstance(value, Stack):
        is_integer = value.array.dtype.kind == "i" and value.kind in ("int", "numpy")
        return ints(value.array) if is_integer and not value.row_shape else None
    if isinstance(value, Each) and set(map(type, value.items)) <= {int, np.int64, np.int32}:
        return ints(value.items)
    return None


def numbers_in(value: Any) -> Array | None:
    """Return a NumPy view of an array or tensor of plain numbers, or None for anything else."""
    if isinstance(value, torch.Tensor):
        return value.numpy() if transport.is_plain(value) and value.dtype in _TENSOR_TYPES else None
    if type(value) not in (np.ndarray, np.memmap) or value.dtype.char not in "?bBhHiIlLqQefd":
        return None
    # A type from another library may reuse one of NumPy's codes, and h5py's enums have metadata.
    is_plain = value.dtype.isnative and value.dtype.isbuiltin != 2 and not value.dtype.metadata
    return np.asarray(value) if is_plain else None


def copied(array: Array, dtype: DType) -> Array:
    """Return a contiguous copy, cast as torch does it, which also transposes quicker than NumPy."""
    out = buffers.empty(array.shape, dtype)
    torch.from_numpy(out).copy_(torch.from_numpy(array))
    return out
