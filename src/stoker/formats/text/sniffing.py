"""Detects a CSV file's delimiter, header and decimal mark from its first rows."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import filterfalse, islice, pairwise
from typing import Any

import numpy as np
from pyarrow.csv import ConvertOptions

from stoker.errors import DataError
from stoker.formats.text import aligned
from stoker.formats.text.decoding import DecodedText, csv_encoding
from stoker.formats.text.records import Marks, Records, split
from stoker.runtime.notices import notice
from stoker.storage.files import File

_SAMPLE, _LONGEST_SAMPLE = 1 << 18, 1 << 24
_FEW_LINES, _SAMPLE_ROWS = 8, 500
_CHOOSE_DECIMAL = "Pass decimal='.' or decimal=','."
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
# All that the parser takes for missing, or a column of numbers would escape the checks here.
_MISSING = re.compile(
    "|".join([*map(re.escape, ConvertOptions().null_values), r"\?", "-?inf"]), re.IGNORECASE
)
_NAME = re.compile(r"[^\W\d]\w*( \w+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: the mark may mean either


@dataclass(frozen=True)
class CsvStyle:
    """How a CSV file is written.

    `skipped` counts the rows before the data. `decimal` is "" if no number in the sample shows it.
    `idle` columns have no name, and no value in the sample.
    """

    marks: Marks
    skipped: int
    names: tuple[str, ...]
    decimal: str
    idle: frozenset[str] = frozenset()
    spaced: bool = False  # a space follows each delimiter
    numeric: tuple[str, ...] = ()  # the columns that hold nothing but numbers so far
    is_aligned: bool = False  # runs of white space stand for the delimiter, which is then a tab


def sniff(path: str, given: dict[str, Any]) -> CsvStyle:
    """Detect how a file is written. `given` has the user's keywords, which take precedence."""
    sample, skip = _sample(path, given.get("encoding")), given.get("skip_rows")
    quote = _character("quote", given.get("quote", '"') or "")
    stated = given.get("delimiter")
    if is_aligned := stated == aligned.DELIMITER or (
        not stated and aligned.looks_aligned(sample, skip or 0)
    ):
        sample, given = (
            b"".join(aligned.Tabulated([sample[: sample.rfind(b"\n")]])),
            given | {"delimiter": "\t"},
        )
    delimiter = _stated_delimiter(sample, given) or _delimiter(sample, quote, path, skip or 0)
    rows = _rows(sample, marks := Marks(delimiter, quote))
    if not rows[skip or 0 :]:
        return CsvStyle(marks, len(rows), (), ".")
    skip = _count_title_rows(rows, path) if skip is None else skip
    first, rest = rows[skip], rows[skip + 1 :]
    header, names = _header_and_names(first, rest, given, path)
    body = [row for row in (rest if header else rows[skip:]) if len(row) == len(names)]
    unnamed = [n for n, cell in enumerate(first) if header and not cell.strip()]
    idle = frozenset(names[n] for n in unnamed if not any(row[n].strip() for row in body))
    text = given.get("text", ())
    cells = {name: _present_cells(body, n) for n, name in enumerate(names) if name not in text}
    numeric = {name: own for name, own in cells.items() if all(map(NUMBER.fullmatch, own))}
    # Between other delimiters "3,10" is as likely to be a list as a number, and stays text.
    decimal = given.get("decimal") or ("" if delimiter == ";" else ".")
    if not decimal:
        numbers = [number for own in numeric.values() for number in own]
        decimal = decimal_mark(numbers, path)
        if not decimal and (error := doubtful_mark(numbers, path)):
            raise error
    if decimal not in ("", ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    return CsvStyle(
        marks, skip + header, names, decimal, idle, _is_spaced(first, body), (*numeric,), is_aligned
    )


def cells_of(record: bytes, marks: Marks) -> list[str]:
    """Split one record into cells in Python, for detection and for error messages."""
    text = record.decode(errors="replace").replace("\0", " ")
    if not marks.quote:
        return text.split(marks.delimiter)
    try:
        return next(csv.reader([text], delimiter=marks.delimiter, quotechar=marks.quote))
    except csv.Error:  # a cell beyond the module's limit
        return "x".join(text.split(marks.quote)[::2]).split(marks.delimiter)


def _sample(path: str, encoding: str | None) -> bytes:
    """The start of the text, and more of it if lines are so long that this holds few."""
    sample = b""
    for chunk in DecodedText(File(path), encoding, csv_encoding):
        sample += chunk
        if len(sample) > _LONGEST_SAMPLE:
            break
        if len(sample) > _SAMPLE and sample.count(b"\n") > _FEW_LINES:
            break
    else:
        sample += b"\n"
    return sample[:_SAMPLE] if sample.count(b"\n", 0, _SAMPLE) > _FEW_LINES else sample


def _rows(sample: bytes, marks: Marks) -> list[list[str]]:
    text = np.frombuffer(bytearray(sample), np.uint8)
    starts, ends, _ = split(text, marks, final=False)
    if not len(starts):
        starts, ends, _ = split(text, marks)
    records = Records(text, starts, ends, "").each()
    return [cells_of(record, marks) for record in islice(records, _SAMPLE_ROWS)]


def _character(option: str, value: str) -> str:
    if not isinstance(value, str) or len(value) > 1 or not value.isascii():
        raise ValueError(f"{option} must be one ASCII character, not {value!r}")
    return value


def _stated_delimiter(sample: bytes, given: dict[str, Any]) -> str:
    """Return the user's delimiter, or that of a first line like Excel's "sep=;", or ""."""
    line = re.match(rb'(?:\xef\xbb\xbf)?"?sep=(.)"?\r?\n', sample)
    stated = given.get("delimiter") or (line[1].decode("latin-1") if line else "")
    return _character("delimiter", stated)


def _delimiter(sample: bytes, quote: str, path: str, skip: int) -> str:
    """Choose the delimiter that gives the most rows one width. Ties go to the rarer in text."""
    scores = {mark: _width_consistency(sample, Marks(mark, quote), skip) for mark in "\t;,|"}
    best = max(scores, key=scores.__getitem__)
    if scores[best] == 1 or (scores[best] and (scores["\t"] or ".tsv" not in path.lower())):
        rivals = [mark for mark, score in scores.items() if score == scores[best]]
        rivals += ["\t"] if ".tsv" in path.lower() else []
        if best != "\t" and (rival := next((mark for mark in rivals if mark != best), None)):
            message = f"{path} is split at {best!r}, but {rival!r} may be meant."
            notice(f"{message} Pass delimiter= to settle it.")
        return best
    if re.match(rb"([-+]?\d[\d.eE+-]* )+[-+]?\d[\d.eE+-]*\r?\n", sample):  # np.savetxt's
        return " "
    if ".tsv" in path.lower():
        return "\t"
    return ";" if re.search(rb"\n[-+]?\d+,\d+\r?\n", sample) else ","


def _width_consistency(sample: bytes, marks: Marks, skip: int) -> float:
    """The share of rows that have the usual width, or 0 if they are one column."""
    widths = [len(row) for row in _rows(sample, marks)[skip:]]
    if not widths or (width := _usual_width(widths)) <= 1:
        return 0
    if marks.delimiter == "," and widths[:2] == [1, width]:
        if re.match(rb"[^\n]*\n[-+]?\d+,\d+\r?\n", sample):  # one name above decimal commas
            return 0
    return widths.count(width) / len(widths)


def _usual_width(widths: list[int]) -> int:
    """Return the most common width. A tie goes to the later rows, since titles come first."""
    return Counter(reversed(widths)).most_common(1)[0][0]


def _count_title_rows(rows: list[list[str]], path: str) -> int:
    """How many rows stand above the table."""
    width = _usual_width([len(row) for row in rows])
    table = (n for n, row in enumerate(rows) if not _is_title(row, rows[n + 1 : n + 3], width))
    count = next(table, 0)
    if count > rows[0][0].startswith("sep="):
        message = f"{path}: skipping {count} rows above the table, from {rows[0][0]!r:.40}."
        notice(f"{message} Pass skip_rows= to settle it, or delimiter= if they are data.")
    return count


def _is_title(row: list[str], below: list[list[str]], width: int) -> bool:
    """Whether a row stands above the table.

    A header of the wrong width does not count, so that the first row of data will report it.
    """
    following = below[0] if below else []
    above_names = len(following) == width and all(map(_is_name, following))
    if len(row) != width and (above_names or row[0].startswith("#") or len(following) < width):
        return True
    only_first_cell = width > 1 and row[0].strip() and not any(cell.strip() for cell in row[1:])
    if not only_first_cell:
        return False
    above_title = width > 2 and len(below) > 1 and not any(following[1:])
    return len(row) < width or above_names or (above_title and not NUMBER.fullmatch(row[0]))


def _is_name(cell: str) -> bool:
    return bool(cell.strip()) and not NUMBER.fullmatch(cell.strip())


def _is_spaced(first: list[str], body: list[list[str]]) -> bool:
    if len(first) < 2 or not body or not all(cell.startswith(" ") for cell in first[1:]):
        return False
    return all(any(cell.startswith(" ") for cell in row[1:]) for row in body)


def _present_cells(rows: list[list[str]], column: int) -> list[str]:
    """Return the trimmed cells of a column, without those that spell a missing value."""
    cells = [row[column].strip() for row in rows if column < len(row)]
    return [cell for cell in cells if not _MISSING.fullmatch(cell)]


def _is_numeric(rows: list[list[str]], column: int) -> bool:
    return bool(cells := _present_cells(rows, column)) and all(map(NUMBER.fullmatch, cells))


def _header_and_names(
    first: list[str], rest: list[list[str]], given: dict[str, Any], path: str
) -> tuple[bool, tuple[str, ...]]:
    """Whether the first row is a header, and the names of the columns."""
    header, names = given.get("header"), given.get("names")
    cells = [cell.strip() for cell in first]
    if header is None:
        header = cells == list(names) if names else _has_header(first, rest, path)
    if not isinstance(header, bool) or (names and len(names) != len(first)):
        raise ValueError(
            f"header must be True or False, and names must have {len(first)} items for {path}"
        )
    names = names or [cell if header and cell else f"f{n}" for n, cell in enumerate(cells)]
    if len(set(names)) < len(names):
        message = "two columns have this name. Pass names=[...] with header=True, or header=False."
        raise DataError(message, path, Counter(names).most_common(1)[0][0])
    return header, tuple(names)


def _has_header(first: list[str], rest: list[list[str]], path: str) -> bool:
    """Whether the first row is a header. It is, unless it has numbers above numeric columns."""
    heads = {n: cell.strip() for n, cell in enumerate(first) if _is_numeric(rest or [first], n)}
    numbers = [n for n, cell in heads.items() if NUMBER.fullmatch(cell)]
    worded = any(_is_name(cell) and not _MISSING.fullmatch(cell) for cell in heads.values())
    if not worded and not numbers and rest and not _looks_like_header(first, rest):
        message = f"{path}: the first row, {first[:5]!r:.200}, is taken for a header."
        notice(f"{message} Pass header=False if it is data, or header=True to settle it.")
    if worded or not numbers:
        return True
    if rest and _counts_up(first, numbers) and not _counts_up(rest[0], numbers):
        message = f"the first row, {first[:5]}, may be a header or data."
        raise DataError(f"{message} Pass header=True or header=False.", path, line=1)
    message = f"{path} has no header, so its fields are f0, f1 and so on."
    notice(f"{message} Pass names= or header= to settle it.")
    return False


def _looks_like_header(first: list[str], rest: list[list[str]]) -> bool:
    """Whether a first row of text has a name that is unlike its column, and no cell that recurs."""
    columns = [(cell.strip(), _present_cells(rest, n)) for n, cell in enumerate(first)]
    if any(head in cells for head, cells in columns):
        return False
    return any(
        _NAME.fullmatch(head)
        and 10 * list(map(_character_pattern, cells)).count(_character_pattern(head)) < len(cells)
        for head, cells in columns
        if not _MISSING.fullmatch(head)
    )


def _character_pattern(cell: str) -> str:
    """The kinds of characters in a cell: "img_07.png" and "cat_1.jpg" both give "a_0.a"."""
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "0", cell))


def _counts_up(row: list[str], columns: list[int]) -> bool:
    """Whether cells are consecutive integers, as the default column names of pandas are."""
    cells = [row[n].strip() for n in columns if n < len(row)]
    if len(cells) < 2 or not all(map(str.isdecimal, cells)):
        return False
    return all(int(b) - int(a) == 1 for a, b in pairwise(cells))


def decimal_mark(numbers: list[str], path: str) -> str:
    """The decimal mark, or "" if no number shows it."""
    marks = set()
    for number in filterfalse(_GROUPED.fullmatch, numbers):
        if (last := re.search(r"([.,])\d*([eE].*)?$", number)) and number.count(last[1]) == 1:
            marks.add(last[1])
    if len(marks) > 1:
        raise DataError(f"numbers have both marks. {_CHOOSE_DECIMAL}", path)
    return marks.pop() if marks else ""


def doubtful_mark(numbers: list[str], path: str) -> DataError | None:
    """The error for the first number that cannot be read without knowing the decimal mark."""
    for number in filter(_GROUPED.fullmatch, numbers):
        problem = f"in {number!r}, the mark may stand before decimals or thousands."
        return DataError(f"{problem} {_CHOOSE_DECIMAL}", path)
    return None
