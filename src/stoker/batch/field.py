"""What is known of a field before any of its rows is read."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stoker.arrays import DType

_GUESS = 64  # for the length of a ragged axis, and for the bytes of a Python object


@dataclass(frozen=True)
class Field:
    """The type and shape of one row. A ragged axis is `None`."""

    dtype: DType
    shape: tuple[int | None, ...] = ()
    kind: Literal["array", "text", "bytes", "image", "object"] = "array"
    guessed: bool = field(default=False, compare=False)  # the shape is that of one row of many
    optional: bool = field(default=False, compare=False)  # text that may be None
    stacked: bool = field(default=False, compare=False)  # a batch has one size, even on a None axis

    def __repr__(self) -> str:
        name = self.kind if self.dtype.hasobject and self.kind != "array" else str(self.dtype)
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{name}[{sizes}]" if self.shape else name

    @property
    def ragged(self) -> bool:
        return None in self.shape

    @property
    def size(self) -> int:
        """The bytes of one row, guessed if rows differ."""
        item = _GUESS if self.dtype.hasobject else self.dtype.itemsize
        return item * math.prod(_GUESS if size is None else size for size in self.shape)


INDEX = Field(np.dtype(np.int64))
TEXT = Field(np.dtype(object), (), "text")


def common_type(first: DType, second: DType) -> DType | None:
    """The native type that holds both, if they differ at most in byte order or width of text."""
    if first.kind == second.kind and first.kind in "SU":
        return np.promote_types(first, second)
    first, second = first.newbyteorder("="), second.newbyteorder("=")
    if first.names and first.names == second.names:  # padding may differ too
        return first if all(first[name] == second[name] for name in first.names) else None
    return first if first == second else None
