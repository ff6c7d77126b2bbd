"""What is known of a field before any of its rows is read."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from stoker.arrays import DType

# The length of a ragged axis, or the bytes of an object, if no row of the field was measured.
_ASSUMED_SIZE = 64


@dataclass(frozen=True)
class Field:
    """The type and shape of one row. A ragged axis is `None`."""

    dtype: DType
    shape: tuple[int | None, ...] = ()
    kind: Literal["array", "text", "bytes", "image", "object"] = "array"
    guessed: bool = field(
        default=False, compare=False
    )  # the shape was seen in a sample of rows only
    optional: bool = field(default=False, compare=False)  # text that may be None
    stacked: bool = field(default=False, compare=False)  # a batch has one size, even on a None axis
    measured: int = field(default=0, compare=False)  # the mean bytes of a row, where rows differ

    names: list[Any] | None = field(default=None, compare=False)  # of a categorical field's codes
    is_label: bool = field(default=False, compare=False)  # to its own library, a code is the value
    mode: str | None = field(default=None, compare=False)  # how its images were decoded

    def __repr__(self) -> str:
        name = self.kind if self.dtype.hasobject and self.kind != "array" else str(self.dtype)
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{name}[{sizes}]" if self.shape else name

    @property
    def ragged(self) -> bool:
        return None in self.shape

    def is_keyed_by_names(self, keys_are_text: bool) -> bool:
        """Whether the keys of a join or lookup refer to this field's `names`, and not its codes.

        Numbers refer to the codes only if the names are text.
        """
        if self.names is None:
            return False
        return keys_are_text or not all(isinstance(name, str) for name in self.names)

    def with_measured_size(self, size: float, rows: int = 1) -> "Field":
        """Return a copy that records that `rows` of its rows take `size` bytes in total."""
        return replace(self, measured=math.ceil(size / max(rows, 1)))

    @property
    def size(self) -> int:
        """The bytes of one row, or their mean if rows differ."""
        if self.measured and (self.ragged or self.dtype.hasobject):
            return self.measured
        item = _ASSUMED_SIZE if self.dtype.hasobject else self.dtype.itemsize
        return item * math.prod(_ASSUMED_SIZE if size is None else size for size in self.shape)


INDEX = Field(np.dtype(np.int64))
TEXT = Field(np.dtype(object), (), "text")


def unify(first: Field, second: Field, *, widen: bool = False) -> Field | None:
    """Return a field that holds the rows of both, or None. Axes that differ become ragged.

    Types may differ in byte order, padding and width of text. With `widen`, different numbers
    become NumPy's common type. That can round ints above 2**53, which the caller must rule out.
    """
    dtype = _common_type(first.dtype, second.dtype, widen)
    kinds = {first.kind, second.kind}
    if dtype is None or len(first.shape) != len(second.shape):
        return None
    if len(kinds) > 1 and kinds != {"image", "array"}:
        return None
    # Images can stay encoded for a later step only if that step can decode them all in one way.
    alike = len(kinds) == 1 and (first.kind != "image" or first.mode == second.mode)
    return Field(
        dtype,
        shape=tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)),
        kind=first.kind if alike else "array",
        guessed=first.guessed or second.guessed,
        optional=first.optional or second.optional,
        stacked=first.stacked or second.stacked,
        measured=max(first.size, second.size),
        names=first.names if first.names == second.names else None,
        is_label=first.is_label and second.is_label,
        mode=first.mode if first.mode == second.mode else None,
    )


def _common_type(first: DType, second: DType, widen: bool) -> DType | None:
    if first == second and first.isnative:
        return first
    kinds = {first.kind, second.kind}
    if kinds in ({"S"}, {"U"}) or (widen and kinds <= set("biuf")):
        return np.promote_types(first, second)
    first, second = first.newbyteorder("="), second.newbyteorder("=")
    if first.names and first.names == second.names:
        return first if all(first[name] == second[name] for name in first.names) else None
    return first if first == second else None
