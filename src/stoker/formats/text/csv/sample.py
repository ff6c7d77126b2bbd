"""The first rows of a CSV file as cells in Python, from which its style is told."""

import csv
import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from pyarrow.csv import ConvertOptions

from stoker.errors import DataError
from stoker.formats.text.records import Marks, Records, split

ROWS = 500
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
# All that the parser takes for missing, or a column of numbers would escape the checks.
MISSING = frozenset(map(str.lower, [*ConvertOptions().null_values, "?", "inf", "-inf"]))

# A number as a locale writes it, with no-break spaces between thousands or a true minus sign.
TYPESET = "^[-+\u2212]?[0-9]{1,3}(?:[\xa0\u202f]?[0-9]{3})*(?:[.,][0-9]*)?$"
PLAIN_SIGNS = {"\xa0": "", "\u202f": "", "\u2212": "-"}

Row = list[str]


@dataclass(frozen=True)
class RowSample:
    """Some rows, and the records that they were cut from."""

    rows: list[Row]
    records: Records

    @staticmethod
    def of(text: bytes, marks: Marks, path: str) -> "RowSample":
        array = np.frombuffer(bytearray(text), np.uint8)
        starts, ends, _ = split(array, marks, final=False)
        if not len(starts):
            starts, ends, _ = split(array, marks)
        records = Records(array, starts[:ROWS], ends[:ROWS], path, line=1)
        return RowSample([cells_of(record, marks) for record in records.each()], records)

    def after(self, count: int) -> "RowSample":
        return replace(self, rows=self.rows[count:], records=self.records[count:])

    def line_of(self, row: int) -> int:
        return self.records.line_of(row) or 1

    def error(self, row: int, message: str, field: str | None = None) -> DataError:
        return DataError(message, self.records.path, field, line=self.line_of(row))


def cells_of(record: bytes, marks: Marks) -> Row:
    """Split one record into cells, for detection and for error messages."""
    text = record.decode(errors="replace").replace("\0", " ")
    cells = _split(text, marks)
    return cells if text.isascii() else list(map(_with_plain_signs, cells))


def _with_plain_signs(cell: str) -> str:
    return cell.translate(str.maketrans(PLAIN_SIGNS)) if re.match(TYPESET, cell.strip()) else cell


def _split(text: str, marks: Marks) -> Row:
    if not marks.quote:
        return text.split(marks.delimiter)
    try:
        return next(csv.reader([text], delimiter=marks.delimiter, quotechar=marks.quote))
    except csv.Error:  # a cell beyond the module's limit
        return "x".join(text.split(marks.quote)[::2]).split(marks.delimiter)


def usual_width(rows: list[Row]) -> int:
    """Return the most common width. A tie goes to the later rows, since titles come first."""
    return Counter(map(len, reversed(rows))).most_common(1)[0][0]


def present_cells(rows: list[Row], column: int) -> list[str]:
    """Return the trimmed cells of a column, without those that spell a missing value."""
    cells = [row[column].strip() for row in rows if column < len(row)]
    return [cell for cell in cells if cell.lower() not in MISSING]


def is_numeric(rows: list[Row], column: int) -> bool:
    return bool(cells := present_cells(rows, column)) and all(map(NUMBER.fullmatch, cells))


def is_word(cell: str) -> bool:
    """Whether a cell is neither a number nor missing."""
    return not NUMBER.fullmatch(cell.strip()) and cell.strip().lower() not in MISSING


def is_prose(rows: list[Row]) -> bool:
    """Whether the rows were cut at punctuation, which a space and a word follow."""
    return all(row[-1].startswith(" ") and is_word(row[-1]) for row in rows if len(row) > 1)
