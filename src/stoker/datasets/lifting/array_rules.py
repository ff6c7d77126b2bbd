"""Steps on arrays and tensors that can be made for all rows at once, with the same bits.

Each rule returns None if it does not apply, and the step is then made row by row. What type and
shape a call gives is learnt by making it on the first row, not worked out here.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from stoker.arrays import Array
from stoker.batch.box import positions
from stoker.batch.values import as_array, take
from stoker.datasets.lifting.purity import NUMBER_TYPES
from stoker.datasets.lifting.varying import Stack, as_indices, copied, numbers_in, varies

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_FOR_INTS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
_SMALL = 1 << 31  # ints below this cannot overflow an int64 in one step

# Calls are recognised by name, whether they are functions or methods.
_COPIES = {"tensor", "array", "clone", "copy", "flatten"}
_CASTS = {
    *[
        "tensor",
        "as_tensor",
        "from_numpy",
        "Tensor",
        "FloatTensor",
        "LongTensor",
        "DoubleTensor",
        "array",
        "asarray",
    ],
    *[
        "ascontiguousarray",
        "astype",
        "copy",
        "clone",
        "contiguous",
        "detach",
        "numpy",
        "to",
        "type",
        "item",
    ],
    *["float", "double", "half", "long", "int", "bool"],
    *(kind.__name__ for kind in NUMBER_TYPES),
}
_RESHAPES = {"view", "reshape", "flatten", "ravel", "squeeze", "unsqueeze", "expand_dims"}
_TRANSPOSITIONS = {"transpose", "permute", "swapaxes", "moveaxis", "t", "T"}
_DISTINCT_SIZES = (2, 3, 4, 5, 6, 7)


def split_key(key: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Split an index into its first part and the rest, if the rest is only ints and slices."""
    first, *rest = key if type(key) is tuple and key else [key]
    return (first, tuple(rest)) if _is_basic(rest) else None


def _is_basic(parts: Any) -> bool:
    return not varies(parts) and all(
        part is ... or part is None or type(part) in (int, slice) for part in parts
    )


def window_of(key: Any, length: int) -> tuple[Array, int] | None:
    """Return the start of each row's slice and their one size, if all lie inside `length` items."""
    if type(key) is not slice or key.step is not None:
        return None
    starts, stops = as_indices(key.start), as_indices(key.stop)
    if starts is None or stops is None or starts.min() < 0 or stops.max() > length:
        return None
    size = int(stops[0] - starts[0])
    return (starts, size) if size > 0 and (stops - starts == size).all() else None


def gathered(owner: Any, key: Any) -> tuple[Stack, bool] | None:
    """Return `array[index]` or `array[start:stop]` for all rows, as one contiguous copy.

    The second result says whether the user's own rows would have been contiguous too.
    """
    array, parts = numbers_in(owner), split_key(key)
    if array is None or parts is None or not array.ndim:
        return None
    array = array[(slice(None), *parts[1])]
    is_contiguous = array[:1].flags.c_contiguous
    if (rows := as_indices(parts[0])) is not None:
        found = as_array(take(array, positions(rows, len(array))))
    elif window := window_of(parts[0], len(array)):
        found = _windows(array, *window)
        is_contiguous = array.flags.c_contiguous
    else:
        return None
    is_tensor = isinstance(owner, torch.Tensor)
    # With `...` in the index, NumPy gives 0-d arrays, but the rows of a `Stack` would be scalars.
    if not is_tensor and found.ndim == 1 and ... in parts[1]:
        return None
    return Stack(
        found, "tensor" if is_tensor else "numpy", is_tensor or found.ndim > 1
    ), is_contiguous


def _windows(array: Array, starts: Array, size: int) -> Array:
    """Pick from a view of all windows, which copies each in one piece and needs no kernel."""
    shape = (len(array) - size + 1, size, *array.shape[1:])
    windows = as_strided(array, shape, (array.strides[0], *array.strides), writeable=False)
    return np.ascontiguousarray(windows[starts])


def sliced(stack: Stack, key: Any) -> Stack | None:
    """`row[key]`, for the same ints and slices in every row."""
    parts = key if type(key) is tuple else (key,)
    if stack.kind not in ("numpy", "tensor") or not stack.row_shape or not _is_basic(parts):
        return None
    first, found = stack.first()[key], stack.array[(slice(None), *parts)]
    # torch does not accept negative strides.
    is_usual = min(found.strides) >= 0 and not (type(first) is np.ndarray and not first.ndim)
    return Stack(found, stack.kind, stack.is_copy) if is_usual else None


