"""Steps on arrays and tensors that can be made for all rows at once, with the same bits.

Each rule returns None if it does not apply, and the step is then made row by row. What type and
shape a call gives is learnt by making it on the first row, not worked out here.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from stoker.arrays import Array, DType, Ints
from stoker.batch.box import positions
from stoker.batch.values import as_array, take
from stoker.datasets.lifting.purity import NUMBER_TYPES
from stoker.datasets.lifting.varying import (
    Stack,
    as_indices,
    copied,
    is_zero_dimensional,
    kind_of,
    numbers_in,
    varies,
)

Operator = Callable[[Any, Any], Any]

_FOR_ARRAYS = (operator.add, operator.sub, operator.mul, operator.truediv)
_FOR_INTS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
_SMALL = 1 << 31  # ints below this cannot overflow an int64 in one step

# Calls are recognised by name, whether they are functions or methods.
_COPIES = {"tensor", "array", "clone", "copy"}
_CASTS = {
    *_COPIES,
    *("as_tensor", "from_numpy", "Tensor", "FloatTensor", "LongTensor", "DoubleTensor"),
    *("asarray", "ascontiguousarray", "astype", "contiguous", "detach", "numpy", "to", "type"),
    *("item", "float", "double", "half", "long", "int", "bool"),
    *(kind.__name__ for kind in NUMBER_TYPES),
}
_RESHAPES = {"view", "reshape", "flatten", "ravel", "squeeze", "unsqueeze", "expand_dims"}
_TRANSPOSITIONS = {"transpose", "permute", "swapaxes", "moveaxis", "t", "T"}
_DISTINCT_SIZES = (2, 3, 4, 5, 6, 7)


@dataclass(frozen=True)
class RowIndex:
    """An index that picks a row or a window of the first axis, and then the same of each.

    `window` is None where each of `starts` is a single row. `rest` has only ints and slices.
    """

    starts: Ints
    window: int | None
    rest: tuple[Any, ...]


def row_index(key: Any, length: int) -> RowIndex | None:
    """Recognise `[index, ...]`, or `[start:stop, ...]` with windows of one size within `length`."""
    first, *rest = key if type(key) is tuple and key else [key]
    if rest and not _is_basic(rest):
        return None
    if (rows := as_indices(first)) is not None:
        return RowIndex(positions(rows, length), None, tuple(rest))
    if type(first) is not slice or first.step is not None:
        return None
    starts, stops = as_indices(first.start), as_indices(first.stop)
    if starts is None or stops is None or starts.min() < 0 or stops.max() > length:
        return None
    size = int(stops[0] - starts[0])
    if size <= 0 or (stops - starts != size).any():
        return None
    return RowIndex(starts, size, tuple(rest))


def _is_basic(indices: Sequence[Any]) -> bool:
    return not varies(indices) and all(
        index is ... or index is None or type(index) in (int, slice) for index in indices
    )


@dataclass(frozen=True)
class Gathered:
    """Rows as one contiguous copy, and how they lay in the array that they came from."""

    stack: Stack
    source_strides: tuple[int, ...]
    was_contiguous: bool


def gathered(owner: object, key: Any) -> Gathered | None:
    """`array[index]` or `array[start:stop]`."""
    array = numbers_in(owner)
    if array is None or not array.ndim or (index := row_index(key, len(array))) is None:
        return None
    array = array[:, *index.rest]
    if index.window is None:
        rows = as_array(take(array, index.starts))
    else:
        rows = _windows(array, index.starts, index.window)
    if isinstance(owner, torch.Tensor):
        stack = Stack(rows, "tensor", is_copy=True)
    elif rows.ndim == 1 and ... in index.rest:
        return None  # NumPy then gives 0-d arrays, but the rows of a stack would be scalars
    else:
        stack = Stack(rows, "numpy", is_copy=rows.ndim > 1)
    return Gathered(stack, array.strides, array[: index.window or 1].flags.c_contiguous)


def _windows(array: Array, starts: Ints, size: int) -> Array:
    """Pick from a view of all windows, which copies each in one piece and needs no kernel."""
    shape = (len(array) - size + 1, size, *array.shape[1:])
    windows = as_strided(array, shape, (array.strides[0], *array.strides), writeable=False)
    return np.ascontiguousarray(windows[starts])


def sliced(stack: Stack, key: Any) -> Stack | None:
    """`row[key]`, for the same ints and slices in every row."""
    indices = key if type(key) is tuple else (key,)
    if stack.kind not in ("numpy", "tensor") or not stack.row_shape or not _is_basic(indices):
        return None
    if is_zero_dimensional(stack.first()[key]):
        return None
    rows = stack.array[:, *indices]
    # torch does not accept negative strides.
    return Stack(rows, stack.kind, stack.is_copy) if min(rows.strides) >= 0 else None


def arithmetic(function: Operator, left: Any, right: Any) -> Stack | None:
    """Do int arithmetic, or `+ - * /` on arrays, which IEEE rounds alike for one row or many."""
    stack, other = (left, right) if isinstance(left, Stack) else (right, left)
    if not isinstance(stack, Stack):
        return None
    operands = [each.array if isinstance(each, Stack) else each for each in (left, right)]
    if _is_int(left) and _is_int(right):
        return _int_arithmetic(function, *operands)
    if function not in _FOR_ARRAYS or not _combines_alike(stack, other):
        return None
    if stack.kind == "tensor":
        operands = [torch.from_numpy(x.array) if isinstance(x, Stack) else x for x in (left, right)]
    result = numbers_in(function(*operands))
    if result is None:
        return None
    # NumPy's scalars warn of an overflow, where its arrays wrap around in silence.
    if stack.kind == "numpy" and result.ndim == 1 and result.dtype.kind in "iu":
        unwrapped = function(*(np.asarray(each, float) for each in operands))
        if not _fits(unwrapped, result.dtype) or np.abs(unwrapped).max() > 2**62:
            return None
    return Stack(result, stack.kind)


def _combines_alike(stack: Stack, other: Any) -> bool:
    """Whether arithmetic with `other` broadcasts and promotes for a stack as for each row."""
    if stack.kind not in ("numpy", "tensor") or stack.array.dtype == np.float16:
        return False
    if type(other) in (int, float):
        return True
    if isinstance(other, Stack):
        is_alike = other.kind == stack.kind and other.array.ndim == stack.array.ndim
        return is_alike and other.array.dtype != np.float16
    axes = len(stack.row_shape)
    if stack.kind == "numpy":
        return type(other) in (np.ndarray, *NUMBER_TYPES) and other.ndim <= axes
    # torch promotes types differently for a 0-d tensor than for a 1-d batch of them.
    return type(other) is torch.Tensor and axes > 0 and other.ndim <= axes


def _is_int(value: object) -> bool:
    return type(value) is int or (type(value) is Stack and value.kind == "int")


def _int_arithmetic(function: Operator, left: Any, right: Any) -> Stack | None:
    if function not in _FOR_INTS:
        return None
    for each in (left, right):
        low, high = (each, each) if type(each) is int else (each.min(), each.max())
        if low <= -_SMALL or high >= _SMALL:
            return None
    divides_by_zero = function in (operator.floordiv, operator.mod) and not np.all(right)
    return None if divides_by_zero else Stack(function(left, right), "int")


@dataclass(frozen=True)
class RowCall:
    """A call of the function or method `name`, which `on` makes for one row with `options`."""

    name: str
    on: Callable[[Any], Any]
    options: list[Any]


def converted(call: RowCall, stack: Stack, is_relaid: bool) -> Stack | None:
    """Cast, reshape or transpose all rows.

    `is_relaid` says that the user's rows may lie in memory otherwise than the stack's.
    """
    has_order = any(type(each) is str and each.upper() in "FAK" for each in call.options)
    if stack.kind == "image" or has_order:
        return None
    if call.name in _TRANSPOSITIONS:
        return _transposed(call, stack)
    if call.name not in _CASTS and call.name not in _RESHAPES:
        return None
    first = call.on(stack.first())
    is_number = type(first) in (int, np.bool_, *NUMBER_TYPES)
    example = np.asarray(first) if is_number else numbers_in(first)
    if example is None or is_zero_dimensional(first):
        return None
    array, kind = stack.array, kind_of(first)
    if call.name in _RESHAPES:
        is_same_type = example.dtype == array.dtype
        return (
            Stack(array.reshape(-1, *example.shape), kind, stack.is_copy) if is_same_type else None
        )
    if example.shape != stack.row_shape or not _casts_alike(array, example.dtype):
        return None
    if example.dtype != array.dtype:
        cast = copied(array, example.dtype) if kind == "tensor" else array.astype(example.dtype)
        return Stack(cast, kind)
    always_copies = call.name in _COPIES and not any(x is False or x is None for x in call.options)
    may_be_view = stack.is_copy and not always_copies
    if example.flags.c_contiguous and not array[:1].flags.c_contiguous:
        # The call has had to copy this row, and so the user's too, if that is laid out alike.
        return Stack(copied(array, example.dtype), kind, may_be_view and is_relaid)
    return Stack(array, kind, may_be_view)


def _transposed(call: RowCall, stack: Stack) -> Stack | None:
    """Find where the axes go from a row whose axes all differ in size."""
    if not 0 < len(stack.row_shape) <= len(_DISTINCT_SIZES):
        return None
    sizes = _DISTINCT_SIZES[: len(stack.row_shape)]
    moved = call.on(Stack(np.empty((1, *sizes), np.uint8), stack.kind).first())
    if kind_of(moved) != stack.kind:
        return None
    axes = [1 + sizes.index(size) for size in moved.shape]
    return Stack(stack.array.transpose(0, *axes), stack.kind, stack.is_copy)


def _casts_alike(array: Array, dtype: DType) -> bool:
    """Whether a cast gives the same for one value and for many, by whatever way it is made."""
    if not array.size or (array.dtype == np.float64 and dtype == np.float16):
        return False
    if np.can_cast(array.dtype, dtype) or array.dtype.kind == dtype.kind == "f":
        return True
    # For a value outside the new type's range, some calls raise and others wrap around. A large
    # int may be rounded twice on its way to a float.
    return _fits(array, dtype if dtype.kind in "iu" else np.dtype(np.int32))


def _fits(array: Array, integer_type: DType) -> bool:
    limits = np.iinfo(integer_type)
    # Python compares ints with floats exactly, where NumPy would round the limit.
    return bool(limits.min <= array.min().item() and array.max().item() <= limits.max)
