"""Finds how the axes of one field's rows, and the positions along them, map to another's."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.batch.box import Axis
from stoker.batch.field import Field
from stoker.batch.meaning import Dimension
from stoker.errors import listing


@dataclass
class Mismatch(Exception):
    """Says what a field has, what the one that it must match has, and what to do."""

    ours: str
    theirs: str
    remedy: str


def lined_up(common: Field, field: Field) -> tuple[Field, tuple[int, ...] | None, tuple[Axis, ...]]:
    """Return `common` with what only `field` knows, and the `order` and `picks` that lead there."""
    order = _order(common, field)
    dimensions, picks = [], []
    for new, old in enumerate(order):
        ours, theirs = field.dimensions[old], common.dimensions[new]
        picks.append(_picks(ours, field.shape[old], theirs, common.shape[new]))
        known = ours.coordinates if theirs.coordinates is None else theirs.coordinates
        dimensions.append(Dimension(theirs.name or ours.name, known))
    along = common.row_dimension or field.row_dimension
    return (
        replace(common, dimensions=tuple(dimensions), row_dimension=along),
        None if order == sorted(order) else tuple(order),
        tuple(picks) if any(each is not None for each in picks) else (),
    )


def _order(common: Field, field: Field) -> list[int]:
    """Match axes by name. Those with names of their own, as "lat" and "latitude", by position."""
    ours, theirs = ([each.name for each in f.dimensions] for f in (field, common))
    shown = [
        f"rows along {f.row_dimension!r} with the axes {listing(names)}"
        for f, names in ((field, ours), (common, theirs))
    ]
    if field.row_dimension != common.row_dimension and (
        field.row_dimension in filter(None, theirs) or common.row_dimension in filter(None, ours)
    ):
        remedy = "Open them apart, each with the rows= of the same axis, and use stoker.concat."
        raise Mismatch(*shown, remedy)
    shared = {name for name in ours if name and ours.count(name) == theirs.count(name) == 1}
    others = (axis for axis, name in enumerate(ours) if name not in shared)
    return [ours.index(name) if name in shared else next(others) for name in theirs]


def _picks(ours: Dimension, size: int | None, theirs: Dimension, their_size: int | None) -> Axis:
    """Return our positions in their order, or None if nothing has to move."""
    own, other = ours.coordinates, theirs.coordinates
    if own is None or other is None or own is other or own == other:
        return None
    found = _positions(own, other)
    if found == list(range(len(own))):
        return None
    if size == len(own) and their_size == len(other):
        if found is not None:
            backwards = range(len(own) - 1, -1, -1)
            return backwards if found == list(backwards) else tuple(found)
    # Crops lie anywhere on their grids, which then need only run the same way.
    elif _direction(own) and _direction(own) == _direction(other):
        return None
    name = ours.name or theirs.name
    start = next((n for n, (a, b) in enumerate(zip(own, other, strict=False)) if a != b), 0)
    kind = "columns" if isinstance(next(iter(own), 0), str) else "coordinates"
    shown = [
        f"{len(each):,} {kind} on the axis {name!r} ({'..., ' * bool(start)}"
        f"{listing(each[start:], 4)})"
        for each in (own, other)
    ]
    remedy = (
        "Join them before any crop or padding."
        if found is not None
        else "Open them apart, .select the same ones from each, and use stoker.concat."
    )
    raise Mismatch(*shown, f"{remedy} If they may differ, pass ignore=[{name!r}] to stoker.open.")


def _positions(own: tuple[Any, ...], other: tuple[Any, ...]) -> list[int] | None:
    """Return where each of the other coordinates is among our own, if they are the same ones."""
    ours, theirs = np.array(own), np.array(other)
    numeric = ours.dtype.kind in "iuf" and theirs.dtype.kind in "iuf"
    if len(own) != len(other):
        return None
    if not numeric:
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
        return list(range(len(own)))
    order, their_order = np.argsort(ours), np.argsort(theirs)
    if len(np.unique(ours)) < len(ours) or not same(ours[order], theirs[their_order]):
        return None
    return list(order[np.argsort(their_order)].tolist())


def _direction(coordinates: tuple[Any, ...]) -> int:
    """Return 1 for numbers that rise, -1 for those that fall, and 0 for anything else."""
    array = np.array(coordinates)
    if array.dtype.kind not in "iuf":
        return 0
    return 1 if (array[1:] > array[:-1]).all() else -int((array[1:] < array[:-1]).all())
