"""Quicker ways to the very results of some slow calls on real objects.

Each takes the real function and its arguments, and returns what to call in its place. It raises
`NoFastPath`, or a `TypeError`, for all that it is not sure of.
"""

import struct
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.datasets.keeping.packing import numbers_of
from stoker.errors import NoFastPath

_LEAST_NUMBERS = 128  # for fewer, torch itself is as quick
_LEAST_IN_ARRAYS = 1024
_LEAST_ROWS = 32
_PACKED = {torch.int64: "q", torch.int32: "i", torch.float32: "d", torch.float64: "d"}


class Quicker(NamedTuple):
    call: Callable[[], Any]
    saved: float  # microseconds, roughly


def _tensor(_: Any, data: Any, *, dtype: Any = None) -> Quicker:
    """torch converts a list a number at a time, through several layers, also inside arrays."""
    if type(data) not in (list, tuple) or not data or torch.overrides.has_torch_function_unary(0):
        raise NoFastPath
    if type(data[0]) is np.ndarray and dtype is None:
        return _stacked(data)
    shape = [len(data)]
    if type(data[0]) is list:
        shape.append(len(data[0]))
        if set(map(type, data)) != {list} or len(set(map(len, data))) > 1:
            raise NoFastPath
        data = list(chain.from_iterable(data))
    if (count := len(data)) < _LEAST_NUMBERS or not (kinds := set(map(type, data))) <= {int, float}:
        raise NoFastPath
    if dtype is None:
        dtype = torch.get_default_dtype() if float in kinds else torch.int64
    try:
        code = _PACKED[dtype]
        data = bytearray(struct.pack(f"{len(data)}{code}", *data))
    except (KeyError, OverflowError, struct.error):
        raise NoFastPath from None
    numbers = torch.frombuffer(data, dtype=torch.float64 if code == "d" else dtype)
    numbers = numbers.view(shape) if len(shape) > 1 else numbers
    return Quicker(partial(numbers.to, dtype, copy=True), (count - _LEAST_NUMBERS) / 25)


def _of_type(dtype: torch.dtype, function: Any, data: Any) -> Quicker:
    if type(data) is not list:  # a tuple could be a size
        raise NoFastPath
    return _tensor(function, data, dtype=dtype)


def _stacked(rows: Any) -> Quicker:
    first = rows[0]
    is_plain = first.dtype.isnative and first.dtype.char in "?bBhilefd"
    if not is_plain or not first.ndim or first.size * len(rows) < _LEAST_IN_ARRAYS:
        raise NoFastPath
    for row in rows:
        if type(row) is not np.ndarray or (row.dtype, row.shape) != (first.dtype, first.shape):
            raise NoFastPath

    def stack() -> torch.Tensor:
        dtype = torch.from_numpy(np.empty(0, first.dtype.char)).dtype
        out = torch.empty((len(rows), *first.shape), dtype=dtype)
        np.stack(rows, out=numbers_of(out))
        return out

    return Quicker(stack, first.size * len(rows) / 25)


def _shuffle(function: Any, generator: Any, x: Any) -> Quicker:
    """NumPy swaps rows in Python's time, and numbers in C's, by the same draws."""
    if type(x) is not np.ndarray or x.ndim < 2 or len(x) < _LEAST_ROWS:
        raise NoFastPath
    if not x.flags.writeable or not x.flags.forc or not x.size:
        raise NoFastPath

    def shuffle() -> None:
        function(generator, order := np.arange(len(x)))
        x[...] = x[order]

    return Quicker(shuffle, len(x))


IDIOMS: dict[str, Callable[..., Quicker]] = {
    "numpy.random:RandomState.shuffle": _shuffle,
    "torch:FloatTensor": partial(_of_type, torch.float32),
    "torch:LongTensor": partial(_of_type, torch.int64),
    "torch:as_tensor": _tensor,
    "torch:tensor": _tensor,
}
CONVERTERS = {name.removeprefix("torch:") for name in IDIOMS if name.startswith("torch:")}
