"""The values that variables hold while `__getitem__` runs for all rows of a batch at once.

A value that is the same for every row is just that value. One that differs is a `Varying`, and
tuples, lists and dicts may hold both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from stoker.arrays import Array, DType, Ints, ints
from stoker.batch import buffers, transport
from stoker.batch.collation import collate
from stoker.errors import NoFastPath
from stoker.media.image.pixels import as_kind


class Varying:
    """A value that differs from row to row."""

    def rows(self) -> Sequence[Any]:
        """Return the very objects that the user's code would have had."""
        raise NoFastPath(f"it uses {self.what} in a way that is not known")

    def resolved(self) -> "Varying":
        """Return the computed value if this one is lazy, and otherwise this one."""
        return self

    what = "a value"


@dataclass(eq=False)
class Each(Varying):
    """A real Python object for each row. `is_copy` is as for a `Stack`."""

    items: list[Any]
    is_copy: bool = False

    def rows(self) -> Sequence[Any]:
        return self.items


@dataclass(eq=False)
class Stack(Varying):
    """Rows of one shape and type, as one array. `kind` says what each row is to the user.

    With `is_copy`, the user's rows would be views of the dataset's own memory, but these are not.
    """

    array: Array
    kind: Literal["int", "numpy", "tensor", "image"]
    is_copy: bool = False

    def rows(self) -> Sequence[Any]:
        if self.kind in ("int", "numpy"):
            return self.array.tolist() if self.kind == "int" else list(self.array)
        return [as_kind(row, self.kind) for row in torch.from_numpy(self.array).unbind()]

    def first(self) -> Any:
        return Stack(self.array[:1], self.kind).rows()[0]

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]


def numbers_in(value: Any) -> Array | None:
    """Return a NumPy view of an array or tensor of plain numbers, or None for anything else."""
    if isinstance(value, torch.Tensor):
        return value.numpy() if transport.is_plain(value) and value.dtype in _TENSOR_TYPES else None
    if type(value) not in (np.ndarray, np.memmap) or value.dtype.char not in "?bBhHiIlLqQefd":
        return None
    # A type from another library may reuse one of NumPy's codes, and h5py's enums have metadata.
    is_plain = value.dtype.isnative and value.dtype.isbuiltin != 2 and not value.dtype.metadata
    return np.asarray(value) if is_plain else None


_TENSOR_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


def copied(array: Array, dtype: DType) -> Array:
    """Return a contiguous copy, cast as torch does it, which also transposes quicker than NumPy."""
    out = buffers.empty(array.shape, dtype)
    torch.from_numpy(out).copy_(torch.from_numpy(array))
    return out


def as_indices(value: Any) -> Ints | None:
    """Return one integer for each row, if that is what the value is."""
    if isinstance(value, Stack):
        is_integer = value.array.dtype.kind == "i" and value.kind in ("int", "numpy")
        return ints(value.array) if is_integer and not value.row_shape else None
    if isinstance(value, Each) and set(map(type, value.items)) <= {int, np.int64, np.int32}:
        return ints(value.items)
    return None


def varies(value: Any, depth: int = 4) -> bool:
    """Whether a value is or holds a `Varying`. Only the function's own small containers can."""
    if isinstance(value, Varying):
        return True
    if type(value) is slice:
        return varies(value.start) or varies(value.stop) or varies(value.step)
    if type(value) not in (tuple, list, dict) or not depth or len(value) > MOST_ITEMS:
        return False
    return any(
        varies(part, depth - 1) for part in (value.values() if type(value) is dict else value)
    )


MOST_ITEMS = 64  # in a container that the lifted function builds


def rows_of(value: Any, count: int) -> Sequence[Any]:
    """Return what a value is in each of `count` rows."""
    if isinstance(value, Varying):
        return value.resolved().rows()
    if not varies(value):
        return [value] * count
    if type(value) is slice:
        return [slice(*row) for row in rows_of((value.start, value.stop, value.step), count)]
    if type(value) is dict:
        return [dict(zip(value, row, strict=True)) for row in rows_of(tuple(value.values()), count)]
    return list(map(type(value), zip(*(rows_of(part, count) for part in value), strict=True)))


def leaves_of(value: Any) -> list[Any]:
    """Return the values inside the containers that vary."""
    if type(value) not in (tuple, list, dict) or not varies(value):
        return [value.resolved() if isinstance(value, Varying) else value]
    parts = value.values() if type(value) is dict else value
    return [leaf for part in parts for leaf in leaves_of(part)]


def collated(value: Any, count: int, taken: list[Array], sequence: type = list) -> Any:
    """Return what `default_collate` makes of the rows, when it is given them as a `sequence`.

    `taken` collects the arrays in the result, since no two of its tensors may share memory.
    """
    value = value.resolved() if isinstance(value, Varying) else value
    if isinstance(value, Each) and set(map(type, value.items)) == {int}:
        value = Stack(ints(value.items), "int")
    if isinstance(value, Stack):
        array = value.array
        if not array.flags.c_contiguous or any(np.may_share_memory(array, each) for each in taken):
            array = copied(array, array.dtype)
        taken.append(array)
        # NumPy gives a new axis the stride 0, by which torch would take it for another layout.
        return torch.from_numpy(array.ravel().reshape(array.shape) if 0 in array.strides else array)
    if type(value) is dict and varies(value):
        return {key: collated(part, count, taken) for key, part in value.items()}
    if type(value) in (tuple, list) and varies(value):
        return [collated(part, count, taken, tuple) for part in value]
    return collate(sequence(rows_of(value, count)))
