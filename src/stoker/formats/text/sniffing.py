"""Works out from its start how a CSV file is written. Where two readings are possible, it asks."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np

from stoker.errors import DataError, notice
from stoker.formats.text.decoding import Decoded
from stoker.formats.text.records import Records, split

_SAMPLE, _ROWS = 1 << 18, 500
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_MISSING = re.compile(r"|na|n/a|nan|null|#n/a|\?|-?inf", re.IGNORECASE)
_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
)  # as 1,234 and 1.234 are, whichever the mark means


@dataclass(frozen=True)
class Layout:
    """`decimal` is "" if no number in the sample shows it. `idle` columns have no name or value."""

    delimiter: str
    skipped: int
    names: tuple[str, ...]
    decimal: str
    idle: frozenset[str] = frozenset()
    spaced: bool = False  # a space follows each delimiter


def sniff(path: str, given: dict[str, Any]) -> Layout:
    sample = b""
    for chunk in Decoded(path, given.get("encoding"), "cp1252"):
        sample += chunk
        if len(sample) > _SAMPLE and (
            sample.count(b"\n", 0, _SAMPLE * 64) > 8 or len(sample) > _SAMPLE * 64
        ):
            break
    else:
        sample += b"\n"
    sample = sample[: _SAMPLE if sample.count(b"\n", 0, _SAMPLE) > 8 else None]
    declared = re.match(rb'(?:\xef\xbb\xbf)?"?sep=(.)"?\r?\n', sample)  # Excel's
    delimiter = given.get("delimiter") or (declared and declared[1].decode("latin-1"))
    if delimiter and (len(delimiter) != 1 or not delimiter.isascii()):
        raise ValueError(f"delimiter must be one ASCII character, not {delimiter!r}")
    skip = given.get("skip_rows")
    delimiter = delimiter or _delimiter(sample, path, skip or 0)
    rows = _rows(sample, delimiter)
    if not rows[skip or 0 :]:
        return Layout(delimiter, len(rows), (), ".")
    skip = _titles(rows, path) if skip is None else skip
    first, rest, names = rows[skip], rows[skip + 1 :], given.get("names")
    header = given.get("header")
    if header is None:
        header = (
            [cell.strip() for cell in first] == list(names)
            if names
            else _has_header(first, rest, path)
        )
    if not isinstance(header, bool) or (names and len(names) != len(first)):
        raise ValueError(
            f"header must be True or False, and names must have {len(first)} items for {path}"
        )
    cells = [cell.strip() for cell in first] if header else [""] * len(first)
    names = tuple(names or (cell or f"f{number}" for number, cell in enumerate(cells)))
    if len(set(names)) < len(names):
        message = "two columns have this name. Pass names=[...] with header=True, or header=False."
        raise DataError(message, path, Counter(names).most_common(1)[0][0])
    body = [row for row in (rest if header else rows[skip:]) if len(row) == len(names)]
    idle = (
        name
        for n, name in enumerate(names)
        if header and not cells[n] and not any(row[n].strip() for row in body)
    )
    spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:]) and bool(body)
    spaced = spaced and all(any(cell.startswith(" ") for cell in row[1:]) for row in body)
    numeric = [
        n
        for n, name in enumerate(names)
        if name not in given.get("text", ()) and _is_numeric(body, n)
    ]
    decimal = given.get("decimal") or _decimal(
        [row[n].strip() for row in body for n in numeric], delimiter, path
    )
    if decimal not in ("", ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    return Layout(delimiter, skip + header, names, decimal, frozenset(idle), spaced)


def cells_of(record: bytes, delimiter: str) -> list[str]:
    text = record.decode(errors="replace").replace("\0", " ")
    try:
        return next(csv.reader([text], delimiter=delimiter))
    except csv.Error:  # a cell beyond the module's limit
        return re.sub(r'"[^"]*"', "x", text).split(delimiter)


def _rows(sample: bytes, delimiter: str) -> list[list[str]]:
    text = np.frombuffer(bytearray(sample), np.uint8)
    starts, ends, _ = split(text, ord(delimiter), final=False)
    if not len(starts):
        starts, ends, _ = split(text, ord(delimiter))
    return [
        cells_of(record, delimiter)
        for record in islice(Records(text, starts, ends, "").each(), _ROWS)
    ]


def _delimiter(sample: bytes, path: str, skip: int) -> str:
    """The one that gives the most rows the same width. A tie goes to the rarer in text."""
    scores = {}
    for delimiter in "\t;,|":
        widths = [len(row) for row in _rows(sample, delimiter)[skip:]]
        width, count = Counter(reversed(widths)).most_common(1)[0] if widths else (0, 0)
        share = count / len(widths) if width > 1 else 0
        # One column of text that holds this mark has a header without it, and no other header.
        lone = (
            share
            and widths[0] == 1
            and widths[1:2] == [width]
            and re.fullmatch(rb"[^\n]*\n[-+]?\d+,\d+\r?\n.*", sample, re.DOTALL)
        )
        scores[delimiter] = 0 if lone and delimiter == "," else share
    best = max(scores, key=scores.__getitem__)
    if scores[best]:
        return best
    if re.match(rb"([-+]?\d[\d.eE+-]* )+[-+]?\d[\d.eE+-]*\r?\n", sample):  # np.savetxt's
        return " "
    if ".tsv" in path.lower():
        return "\t"
    return ";" if re.search(rb"\n[-+]?\d+,\d+\r?\n", sample) else ","


def _titles(rows: list[list[str]], path: str) -> int:
    """How many rows stand above the table."""
    width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
    for count, row in enumerate(rows):
        filled = [bool(cell.strip()) for cell in row]
        lone = width > 1 and filled[0] and not any(filled[1:])
        follows = rows[count + 1] if count + 1 < len(rows) else []
        named = len(follows) == width and all(
            cell.strip() and not _NUMBER.fullmatch(cell.strip()) for cell in follows
        )
        if lone and (
            len(row) < width
            or named
            or (
                width > 2
                and count + 2 < len(rows)
                and not _NUMBER.fullmatch(row[0])
                and not any(follows[1:])
            )
        ):
            continue
        if len(row) == width or not (named or row[0].startswith("#") or len(follows) < width):
            break  # if it is a header of the wrong width, the first row of data will say so
    else:
        return 0
    if count and rows[0][0][:4] != "sep=":
        notice(
            f"{path}: skipping {count} rows above the table, from {rows[0][0]!r:.40}. Pass "
            "skip_rows= to settle it."
        )
    return count


def _is_numeric(rows: list[list[str]], column: int) -> bool:
    cells = [row[column].strip() for row in rows if column < len(row)]
    cells = [cell for cell in cells if not _MISSING.fullmatch(cell)]
    return bool(cells) and all(map(_NUMBER.fullmatch, cells))


def _has_header(first: list[str], rest: list[list[str]], path: str) -> bool:
    heads = {n: cell.strip() for n, cell in enumerate(first) if _is_numeric(rest or [first], n)}
    numbers = [n for n, cell in heads.items() if _NUMBER.fullmatch(cell)]
    if not numbers or any(
        not _NUMBER.fullmatch(cell) and not _MISSING.fullmatch(cell) for cell in heads.values()
    ):
        return True

    def counts_up(row: list[str]) -> bool:
        cells = [row[n].strip() for n in numbers if n < len(row)]
        return (
            len(cells) > 1
            and all(map(str.isdecimal, cells))
            and all(int(b) - int(a) == 1 for a, b in pairwise(cells))
        )

    if rest and counts_up(first) and not counts_up(rest[0]):
        message = (
            f"the first row, {first[:5]}, may be a header or data. Pass header=True or "
            "header=False."
        )
        raise DataError(message, path, line=1)
    notice(
        f"{path} has no header, so its fields are f0, f1 and so on. Pass names= or header= "
        "to settle it."
    )
    return False


def _decimal(numbers: list[str], delimiter: str, path: str) -> str:
    """Between other delimiters, "3,10" is as likely to be a list as a number, and stays text."""
    if delimiter != ";":
        return "."
    sure, doubtful = set(), list[str]()
    for number in numbers:
        if (last := re.search(r"([.,])\d*([eE].*)?$", number)) and number.count(last[1]) == 1:
            doubtful += [number] if _GROUPED.fullmatch(number) else []
            sure |= set() if _GROUPED.fullmatch(number) else {last[1]}
    if len(sure) > 1 or (doubtful and not sure):
        problem = (
            "numbers have both marks"
            if sure
            else f"in {doubtful[0]!r}, the mark may stand before decimals or thousands"
        )
        raise DataError(f"{problem}. Pass decimal='.' or decimal=','.", path)
    return sure.pop() if sure else ""
