"""Rebuilds the NumPy values in a pickle from their bytes, without NumPy's own unpickling.

That takes any flags for a dtype, with which a file could pass its bytes off as Python objects. Here
only plain numbers and strings are built, and anything else is a `ValueError`.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, DType


@dataclass
class PickledDType:
    """A dtype, whose byte order the pickle sets after it has made it."""

    dtype: DType


@dataclass
class PickledArray:
    """An array, which the pickle makes empty and fills later."""

    array: Array


def call(function: str, arguments: tuple[Any, ...]) -> Any:
    """Return what a call of the global "module name" would build."""
    match function.replace("._core.", ".core."), arguments:
        case "_codecs encode", (str(text), "latin1"):  # bytes, before pickle had an opcode for them
            return text.encode("latin-1")
        case "__builtin__ bytes", ():
            return b""
        case "numpy dtype", (str(code), *_) if re.fullmatch(r"[biufcSU]\d{1,6}", code):
            return PickledDType(np.dtype(code))
        case "numpy.core.multiarray _reconstruct", (("numpy ndarray",), *_):
            return PickledArray(np.zeros(0))
        case "numpy.core.multiarray scalar", (PickledDType(dtype), bytes(data)):
            return PickledArray(_array(data, dtype, (), "C"))
        case "numpy.core.numeric _frombuffer", (data, PickledDType(dtype), shape, order):
            return PickledArray(_array(data, dtype, shape, order))
    raise ValueError(function)


def set_state(target: Any, state: Any) -> None:
    match target, state:
        case PickledDType(), (3, "<" | ">" | "|" as order, None, None, None, *_):
            target.dtype = target.dtype.newbyteorder(order)
        case PickledArray(), (1, shape, PickledDType(dtype), is_fortran, bytes(data)):
            target.array = _array(data, dtype, shape, "F" if is_fortran else "C")
        case _:
            raise ValueError("an unknown state")


def _array(data: bytes, dtype: DType, shape: Any, order: Any) -> Array:
    return np.frombuffer(data, dtype).reshape(shape, order=order)