def arithmetic(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Stack | None:
    """Do int arithmetic, or `+ - * /` on arrays, which IEEE rounds alike for one row or many."""
    if _is_int(left) and _is_int(right):
        return _int_arithmetic(function, left, right)
    stacks = [each for each in (left, right) if isinstance(each, Stack)]
    other: Any = next((each for each in (left, right) if not isinstance(each, Stack)), 1)
    if not stacks or varies(other) or len({(each.kind, each.array.ndim) for each in stacks}) > 1:
        return None
    kind, axes = stacks[0].kind, len(stacks[0].row_shape)
    operands = [each.array if isinstance(each, Stack) else each for each in (left, right)]
    if (
        function not in _ARITHMETIC
        or kind in ("int", "image")
        or any(x.array.dtype == np.float16 for x in stacks)
    ):
        return None
    if type(other) not in (int, float):
        is_same_library = (
            type(other) is torch.Tensor
            if kind == "tensor"
            else type(other) is np.ndarray or type(other) in NUMBER_TYPES
        )
        # torch promotes types differently for a 0-d tensor than for a 1-d batch of them.
        if not is_same_library or other.ndim > axes or (kind == "tensor" and not axes):
            return None
    if kind == "numpy":
        with np.errstate(all="raise"):  # fall back, so that the user's code gives the warning
            return _stack_of(function(*operands), kind)
    tensors = (torch.from_numpy(x.array) if isinstance(x, Stack) else x for x in (left, right))
    return _stack_of(function(*tensors), kind)


def _is_int(value: Any) -> bool:
    return type(value) is int or (type(value) is Stack and value.kind == "int")


def _int_arithmetic(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Stack | None:
    if function not in _FOR_INTS or type(left) is type(right) is int:
        return None
    first, second = (each if type(each) is int else each.array for each in (left, right))
    for each in (first, second):
        low, high = (each, each) if isinstance(each, int) else (each.min(), each.max())
        if low <= -_SMALL or high >= _SMALL:
            return None
    divides_by_zero = function in _FOR_INTS[3:] and not np.all(second)
    return None if divides_by_zero else Stack(function(first, second), "int")


def _stack_of(result: Any, kind: Any) -> Stack | None:
    array = numbers_in(result)
    return None if array is None else Stack(array, kind)


def converted(
    name: str, call: Callable[[Any], Any], stack: Stack, others: list[Any], is_relaid: bool
) -> Stack | None:
    """Cast, reshape or transpose all rows. `call` applies the operation `name` to one row.

    `is_relaid` says that the user's rows may lie in memory otherwise than the stack's.
    """
    if stack.kind == "image" or any(type(each) is str and each.upper() in "FAK" for each in others):
        return None
    if name in _TRANSPOSITIONS and 0 < len(stack.row_shape) <= len(_DISTINCT_SIZES):
        sizes = _DISTINCT_SIZES[: len(stack.row_shape)]
        moved = call(Stack(np.empty((1, *sizes), np.uint8), stack.kind).first())
        if isinstance(moved, torch.Tensor) != (stack.kind == "tensor"):
            return None
        axes = [1 + sizes.index(size) for size in moved.shape]
        return Stack(stack.array.transpose(0, *axes), stack.kind, stack.is_copy)
    if name not in _CASTS and name not in _RESHAPES:
        return None
    first = call(stack.first())
    kind: Any = (
        "tensor" if isinstance(first, torch.Tensor) else "int" if type(first) is int else "numpy"
    )
    example = (
        np.asarray(first) if type(first) in (int, np.bool_, *NUMBER_TYPES) else numbers_in(first)
    )
    if example is None or (type(first) is np.ndarray and not first.ndim):
        return None
    if name in _RESHAPES:
        if example.dtype != stack.array.dtype:
            return None
        return Stack(stack.array.reshape(-1, *example.shape), kind, stack.is_copy)
    if example.shape != stack.row_shape or not _casts_alike(stack.array, example.dtype):
        return None
    if example.dtype == stack.array.dtype:
        always_copies = name in _COPIES and not any(x is False or x is None for x in others)
        may_be_view = stack.is_copy and not always_copies
        if example.flags.c_contiguous and not stack.array[:1].flags.c_contiguous:
            # The call has had to copy this row, and so the user's too, if that is laid out alike.
            return Stack(copied(stack.array, example.dtype), kind, may_be_view and is_relaid)
        return Stack(stack.array, kind, may_be_view)
    if kind == "tensor":
        return Stack(copied(stack.array, example.dtype), kind)
    with np.errstate(all="raise"):
        return Stack(stack.array.astype(example.dtype), kind)


def _casts_alike(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether a cast gives the same for one value and for many, by whatever way it is made."""
    if not array.size or np.can_cast(array.dtype, dtype) or array.dtype.kind == dtype.kind == "f":
        return array.size > 0 and not (array.dtype == np.float64 and dtype == np.float16)
    # For a value outside the new type's range, some calls raise and others wrap around. A large
    # int may be rounded twice on its way to a float.
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.iinfo(np.int32)
    return array.dtype.kind != "c" and bool(limits.min <= array.min() and array.max() < limits.max)
