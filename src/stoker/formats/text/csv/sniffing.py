"""Detects how a CSV file is written from its first rows. Where they leave a doubt, it raises."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.formats.text.csv import aligned, numbers, quoting
from stoker.formats.text.csv.footers import is_summary, refuse_inner_totals
from stoker.formats.text.csv.headers import heading
from stoker.formats.text.csv.likeness import is_surely_header
from stoker.formats.text.csv.sample import (
    NUMBER,
    Row,
    RowSample,
    is_prose,
    present_cells,
    usual_width,
)
from stoker.formats.text.decoding import DecodedText
from stoker.formats.text.records import Marks
from stoker.storage.files import File

_SAMPLE, _LONGEST_SAMPLE = 1 << 18, 1 << 24
_FEW_LINES = 8
# What np.savetxt writes, and the header of R's write.table.
_SPACED = re.compile(rb'(([-+]?\d[\d.eE+-]* )+[-+]?\d[\d.eE+-]*|("[^"\n]*" )+"[^"\n]*")\r?\n')
_DECIMAL_COMMAS = re.compile(rb"[^#\n][^\n]*\n[-+]?\d+,\d+\r?\n")  # under a single name


@dataclass(frozen=True)
class CsvStyle:
    """How a CSV file is written.

    `skipped` counts the rows before the data. `idle` columns have no name, and no value in the
    sample.
    """

    marks: Marks
    skipped: int
    names: tuple[str, ...]
    notation: numbers.Notation
    header: tuple[str, ...] = ()  # the cells of the header, if there is one
    idle: frozenset[str] = frozenset()
    spaced: bool = False  # a space follows each delimiter
    numeric: tuple[str, ...] = ()  # the columns that hold nothing but numbers so far
    is_aligned: bool = False  # runs of white space stand for the delimiter, which is then a tab
    needless_quotes: str = ""  # see `quoting.needless_quotes`


def sniff(path: str, given: dict[str, Any], fields: Sequence[str] | None) -> CsvStyle:
    """Detect how a file is written. `given` has the user's keywords, which take precedence."""
    text, skip = _sample(path, given.get("encoding")), given.get("skip_rows") or 0
    stated, decimal = given.get("delimiter"), given.get("decimal")
    if decimal not in (None, "", ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    is_plain = stated in (None, "\t") and "quote" not in given and quoting.is_unquoted_tsv(text)
    quote = "" if is_plain else _character("quote", given.get("quote", '"') or "")
    if is_aligned := stated == aligned.DELIMITER or (
        not stated and aligned.looks_aligned(text, skip)
    ):
        text, stated = b"".join(aligned.Tabulated([text[: text.rfind(b"\n")]])), "\t"
    delimiter = _stated_delimiter(text, stated) or _delimiter(text, quote, path, skip)
    sample = RowSample.of(text, marks := Marks(delimiter, quote), path)
    if not sample.rows[skip:]:
        return CsvStyle(marks, len(sample.rows), (), numbers.Notation("."))
    skipped, names, header = heading(sample, given, delimiter)
    body, table = sample.after(skipped), sample.after(skipped - bool(header))
    rows = [row for row in body.rows if len(row) == len(names) and not is_summary(row)]
    unnamed = [n for n, cell in enumerate(header) if not cell.strip()]
    idle = frozenset(
        names[n] for n in unnamed if not any(row[n].strip() for row in body.rows if n < len(row))
    )
    cells = {name: present_cells(rows, n) for n, name in enumerate(names)}
    numeric = {
        name: column
        for name, column in cells.items()
        if name not in given["text"] and all(map(NUMBER.fullmatch, column))
    }
    if decimal:
        notation = numbers.Notation(decimal, frozenset(names))
    else:
        notation = numbers.notation(numeric, delimiter, body, fields or names)
    if given.get("skip_footer") is None:
        refuse_inner_totals(body, list(map(names.index, numeric)), notation.decimal or ".")
    is_tabbed = delimiter == "\t" and not is_aligned
    return CsvStyle(
        marks,
        skipped,
        names,
        notation,
        header=tuple(cell.strip() for cell in header),
        idle=idle,
        spaced=_is_spaced(table.rows[0], rows),
        numeric=tuple(numeric),
        is_aligned=is_aligned,
        needless_quotes=quoting.needless_quotes(table, bool(header)) if is_tabbed else "",
    )


def _sample(path: str, encoding: str | None) -> bytes:
    """The start of the text, and more of it if lines are so long that this holds few."""
    sample = b""
    for piece in DecodedText(File(path), encoding):
        sample += piece
        if len(sample) > _LONGEST_SAMPLE:
            break
        if len(sample) > _SAMPLE and sample.count(b"\n") > _FEW_LINES:
            break
    else:
        sample += b"\n"
    return sample[:_SAMPLE] if sample.count(b"\n", 0, _SAMPLE) > _FEW_LINES else sample


def _character(option: str, value: str) -> str:
    if not isinstance(value, str) or len(value) > 1 or not value.isascii():
        raise ValueError(f"{option} must be one ASCII character, not {value!r}")
    return value


def _stated_delimiter(sample: bytes, stated: str | None) -> str:
    """Return the user's delimiter, or that of a first line like Excel's "sep=;", or ""."""
    line = re.match(rb'(?:\xef\xbb\xbf)?"?sep=(.)"?\r?\n', sample)
    return _character("delimiter", stated or (line[1].decode("latin-1") if line else ""))


def _delimiter(text: bytes, quote: str, path: str, skip: int) -> str:
    """Choose the delimiter that gives the most rows one width."""
    present = [mark for mark in "\t;,|" if mark.encode() in text]
    samples = {mark: RowSample.of(text, Marks(mark, quote), path).after(skip) for mark in present}
    scores = {mark: _width_consistency(text, mark, samples[mark].rows) for mark in present}
    best, is_tsv = max(scores.values(), default=0), ".tsv" in path.lower()
    if best == 1 or (best and (scores.get("\t") or not is_tsv)):
        tied = [mark for mark in present if scores[mark] == best]
        if tied[0] == "\t":  # which text seldom holds
            return "\t"
        first, *rest = samples[tied[0]].rows
        if is_tsv and not is_surely_header(first, rest) and not any(map(NUMBER.fullmatch, first)):
            tied.append("\t")
        likely = [m for m in tied if m == "\t" or not _is_punctuation(m, tied, samples)] or tied[:1]
        if len(likely) == 1:
            return likely[0]
        options = " or ".join(f"delimiter={mark!r}" for mark in likely)
        raise samples[tied[0]].error(0, f"several delimiters fit the rows. Pass {options}.")
    if _SPACED.match(text):
        return " "
    if is_tsv:
        return "\t"
    return ";" if re.search(rb"\n[-+]?\d+,\d+\r?\n", text) else ","


def _is_punctuation(mark: str, tied: list[str], samples: dict[str, RowSample]) -> bool:
    """Whether a mark that cuts the rows as evenly as another is part of their text or numbers."""
    if is_prose(samples[mark].rows):
        return True
    if mark != "," or tied[0] != ";":
        return False
    cells = [cell.strip() for row in samples[";"].rows[1:] for cell in row if "," in cell]
    return all(map(NUMBER.fullmatch, cells))


def _width_consistency(text: bytes, mark: str, rows: list[Row]) -> float:
    """The share of rows that have the usual width, or 0 if they are one column."""
    if not rows or (width := usual_width(rows)) <= 1:
        return 0
    widths = list(map(len, rows))
    if mark == "," and widths[:2] == [1, width] and _DECIMAL_COMMAS.match(text):
        return 0
    return widths.count(width) / len(widths)


def _is_spaced(first: Row, body: list[Row]) -> bool:
    if len(first) < 2 or not body or not all(cell.startswith(" ") for cell in first[1:]):
        return False
    return all(any(cell.startswith(" ") for cell in row[1:]) for row in body)
