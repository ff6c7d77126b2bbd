"""Gives a field one meaning when files, groups, tables or streams are joined, or refuses to."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from stoker.batch.conversion import Conversion, Mismatch
from stoker.batch.dimensions import with_one_layout
from stoker.batch.field import OBJECTS, Field
from stoker.batch.meaning import NO_MEANING
from stoker.batch.numbering import with_one_numbering
from stoker.batch.units import with_one_unit
from stoker.errors import DataError, listing


def reconcile(
    name: str,
    fields: Sequence[Field],
    paths: Sequence[str] | None = None,
    *,
    name_of: Callable[[int], str] | None = None,
    keep_first: bool = False,
) -> list[Conversion]:
    """Return a conversion for each field, after which all mean the same. Or raise `DataError`.

    The first field decides, and what one leaves unsaid is taken to agree. Each conversion's `field`
    has the common meaning; whether types and shapes then agree is for the caller to check.

    Errors name the `name_of` of a field by its number: by default its path, or else "table 1". With
    `keep_first`, the first field's values are in use already, and must stay as they are.
    """
    first = fields[0].meaning
    if all(field.meaning == first for field in fields):
        return [Conversion(field) for field in fields]
    name_of = name_of or (paths.__getitem__ if paths else "table {}".format)
    found = [Conversion(f, name, paths[n] if paths else None) for n, f in enumerate(fields)]
    reconcile_member = partial(reconcile, paths=paths, name_of=name_of, keep_first=keep_first)
    try:
        _check_packing(fields)
        _check_rates(fields)
        found = with_one_numbering(found, keep_first)
        found = with_one_unit(found, keep_first)
        found = with_one_layout(found)
        found = _with_members(found, reconcile_member)
    except Mismatch as error:
        ours = f"{name_of(error.number)} has {error.ours}"
        message = f"{ours}, but {name_of(error.other)} has {error.theirs}. {error.remedy}"
        raise DataError(message, found[error.number].path, name) from None
    pairs = zip(found, fields, strict=True)
    found = [replace(each, retypes=each.field.dtype != old.dtype) for each, old in pairs]
    is_presumed = any(field.is_presumed for field in fields)
    for number, conversion in enumerate(found if is_presumed else ()):
        if replace(conversion, retypes=False).changes:
            raise DataError(
                f"its categories, units or coordinates differ in {name_of(number)}, and .map may "
                "have changed what its numbers mean. Join the tables before .map. Or make them "
                "alike yourself: with .lookup for categories, and else in .map, with the axis or "
                "'units' in ignore= of stoker.open.",
                field=name,
            )
    return [each.giving(is_presumed=is_presumed) for each in found]


def _check_packing(fields: Sequence[Field]) -> None:
    for number, field in enumerate(fields):
        if field.packing != fields[0].packing:
            ours, theirs = (each.packing or "no scale_factor" for each in (field, fields[0]))
            remedy = "Pass unpack=True to apply them, or unpack=False for the stored numbers."
            raise Mismatch(number, ours, 0, theirs, remedy)


def _check_rates(fields: Sequence[Field]) -> None:
    rates = [(number, field.rate) for number, field in enumerate(fields) if field.rate]
    for number, rate in rates:
        if rate != rates[0][1]:
            remedy = "Pass one rate= to stoker.open or .decode for all of them."
            raise Mismatch(number, f"{rate:,} Hz", rates[0][0], f"{rates[0][1]:,} Hz", remedy)


def _with_members(
    found: list[Conversion], reconcile_member: Callable[[str, list[Field]], list[Conversion]]
) -> list[Conversion]:
    """Return the conversions with one for each member of their records that must change."""
    fields = [each.field for each in found]
    by_member = {}
    for member in dict.fromkeys(name for field in fields for name in field.members or ()):
        of_member = [OBJECTS.meaning_as(field.member(member)) for field in fields]
        by_member[member] = reconcile_member(f"{found[0].name}/{member}", of_member)
    meanings = {name: each[0].field.meaning for name, each in by_member.items()}
    common = {name: each for name, each in meanings.items() if each != NO_MEANING}
    results = []
    for number, conversion in enumerate(found):
        members = {name: each[number] for name, each in by_member.items() if each[number].changes}
        if members and not conversion.field.dtype.hasobject:
            ours = f"other categories or units for {listing(members)}"
            remedy = "Join the tables first, and .stack afterwards."
            raise Mismatch(number, ours, 0 if number else 1, "its own", remedy)
        results.append(replace(conversion.giving(members=common or None), members=members))
    return results
