"""Units as the CF conventions write them: which spellings are equal, and how times convert."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from stoker.batch.conversion import Conversion, Mismatch
from stoker.batch.field import Field

# The spellings of each unit, in lower case. Symbols, whose case matters, are not listed.
_SPELLINGS = {
    "K": "k kelvin degk degreek degreesk degreekelvin degreeskelvin °k",
    "degC": "celsius degc degreec degreesc degreecelsius degreescelsius °c ℃ centigrade",
    "degF": "fahrenheit degf degreef degreesf degreefahrenheit degreesfahrenheit °f",
    "degree": "degree deg ° degreen degreesn degreenorth degreesnorth degreee degreese "
    "degreeeast degreeseast",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "cm": "centimeter centimetre",
    "mm": "millimeter millimetre",
    "um": "micrometer micrometre micron µm μm",
    "nm": "nanometer nanometre",
    "g": "gram",
    "kg": "kilogram",
    "Pa": "pa pascal",
    "hPa": "hpa hectopascal millibar mbar mb",
    "W": "watt",
    "J": "joule",
    "N": "newton",
    "V": "volt",
    "Hz": "hz hertz",
    "mol": "mole",
    "rad": "radian",
    "%": "percent",
    "day": "day d",
    "hour": "hour hr h",
    "minute": "minute min",
    "second": "second sec s",
    "millisecond": "millisecond msec ms",
    "microsecond": "microsecond usec us",
    "nanosecond": "nanosecond nsec ns",
    "month": "month",
    "year": "year yr",
    "1": "1 dimensionless unitless fraction (0-1) 0-1",
}
_UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}
_FACTOR = re.compile(r"\s*([/.*·]?)\s*([^\W\d]+|[%°℃]\w?|1\b)(?:(?:\*\*|\^)?([+-]?\d+))?")
_SUPERSCRIPTS = str.maketrans("⁻¹²³", "-123")

_SECONDS = {
    "day": Fraction(86400),
    "hour": Fraction(3600),
    "minute": Fraction(60),
    "second": Fraction(1),
    "millisecond": Fraction(1, 10**3),
    "microsecond": Fraction(1, 10**6),
    "nanosecond": Fraction(1, 10**9),
}
_SINCE = re.compile(
    r"\s*(\w+)\s+since\s+((-?\d+)-(\d+)(?:-(\d+))?"
    r"(?:[T ]\s*(\d+)(?::(\d+)(?::(\d+(?:\.\d*)?))?)?)?"
    r"\s*(?:Z|UTC|GMT|([+-])(\d\d?):?(\d\d)?)?)\s*",
    re.IGNORECASE,
)
# Calendars that count the real days can be converted into each other.
_CALENDARS = dict.fromkeys(["standard", "gregorian", "proleptic_gregorian", "julian"], "real")
_CALENDARS |= {"365_day": "noleap", "366_day": "all_leap"}


@dataclass(frozen=True)
class _Clock:
    """Times that are counted in `unit` from `origin`, which is in seconds of the calendar."""

    unit: str
    origin: Fraction
    calendar: str
    since: str  # the origin as it was written


def with_one_unit(found: list[Conversion], keep_first: bool) -> list[Conversion]:
    """Return the conversions with the same `units`. Only times are converted."""
    units = {n: each.field.units for n, each in enumerate(found) if each.field.units}
    if not units:
        return found
    fields, first = [each.field for each in found], min(units)
    clocks = {n: _clock_of(unit, fields[n].calendar) for n, unit in units.items()}
    common: dict[str, Any] = {"units": units[first], "calendar": fields[first].calendar}
    base, other = clocks[first], {}
    is_numeric = all(field.dtype.kind in "iuf" and not field.packing for field in fields)
    for number, clock in clocks.items():
        if base is None or clock is None:
            agree = _canonical(units[number]) == _canonical(units[first])
        elif replace(clock, since=base.since) == base:
            agree = True
        else:
            is_timed = {clock.unit, base.unit} <= _SECONDS.keys()
            agree = is_numeric and is_timed and clock.calendar == base.calendar
            other[number] = clock
        if not agree:
            remedy = (
                "Open them apart, and convert one in .map. If they are the same, pass "
                "ignore=['units'] to stoker.open."
            )
            ours, theirs = _in_words(fields[number]), _in_words(fields[first])
            raise Mismatch(number, ours, first, theirs, remedy)
    if base is None or not other:
        return [each.giving(**common) for each in found]
    unit = base.unit
    if not keep_first:
        whole = all(field.dtype.kind in "iu" for field in fields)
        common["dtype"] = np.dtype(np.int64 if whole else np.float64)
        steps = [_SECONDS[clock.unit] for clock in (base, *other.values())]
        steps += [clock.origin - base.origin for clock in other.values()]
        if whole:  # the longest unit in which all times are whole numbers
            unit = next((u for u, s in _SECONDS.items() if not any(x % s for x in steps)), unit)
        if unit != base.unit:
            common["units"] = f"{unit}s since {base.since}"
    return [
        replace(
            each.giving(**common),
            scale=_SECONDS[other.get(number, base).unit] / _SECONDS[unit],
            shift=(other.get(number, base).origin - base.origin) / _SECONDS[unit],
        )
        for number, each in enumerate(found)
    ]


def _in_words(field: Field) -> str:
    calendar = f" in the calendar {field.calendar!r}" if field.calendar else ""
    return f"the units {field.units!r}{calendar}"


@lru_cache(256)
def _canonical(units: str) -> object:
    """Return a value that is equal for all spellings of a unit, such as "m/s" and "m s**-1"."""
    text = units.strip().translate(_SUPERSCRIPTS).replace(" per ", "/")
    if (whole := _unit(text)) in _SPELLINGS:
        text = whole
    powers, at = Counter[str](), 0
    while factor := _FACTOR.match(text, at):
        sign = -1 if factor[1] == "/" else 1
        powers[_unit(factor[2])] += sign * int(factor[3] or 1)
        at = factor.end()
    if at < len(text):
        return " ".join(text.split())
    return {unit: power for unit, power in powers.items() if power and unit != "1"}


def _unit(word: str) -> str:
    plain = word.replace("_", "").replace(" ", "")
    # "S" is siemens and "Ms" is no millisecond.
    plain = plain if plain in ("S", "H", "D", "Ms", "mS", "uS", "nS", "MB") else plain.lower()
    if " " in word and not plain.startswith(("deg", "°", "(")):  # "m s" is a product
        return word
    singular = plain.removesuffix("s") if len(plain) > 2 else plain
    return _UNITS.get(plain) or _UNITS.get(singular, word)


@lru_cache(256)
def _clock_of(units: str, calendar: str | None) -> _Clock | None:
    """Parse units such as "hours since 2020-01-01", or return None if they are others."""
    if (found := _SINCE.fullmatch(units)) is None:
        return None
    unit, since, year, month, day, hour, minute, second, sign, hours, minutes = found.groups()
    calendar = (calendar or "standard").strip().lower()
    if not 1 <= int(month) <= 12:
        return None
    days = _day_number(int(year), int(month), int(day or 1), calendar)
    zone = (int(hours or 0) * 60 + int(minutes or 0)) * (-1 if sign == "-" else 1)
    origin = ((days * 24 + int(hour or 0)) * 60 + int(minute or 0) - zone) * 60
    kind = _CALENDARS.get(calendar, calendar)
    return _Clock(_unit(unit), origin + Fraction(second or 0), kind, since.strip())


def _day_number(year: int, month: int, day: int, calendar: str) -> int:
    if calendar == "360_day":
        return year * 360 + month * 30 + day
    is_early = calendar in ("standard", "gregorian") and (year, month, day) < (1582, 10, 15)
    # Years are counted from March, so that a leap day is their last.
    year, month = year - (month < 3), (month + 9) % 12
    days = year * 365 + (153 * month + 2) // 5 + day
    if calendar == "julian" or is_early:
        return days + year // 4 - 2
    if _CALENDARS.get(calendar) == "real":
        return days + year // 4 - year // 100 + year // 400
    return days + year * (calendar in ("all_leap", "366_day"))
