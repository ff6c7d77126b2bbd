"""Finds how the axes of one field's rows, and the positions along them, map to another's."""

from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch.conversion import Conversion, Mismatch, Picks
from stoker.batch.field import Field
from stoker.batch.meaning import Dimension
from stoker.errors import listing

_LONGITUDES = ("lon", "longitude")


def with_one_layout(found: list[Conversion]) -> list[Conversion]:
    """Return the conversions with the first one's axes, and the `order` and `picks` that fit."""
    named = [number for number, each in enumerate(found) if each.field.dimensions]
    if not named:
        along = next(filter(None, (each.field.row_dimension for each in found)), None)
        return [each.giving(row_dimension=along) for each in found]
    first, found = named[0], list(found)
    common = found[first].field
    for number in named[1:]:
        if len(found[number].field.shape) == len(common.shape):
            try:
                found[number] = lined_up(common, found[number])
            except Mismatch as error:
                raise replace(error, number=number, other=first) from None
            common = replace(found[number].field, shape=common.shape)
    return [
        each.giving(dimensions=common.dimensions, row_dimension=common.row_dimension)
        if len(each.field.shape) == len(common.shape)
        else each
        for each in found
    ]


def lined_up(common: Field, conversion: Conversion) -> Conversion:
    """Return the conversion to the axes of `common`, adding any names and coordinates it lacks.

    A `Mismatch` calls `common` field 0, and the other field 1.
    """
    field = conversion.field
    order = _order(common, field)
    dimensions, picks = [], []
    for new, old in enumerate(order):
        ours, theirs = field.dimensions[old], common.dimensions[new]
        picks.append(_picks(ours, field.shape[old], theirs, common.shape[new]))
        known = ours.coordinates if theirs.coordinates is None else theirs.coordinates
        dimensions.append(Dimension(theirs.name or ours.name, known, ours.varies or theirs.varies))
    return replace(
        conversion.giving(
            shape=tuple(field.shape[old] for old in order),
            dimensions=tuple(dimensions),
            row_dimension=common.row_dimension or field.row_dimension,
        ),
        order=None if order == sorted(order) else tuple(order),
        picks=tuple(picks) if any(each is not None for each in picks) else (),
    )


def _order(common: Field, field: Field) -> list[int]:
    """Match axes by name. Those with names of their own, as "lat" and "latitude", by position."""
    ours, theirs = ([each.name for each in f.dimensions] for f in (field, common))
    shown = [
        f"rows along {f.row_dimension!r} with the axes {listing(names)}"
        for f, names in ((field, ours), (common, theirs))
    ]
    if field.row_dimension != common.row_dimension and (
        (field.row_dimension or "") in theirs or (common.row_dimension or "") in ours
    ):
        remedy = "Open them apart, each with the rows= of the same axis, and use stoker.concat."
        raise Mismatch(1, shown[0], 0, shown[1], remedy)
    shared = {name for name in ours if name and ours.count(name) == theirs.count(name) == 1}
    others = (axis for axis, name in enumerate(ours) if name not in shared)
    return [ours.index(name) if name in shared else next(others) for name in theirs]


def _picks(ours: Dimension, size: int | None, theirs: Dimension, their_size: int | None) -> Picks:
    """Return our positions in their order, or None if nothing has to move."""
    values, other, name = ours.coordinates, theirs.coordinates, ours.name or theirs.name
    if values is None or other is None or values is other:
        return None
    found = _positions(values, other)
    if found is None and name in _LONGITUDES and _is_numeric(values, other):
        found = _positions(values.astype(float) % 360, other.astype(float) % 360)
    forwards, backwards = range(len(values)), range(len(values) - 1, -1, -1)
    if found == list(forwards):
        return None
    # Sequences of different lengths, on one scale.
    if _is_numeric(values, other) and np.array_equal(values[: len(other)], other[: len(values)]):
        return None
    is_whole = size == len(values) and their_size == len(other)
    if is_whole and found is not None:
        return backwards if found == list(backwards) else tuple(found)
    # Tiles and crops lie anywhere on their grids, which then need only run the same way.
    varies = ours.varies or theirs.varies
    if _is_numeric(values, other) and (varies or not is_whole):
        agreement = _direction(values) * _direction(other)
        if agreement > 0 or (varies and not agreement):
            return None
        if varies and size == len(values):
            return backwards
    start = next((n for n, (a, b) in enumerate(zip(values, other, strict=False)) if a != b), 0)
    kind = "coordinates" if _is_numeric(values, other) else "columns"
    shown = [
        f"{len(each):,} {kind} on the axis {name!r} ({'..., ' * bool(start)}"
        f"{listing(each[start:], 4)})"
        for each in (values, other)
    ]
    remedy = (
        "Join them before any crop or padding."
        if found is not None
        else "Open them apart, .select the same ones from each, and use stoker.concat."
    )
    remedy += f" If they may differ, pass ignore=[{name!r}] to stoker.open."
    raise Mismatch(1, shown[0], 0, shown[1], remedy)


def _is_numeric(*arrays: Array) -> bool:
    return all(array.dtype.kind in "iuf" for array in arrays)


def _positions(ours: Array, theirs: Array) -> list[int] | None:
    """Return where each of their coordinates is among ours, if they are the same ones."""
    if len(ours) != len(theirs):
        return None
    if not (numeric := _is_numeric(ours, theirs)):
        ours, theirs = ours.astype(str), theirs.astype(str)
    tolerance = 0.0
    if numeric and "f" in (ours.dtype.kind, theirs.dtype.kind):
        # One grid is often stored as float32 here and float64 there, or computed in another way.
        finite = np.unique(theirs[np.isfinite(theirs)])
        gap = np.diff(finite).min(initial=np.inf)
        tolerance = min(1e-6 * np.abs(finite).max(initial=0), gap / 4)

    def same(first: Any, second: Any) -> bool:
        if tolerance:
            return bool(np.allclose(first, second, 0, tolerance, equal_nan=True))
        return bool(np.array_equal(first, second, equal_nan=numeric))

    if same(ours, theirs):
        return list(range(len(ours)))
    order, their_order = np.argsort(ours), np.argsort(theirs)
    if len(np.unique(ours)) < len(ours) or not same(ours[order], theirs[their_order]):
        return None
    return list(order[np.argsort(their_order)].tolist())


def _direction(numbers: Array) -> int:
    """Return 1 if they rise, -1 if they fall, and else 0."""
    return int((numbers[1:] > numbers[:-1]).all()) - int((numbers[1:] < numbers[:-1]).all())
