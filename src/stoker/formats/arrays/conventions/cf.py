"""What the CF conventions say of an array's units, flags, axes and coordinates."""

import re
from dataclasses import replace

import numpy as np

from stoker.batch.meaning import NO_MEANING, Dimension, Meaning
from stoker.errors import DataError
from stoker.formats.arrays.conventions import packing
from stoker.formats.arrays.conventions.node import NamedAxis, Node, items_of, text_of
from stoker.sources.layouts import Converted, InMemory

# Axes of which a file that is one sample may cover any stretch: those of maps, and counters.
_SHIFTING_AXES = re.compile(
    r"[xy]c?|r?lat|r?lon|latitude|longitude|easting|northing|index|sample|obs|frame", re.IGNORECASE
)
_TIME = re.compile(r"t|(.*_)?time(s|stamps?|_.*)?", re.IGNORECASE)
_MOST_CODES = 1 << 16


def units_of(node: Node) -> Meaning:
    """Return the units and calendar. The bounds of a coordinate have those of the coordinate."""
    if "units" not in node.attributes and (node.shape or ())[1:] == (2,):
        for _, owner in node.axes()[:1]:
            if owner is not None and text_of(owner, "bounds") == node.name.rpartition("/")[2]:
                node = owner
    if not (units := text_of(node, "units")):
        return NO_MEANING
    return Meaning(units=units, calendar=text_of(node, "calendar"))


def flag_names(node: Node) -> list[str] | None:
    """Return the name of each code, if the array has `flag_values`."""
    if "flag_values" not in node.attributes or "flag_masks" in node.attributes:
        return None
    codes = items_of(node, "flag_values")
    names = (text_of(node, "flag_meanings") or "").split()
    is_valid = codes.dtype.kind in "iu" and len(names) == len(codes)
    return by_code(dict(zip(names, codes.tolist(), strict=True))) if is_valid else None


def by_code(codes: dict[str, int]) -> list[str] | None:
    """List names by their codes. A code in between, which has no name, stands for itself."""
    names = {code: name for name, code in codes.items()}
    if not 0 <= (last := max(names, default=-1)) < _MOST_CODES:
        return None
    return [names.get(code, str(code)) for code in range(last + 1)]


def dimensions_of(node: Node, row_axis: int | None) -> list[Dimension]:
    """Return a dimension for each stored axis, or none. Times are expected to differ."""
    found = []
    for number, axis in enumerate(node.axes()):
        holder = None
        if number != row_axis and not _TIME.fullmatch(axis.name or ""):
            holder = axis.coordinates or (None if row_axis is None else _auxiliary(node, axis))
        if holder is None or " since " in (text_of(holder, "units") or ""):
            found.append(Dimension(axis.name))
            continue
        varies = row_axis is None and bool(_SHIFTING_AXES.fullmatch(axis.name or ""))
        found.append(replace(_with_coordinates(axis.name, holder), varies=varies))
    return found


def _auxiliary(node: Node, axis: NamedAxis) -> Node | None:
    """Find what labels an axis that has no coordinates of its own, such as names of stations."""
    for name in sorted((text_of(node, "coordinates") or "").split()):
        other = node.parent.get(name) if node.parent and axis.name else None
        if other is not None and [each.name for each in other.axes()[:1]] == [axis.name]:
            if len(other.shape or ()) == 1 or other.layout().dtype == "S1":
                return other
    return None


def _with_coordinates(name: str | None, holder: Node) -> Dimension:
    try:
        values = holder.values()
        if packing.description(holder):
            layout = packing.unpacked(InMemory(values), holder)
            values = layout.items.convert_items(values) if isinstance(layout, Converted) else values
    except DataError as error:  # which matters only once this file is compared with another
        return Dimension.of(name, np.array([f"unreadable: {error}"]))
    if values.ndim == 2 and values.dtype == "S1":  # netCDF's way with text of a fixed length
        values = np.ascontiguousarray(values).view(f"S{values.shape[1]}")[:, 0]
    if values.dtype.kind == "S":
        values = np.char.decode(values, errors="replace")
    is_list = values.ndim == 1 and values.dtype.kind != "V"
    return Dimension.of(name, values) if is_list else Dimension(name)
