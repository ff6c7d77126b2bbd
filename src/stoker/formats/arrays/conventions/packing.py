"""The attributes by which the CF conventions pack floats into ints, and mark missing values.

Values and their types are those of xarray's `decode_cf`, with times left as numbers.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, DType
from stoker.formats.arrays.conventions.node import Node, error_at, items_of, text_of
from stoker.sources.layouts import Converted, Layout

SCALING = ("scale_factor", "add_offset")
_MARKS = ("_FillValue", "missing_value")
ATTRIBUTES = (*SCALING, *_MARKS, "_Unsigned", "dtype")


@dataclass(frozen=True, eq=False)
class _Unpacking:
    """Gives `stored * scale + offset`, or NaN where `stored` is one of the `marks`."""

    dtype: DType
    true_type: DType  # the stored one, but for its sign
    scale: Any
    offset: Any
    marks: list[Any]

    def convert_items(self, values: Array) -> Array:
        stored = values.view(self.true_type)
        values = stored.astype(self.dtype, order="C")
        for mark in self.marks:
            np.copyto(values, np.nan, where=stored == mark)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values

    def parameters(self) -> object:
        return tuple(vars(self).values())


def unpacked(layout: Layout, node: Node) -> Layout:
    """Return the layout of what an array's stored numbers stand for."""
    stored = layout.dtype
    if stored.kind not in "iuf":
        return layout
    true_type = stored
    if stored.kind in "iu" and (sign := (text_of(node, "_Unsigned") or "").lower()):
        kind = {"true": "u", "false": "i"}.get(sign, stored.kind)
        true_type = np.dtype(stored.str.replace(stored.kind, kind))
    scale, offset = (_number(node, key) for key in SCALING)
    marks = _marks(node, stored, true_type)
    if scale is not None or offset is not None:
        is_marked_by_nan = not marks and any(key in node.attributes for key in _MARKS)
        keeps_type = is_marked_by_nan and stored.kind == "f"
        dtype = stored if keeps_type else _scaled_type(true_type, scale, offset)
    elif marks:
        dtype = true_type if true_type.kind == "f" else np.result_type(true_type, np.float32)
    else:
        dtype = np.dtype(bool) if text_of(node, "dtype") == "bool" else true_type
    if dtype == stored and not marks and scale is None and offset is None:
        return layout
    unpacking = _Unpacking(dtype.newbyteorder("="), true_type, scale, offset, marks)
    return Converted(layout, unpacking.dtype, unpacking, "unpacked")


def description(node: Node) -> str | None:
    """Return the scale and offset in words, if there are any."""
    given = (key for key in SCALING if key in node.attributes)
    return ", ".join(f"{key} {items_of(node, key).squeeze()}" for key in given) or None


def _scaled_type(stored: DType, scale: Any, offset: Any) -> DType:
    is_single = [isinstance(number, np.float32) for number in (scale, offset)]
    needs_double = stored.kind in "iu" and stored.itemsize == 4
    if is_single[0] and (offset is None or (is_single[1] and not needs_double)):
        return np.dtype(np.float32)
    return np.dtype(np.float64)


def _marks(node: Node, stored: DType, true_type: DType) -> list[Any]:
    given = (items_of(node, key) for key in _MARKS if key in node.attributes)
    marks = [mark for each in given if each.dtype.kind in "iuf" for mark in each if mark == mark]
    # A mark of a wider float type stands for the nearest stored one, and one of the other sign for
    # the same bits.
    if stored.kind == "f" or stored != true_type:
        with np.errstate(invalid="ignore", over="ignore"):
            marks = [mark.astype(true_type) for mark in marks]
    return list(dict.fromkeys(marks))


def _number(node: Node, key: str) -> Any:
    given = node.attributes.get(key)
    if given is None:
        return None
    if (value := items_of(node, key)).size != 1 or value.dtype.kind not in "iuf":
        problem = f"expected one number as its {key}, found {value!r:.60}."
        raise error_at(node, f"{problem} Pass unpack=False, and unpack it in .map.")
    # JSON's numbers take the array's precision.
    return given if type(given) in (int, float) else value[0]
