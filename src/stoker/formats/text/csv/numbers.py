"""Which cells of a CSV file are numbers, and what their points and commas mean.

Whether a cell is a number must depend on that cell and on the file's `Notation` alone. Otherwise
`1,234` would be one thing when its chunk is parsed, and another when its batch is.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions

from stoker.arrays import Array
from stoker.batch.field import Field
from stoker.formats.text.csv.sample import NUMBER, PLAIN_SIGNS, TYPESET, RowSample

_FLOAT = Field(np.dtype(float))
_MISSING = pa.array(ConvertOptions().null_values)
_OTHER = {".": ",", ",": "."}
_INT = r"^(0|[1-9]\d*|-\d+|\+(0|[1-9]\d{0,6}))$"
_CODE = r"^(\+?0\d|\+\d{8,}$)"  # a leading zero, or a telephone number
_NO_LIST = re.compile(r"\.|,0\d")  # as in 1.234,5 or 1,05
_GROUPED = {
    mark: rf"[-+]?[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{mark}\d*)?" for mark, other in _OTHER.items()
}
_WRITTEN_WITH = {
    mark: re.compile(rf"[-+]?\d*(\{mark}\d*)?([eE][-+]?\d+)?|{_GROUPED[mark]}") for mark in _OTHER
}


class Notation(NamedTuple):
    """A file's decimal mark, or "" if no number has shown it yet.

    In the `grouped` columns, the other mark separates thousands even in a number without decimals.
    """

    decimal: str
    grouped: frozenset[str] = frozenset()


def marks_that_fit(cells: list[str]) -> str:
    """The decimal marks with which all these cells are numbers: none, one or both."""
    return "".join(mark for mark, fits in _WRITTEN_WITH.items() if all(map(fits.fullmatch, cells)))


def notation(
    columns: dict[str, list[str]], delimiter: str, body: RowSample, wanted: Collection[str]
) -> Notation:
    """Tell the notation from the first cells of the columns that have only digits and marks.

    A doubt is an error only in a column that is `wanted`.
    """
    joined = {name: " ".join(cells) for name, cells in columns.items()}
    if delimiter != ";" and not any("," in text for text in joined.values()):
        return Notation(".")
    marked = [name for name, text in joined.items() if "," in text or "." in text]
    fitting = {name: marks_that_fit(columns[name]) for name in marked}
    points, commas, either = ([n for n in marked if fitting[n] == m] for m in (".", ",", ".,"))
    if delimiter == ";":
        mark = "." if points else "," if commas else ""
        doubtful = commas if points and commas else [] if mark else either
    elif any(_NO_LIST.search(joined[name]) for name in commas) and not points:
        mark, doubtful = ",", []
    else:
        # Here "3,10" may be a list. It is one if other numbers have points, or most have no mark.
        commas = [name for name in commas if 2 * joined[name].count(",") >= len(columns[name])]
        mark, doubtful = ".", [] if points else commas or [n for n in either if "," in joined[n]]
    if doubtful := [name for name in doubtful if name in wanted]:
        cell = next(cell for cell in columns[doubtful[0]] if "," in cell or "." in cell)
        row = next(n for n, cells in enumerate(body.rows) if cell in map(str.strip, cells))
        raise body.error(row, mark_doubt(cell, doubtful[0]), doubtful[0])
    grouped = [
        n for n in marked if mark and mark in fitting[n] and _has_thousands(columns[n], mark)
    ]
    return Notation(mark, frozenset(grouped))


def _has_thousands(cells: list[str], mark: str) -> bool:
    """Whether some cell is neither a list of three-digit codes nor an IP address."""
    other = _OTHER[mark]
    short = re.compile(rf"[-+]?\d\d?(\{other}\d+){{1,2}}|.*\{other}.*\{mark}.*")
    return any(map(short.fullmatch, cells))


def mark_doubt(cell: str, name: str) -> str:
    """The message for a number that cannot be read without knowing the decimal mark."""
    problem = f"in {cell!r}, the mark may stand before decimals or thousands, or between items."
    return f"{problem} Pass decimal='.' or decimal=',', or text=[{name!r}] to keep it as it is."


def with_marks(values: Any) -> list[str]:
    """The cells that have a point or a comma, if all cells are numbers."""
    marked = values.filter(pc.match_substring_regex(values, "[.,]"))
    numeric = len(marked) and _all(pc.match_substring_regex(marked, f"^{NUMBER.pattern}$"))
    return marked.to_pylist() if numeric else []


def plain_ints(cells: Any, field: Field | None) -> Any:
    """The cells as ints if each is written just as its int would be, and else None.

    That spares most columns of ints all other checks, which cost several times as much.
    """
    if not len(cells) or (field and field.dtype.kind == "f"):
        return None
    try:
        cells[:8].cast(pa.int64())  # a cast that fails words an error for every cell
        found = cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return None
    return found if found.cast(cells.type).equals(cells) else None


def trimmed(cells: Any) -> Any:
    """Trim cells, give numbers plain signs, and make nulls of those that spell a missing value."""
    cells = pc.utf8_trim_whitespace(cells)
    if not _all(pc.string_is_ascii(cells)):
        if _any(is_typeset := pc.match_substring_regex(cells, TYPESET)):
            for sign, plain in PLAIN_SIGNS.items():
                cells = pc.if_else(is_typeset, pc.replace_substring(cells, sign, plain), cells)
    return pc.if_else(pc.is_in(cells, _MISSING), None, cells)


def parse(values: Any, mark: str, is_grouped: bool, field: Field | None) -> Any:
    """Trimmed cells as ints or floats. Raises `ArrowInvalid` unless each is one, with nothing lost.

    If the `field` is known, the cells have passed these checks before.
    """
    other = _OTHER[mark]
    if _any(has_other := pc.match_substring(values, other)):
        fits = pc.match_substring_regex(values, f"^{_GROUPED[mark]}$")
        if not is_grouped and field is None:
            fits = pc.and_(fits, pc.match_substring(values, mark))
        if not _all(pc.equal(has_other, fits)):
            raise pa.ArrowInvalid
        values = pc.replace_substring(values, other, "")
    if not (field and field.dtype.kind == "f"):
        # The first cells spare most columns of floats the search.
        if all(_all(pc.match_substring_regex(some, _INT)) for some in (values[:8], values)):
            return pc.utf8_ltrim(values, "+").cast(pa.int64())
    if mark == ",":
        values = pc.replace_substring(values, ",", ".")
    values[:8].cast(pa.float64())  # which fails sooner for text
    floats = values.cast(pa.float64())
    if field is None:
        # An int that a float would round, or a code such as 12E456, which it would make infinite.
        large = values.filter(pc.greater_equal(pc.abs(floats), 2.0**53))
        lost = pc.match_substring_regex(
            large, r"^[-+]?\d+([eE](30[89]|3[1-9]\d|[4-9]\d\d|\d{4,}))?$"
        )
        if _any(lost) or _any(pc.match_substring_regex(values, _CODE)):
            raise pa.ArrowInvalid
    return floats


def floats(cells: Any, mark: str) -> Array:
    """Cells as floats, also those with leading zeros. Raises `ArrowInvalid` if one is no number."""
    found: Array = parse(pa.array(cells, pa.string()), mark, True, _FLOAT).to_numpy()
    return found


def _all(mask: Any) -> bool:
    return bool(pc.all(mask, min_count=0).as_py())


def _any(mask: Any) -> bool:
    return bool(pc.any(mask).as_py())
