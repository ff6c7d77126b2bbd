"""Gives a field one meaning when files, groups, tables or streams are joined, or refuses to."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from stoker.arrays import ints
from stoker.batch.conversion import Conversion
from stoker.batch.dimensions import Mismatch, lined_up
from stoker.batch.field import OBJECTS, Field
from stoker.batch.meaning import NO_MEANING
from stoker.batch.units import SECONDS, canonical, clock_of
from stoker.errors import DataError, listing


@dataclass(frozen=True)
class _Joining:
    """The field that is being joined, and where its parts come from."""

    name: str
    paths: Sequence[str] | None
    place: Callable[[int], str]
    keep_first: bool

    def error(self, number: int, ours: str, other: int, theirs: str, remedy: str) -> DataError:
        message = f"{self.place(number)} has {ours}, but {self.place(other)} has {theirs}. {remedy}"
        return DataError(message, self.paths[number] if self.paths else None, self.name)


def reconcile(
    name: str,
    fields: Sequence[Field],
    paths: Sequence[str] | None = None,
    *,
    place: Callable[[int], str] | None = None,
    keep_first: bool = False,
) -> list[Conversion]:
    """Return a conversion for each field, after which all mean the same. Or raise `DataError`.

    The first field decides, and what one leaves unsaid is taken to agree. Each conversion's `field`
    has the common meaning; whether types and shapes then agree is for the caller to check.

    Errors name the `place` of a field by its number: by default its path, or else "table 1". With
    `keep_first`, the first field's values are in use already, and must stay as they are.
    """
    first = fields[0].meaning
    if all(field.meaning == first for field in fields):
        return [Conversion(field) for field in fields]
    place = place or (paths.__getitem__ if paths else "table {}".format)
    joining = _Joining(name, paths, place, keep_first)
    found = [Conversion(f, name, paths[n] if paths else None) for n, f in enumerate(fields)]
    _check_packing(fields, joining)
    for part in (_one_numbering, _one_unit, _one_layout, _one_for_each_member):
        found = part(found, joining)
    pairs = zip(found, fields, strict=True)
    found = [replace(each, retypes=each.field.dtype != old.dtype) for each, old in pairs]
    is_presumed = any(field.is_presumed for field in fields)
    for number, conversion in enumerate(found if is_presumed else ()):
        if replace(conversion, retypes=False).changes:
            raise DataError(
                f"its categories, units or coordinates differ in {place(number)}, and .map may "
                "have changed what its numbers mean. Join the tables before .map. Or make them "
                "alike yourself: with .lookup for categories, and else in .map, with the axis or "
                "'units' in ignore= of stoker.open.",
                field=name,
            )
    return [_with(each, {"is_presumed": is_presumed}) for each in found]


def _with(conversion: Conversion, field: dict[str, Any], **changes: Any) -> Conversion:
    return replace(conversion, field=replace(conversion.field, **field), **changes)


def _check_packing(fields: Sequence[Field], joining: _Joining) -> None:
    for number, field in enumerate(fields):
        if field.packing != fields[0].packing:
            ours, theirs = (each.packing or "no scale_factor" for each in (field, fields[0]))
            remedy = "Pass unpack=True to apply them, or unpack=False for the stored numbers."
            raise joining.error(number, ours, 0, theirs, remedy)


def _one_numbering(found: list[Conversion], joining: _Joining) -> list[Conversion]:
    fields = [each.field for each in found]
    keys = {n: _keys(field.names) for n, field in enumerate(fields) if field.names is not None}
    if not keys:
        return found
    first = min(keys)
    shown = [f"the categories {listing(field.names or (), 5)}" for field in fields]
    numbers = _numbering(keys, [n for n in keys if fields[n].ordered], shown, joining)
    codes = {n: ints([numbers[key] for key in own]) for n, own in keys.items()}
    moved = {n for n, own in codes.items() if (own != np.arange(len(own))).any()}
    if joining.keep_first and (len(numbers) > len(keys[first]) or first in moved):
        remedy = "Open the files without rows='file', or give all the same categories."
        raise joining.error(max(keys), shown[max(keys)], first, shown[first], remedy)
    is_label = all(fields[n].is_label for n in keys)
    if plain := [n for n in range(len(fields)) if n not in keys]:
        # Plain numbers beside labels are labels too, unless those are numbered in several ways.
        if is_label and not moved:
            return [_with(each, {"names": None, "is_label": False}) for each in found]
        remedy = "Make both categorical, or open them apart and number each with .lookup."
        raise joining.error(plain[0], f"plain {fields[plain[0]]}", first, shown[first], remedy)
    common: dict[str, Any] = {"names": [name for name, _ in numbers], "is_label": is_label}
    common["ordered"] = all(field.ordered for field in fields)
    if all(field.dtype.kind in "iu" for field in fields) and not joining.keep_first:
        dtype = np.result_type(*(field.dtype for field in fields))
        fits = dtype.kind in "iu" and len(numbers) - 1 <= np.iinfo(dtype).max
        common["dtype"] = dtype if fits else np.dtype(np.int64)
    return [_with(c, common, codes=codes[n] if n in moved else None) for n, c in enumerate(found)]


def _keys(names: list[Any]) -> list[tuple[Any, int]]:
    """Tell repeated names apart, such as the two "crane"s of ImageNet."""
    seen, keys = Counter[Any](), []
    for name in names:
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _numbering(
    keys: dict[int, list[Any]], ordered: list[int], shown: list[str], joining: _Joining
) -> dict[Any, int]:
    """Number names as they come, or if that breaks an order, in one that all agree with."""
    merged = dict.fromkeys(key for own in keys.values() for key in own)
    numbers = {key: code for code, key in enumerate(merged)}
    broken = [n for n in ordered if keys[n] != sorted(keys[n], key=numbers.__getitem__)]
    if not broken:
        return numbers
    if (agreed := _in_order(merged, [keys[n] for n in ordered])) is not None:
        return agreed
    pairs = combinations(ordered, 2)
    clashes = ((a, b) for a, b in pairs if _in_order((), [keys[a], keys[b]]) is None)
    first, second = next(clashes, (ordered[0], ordered[-1]))
    remedy = "Their orders differ. Open them apart, and number each with .lookup."
    raise joining.error(second, shown[second], first, shown[first], remedy)


def _in_order(keys: Iterable[Any], orders: list[list[Any]]) -> dict[Any, int] | None:
    """Number keys so that each of the lists rises, or return None if that is impossible."""
    graph = TopologicalSorter[Any](dict.fromkeys(keys, ()))
    for order in orders:
        for lower, higher in pairwise(order):
            graph.add(higher, lower)
    try:
        return {key: code for code, key in enumerate(graph.static_order())}
    except CycleError:
        return None


def _one_unit(found: list[Conversion], joining: _Joining) -> list[Conversion]:
    units = {n: each.field.units for n, each in enumerate(found) if each.field.units}
    if not units:
        return found
    fields, first = [each.field for each in found], min(units)
    clocks = {n: clock_of(own, fields[n].calendar) for n, own in units.items()}
    common: dict[str, Any] = {"units": units[first], "calendar": fields[first].calendar}
    base, other = clocks[first], {}
    for number, clock in clocks.items():
        if base is None or clock is None:
            agree = canonical(units[number]) == canonical(units[first])
        elif replace(clock, since=base.since) == base:
            agree = True
        else:
            is_numeric = all(f.dtype.kind in "iuf" and not f.packing for f in fields)
            is_timed = {clock.unit, base.unit} <= SECONDS.keys()
            agree = is_numeric and is_timed and clock.calendar == base.calendar
            other[number] = clock
        if not agree:
            remedy = (
                "Open them apart, and convert one in .map. If they are the same, pass "
                "ignore=['units'] to stoker.open."
            )
            raise joining.error(
                number, _units(fields[number]), first, _units(fields[first]), remedy
            )
    if base is None or not other:
        return [_with(each, common) for each in found]
    unit = base.unit
    if not joining.keep_first:
        whole = all(field.dtype.kind in "iu" for field in fields)
        common["dtype"] = np.dtype(np.int64 if whole else np.float64)
        steps = [SECONDS[clock.unit] for clock in (base, *other.values())]
        steps += [clock.origin - base.origin for clock in other.values()]
        if whole:  # the longest unit in which all times are whole numbers
            unit = next((u for u, s in SECONDS.items() if not any(x % s for x in steps)), unit)
        if unit != base.unit:
            common["units"] = f"{unit}s since {base.since}"
    return [
        _with(
            each,
            common,
            scale=SECONDS[other.get(number, base).unit] / SECONDS[unit],
            shift=(other.get(number, base).origin - base.origin) / SECONDS[unit],
        )
        for number, each in enumerate(found)
    ]


def _units(field: Field) -> str:
    calendar = f" in the calendar {field.calendar!r}" if field.calendar else ""
    return f"the units {field.units!r}{calendar}"


def _one_layout(found: list[Conversion], joining: _Joining) -> list[Conversion]:
    named = [n for n, each in enumerate(found) if each.field.dimensions]
    if not named:
        along = next(filter(None, (each.field.row_dimension for each in found)), None)
        return [_with(each, {"row_dimension": along}) for each in found]
    first, found = named[0], list(found)
    common = found[first].field
    for number in named[1:]:
        field = found[number].field
        if len(field.shape) != len(common.shape):
            continue
        try:
            common, order, picks = lined_up(common, field)
        except Mismatch as error:
            raise joining.error(number, error.ours, first, error.theirs, error.remedy) from None
        shape = tuple(field.shape[old] for old in order) if order else field.shape
        found[number] = _with(found[number], {"shape": shape}, order=order, picks=picks)
    layout = {"dimensions": common.dimensions, "row_dimension": common.row_dimension}
    return [_with(c, layout) if len(c.field.shape) == len(common.shape) else c for c in found]


def _one_for_each_member(found: list[Conversion], joining: _Joining) -> list[Conversion]:
    fields = [each.field for each in found]
    by_member = {}
    for member in dict.fromkeys(name for field in fields for name in field.members or ()):
        own = [OBJECTS.meaning_as(field.member(member)) for field in fields]
        by_member[member] = reconcile(
            f"{joining.name}/{member}",
            own,
            joining.paths,
            place=joining.place,
            keep_first=joining.keep_first,
        )
    meanings = {name: each[0].field.meaning for name, each in by_member.items()}
    common = {"members": {n: m for n, m in meanings.items() if m != NO_MEANING} or None}
    results = []
    for number, conversion in enumerate(found):
        members = {name: each[number] for name, each in by_member.items() if each[number].changes}
        if members and not conversion.field.dtype.hasobject:
            ours = f"other categories or units for {listing(members)}"
            remedy = "Join the tables first, and .stack afterwards."
            raise joining.error(number, ours, 0 if number else 1, "its own", remedy)
        results.append(_with(conversion, common, members=members))
    return results
