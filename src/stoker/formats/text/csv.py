"""CSV and TSV, through Arrow. Cells are read as text, and become numbers only if all can."""

from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from stoker.batch.field import Field
from stoker.errors import DataError, no_such_field
from stoker.formats import arrow
from stoker.formats.blocks import StreamSource
from stoker.formats.options import Options
from stoker.formats.text import quoting
from stoker.formats.text.aligned import Tabulated
from stoker.formats.text.decoding import DecodedText, csv_encoding, not_text
from stoker.formats.text.records import ColumnRequest, Records, TextChunks, blocks, split
from stoker.formats.text.sniffing import NUMBER, cells_of, decimal_mark, doubtful_mark, sniff
from stoker.formats.text.streamed import streamed
from stoker.formats.text.table import TextTable
from stoker.runtime.notices import notice
from stoker.runtime.once import Once
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.paths import Paths

_MISSING = pa.array(ConvertOptions().null_values)
_LOOKS_NUMERIC = (
    r"^\s*[-+(\x{2212}]?\p{Sc}?(\p{Nd}{1,3}([,.\x{a0}]\p{Nd}{3})+|"
    r"\p{Nd}+)([.,\x{ff0e}]\p{Nd}+)?[-)%]?\s*$"
)
_BOOLEANS = pa.array(["true", "True", "TRUE", "false", "False", "FALSE"])


def open_source(paths: Paths, options: Options) -> Source:
    return TextTable(paths, options, partial(Csv, options.extra))


def open_stream(paths: Paths, options: Options) -> StreamSource:
    return streamed(paths, options, partial(Csv, options.extra))


class Csv:
    """The `Dialect` of one CSV file. `given` has the user's keywords, and the rest is detected."""

    numbered = True
    clash = arrow.WORDS

    def __init__(self, given: dict[str, Any], path: str) -> None:
        text = given.get("text") or ()
        self._text = [text] if isinstance(text, str) else list(text)
        self._explained = set(self._text)
        self._warned_of_quotes = False
        self.path, self._encoding = path, given.get("encoding")
        self._style = style = sniff(path, given | {"text": self._text})
        self.marks = style.marks
        self._checks_quotes = "quote" not in given
        self.skipped, self.hidden = style.skipped, style.idle
        self.header: tuple[str, ...] | None = style.names or None
        self._late_decimal: Once[str] = Once()
        self._decimal_given = bool(given.get("decimal"))
        for name in self._text:
            if style.names and name not in style.names:
                raise no_such_field(name, style.names, path)

    def decoded(self, limited: bool = False) -> TextChunks:
        text = DecodedText(File(self.path), self._encoding, csv_encoding, limited)
        return Tabulated(text) if self._style.is_aligned else text

    def columns(
        self, records: Records, wanted: ColumnRequest | None
    ) -> dict[str, arrow.ArrowColumn]:
        names = self._style.names
        wanted = dict.fromkeys(names) if wanted is None else wanted
        for name in wanted.keys() - set(names):
            raise no_such_field(name, names, self.path)
        if records.line and self._checks_quotes:  # only a pass from the start knows the lines
            if doubt := quoting.doubt(records, self.marks, len(names)):
                if not self._warned_of_quotes:
                    self._warned_of_quotes = True
                    notice(doubt)
        cells, columns = self._cells(records, list(wanted)), {}
        for name, field in wanted.items():
            columns[name] = column = self._convert(cells[name].combine_chunks(), name, field)
            if field is None and column.type == pa.string() and name not in self._explained:
                self._explain_text(records, name, column)
        return columns

    def _cells(self, records: Records, names: list[str]) -> Any:
        """An Arrow table of some columns, as text."""
        text = records.joined()
        closed = len(split(text, self.marks, final=False)[0])
        if closed < len(records):
            message = "a quote opens here and never closes. Close it, or pass quote=None."
            raise records.error(closed, message)
        # All the text goes into one Arrow block, whose size must fit an int32.
        source, size = pa.BufferReader(pa.py_buffer(text.data)), min(len(text) + 1, 2**31 - 1)
        reading = ReadOptions(use_threads=False, block_size=size, column_names=self._style.names)
        delimiter, quote = self.marks.delimiter, self.marks.quote or False
        parsing = ParseOptions(delimiter=delimiter, quote_char=quote, newlines_in_values=True)
        types = dict.fromkeys(names, pa.string())
        converting = ConvertOptions(column_types=types, include_columns=names)
        try:
            table = read_csv(source, reading, parsing, converting)
        except pa.ArrowException as error:
            raise self._parse_error(records, error) from error
        if table.num_rows != len(records):
            raise self._parse_error(records, "its quotes are out of place")
        return table

    def _decimal(self, values: Any) -> str:
        """The file's decimal mark, if these cells need one.

        It must be one for the whole file. Chosen by the cells at hand, it would make `1,234` one
        number when its block is parsed and another when its batch is.
        """
        if self._style.decimal or not _numbers_with_marks(values):
            return self._style.decimal or "."
        return self._late_decimal.get(self._find_decimal)

    def _find_decimal(self) -> str:
        """Reads on from the start of the file, up to the first number that shows the mark."""
        if not self._style.numeric:  # asked for no columns, Arrow would give them all
            return "."
        doubtful = None
        for records in blocks(self.decoded(), self):
            columns = self._cells(records, list(self._style.numeric)).columns
            numbers = [
                n for column in columns for n in _numbers_with_marks(_trim_and_nullify(column))
            ]
            if mark := decimal_mark(numbers, self.path):
                return mark
            doubtful = doubtful or doubtful_mark(numbers, self.path)
        if doubtful:
            raise doubtful
        return "."

    def _explain_text(self, records: Records, name: str, cells: Any) -> None:
        """Says why a column that looks like numbers is text."""
        if 2 * pc.sum(pc.match_substring_regex(cells, _LOOKS_NUMERIC)).as_py() <= len(cells):
            return
        plain = rf"^\s*([-+]?\d{{1,15}}([{self._style.decimal or '.,'}]\d*)?)?\s*$"
        place = max(pc.index(pc.match_substring_regex(cells, plain), False).as_py(), 0)
        self._explained.add(name)
        message = (
            f"{cells[place].as_py()!r:.40} is not a plain number, so this column is text. Mend "
            f"it, or pass decimal= if a mark groups thousands, or text=[{name!r}] if that is right."
        )
        notice(str(records.error(place, message, name)))

    def _convert(self, cells: Any, name: str, field: Field | None) -> Any:
        """Convert cells to booleans or numbers if all allow it, and otherwise keep them as text."""
        if name not in self._text and not (field and field.kind == "text"):
            values = _trim_and_nullify(cells)
            if values.null_count == len(values):
                return pa.nulls(len(values))
            if _all(pc.is_in(values.drop_null(), _BOOLEANS)):
                return pc.starts_with(values, "t", ignore_case=True)
            with suppress(pa.ArrowInvalid):
                return self._numbers(values, self._decimal(values), field)
        return pc.utf8_ltrim(cells, " ") if self._style.spaced else cells

    def _numbers(self, values: Any, mark: str, field: Field | None) -> Any:
        """Cells as ints or floats with this decimal mark. Raises `ArrowInvalid` if one is not."""
        other = "," if mark == "." else "."
        if pc.any(has_other := pc.match_substring(values, other)).as_py():
            thousands = rf"^[-+]?\d{{1,3}}(\{other}\d{{3}})+(\{mark}\d*)?$"
            grouped = pc.match_substring_regex(values, thousands)
            both = pc.any(pc.and_(has_other, pc.match_substring(values, mark))).as_py()
            settled = self._decimal_given or field is not None or (both and mark == ",")
            if not settled or not _all(pc.equal(has_other, grouped)):
                raise pa.ArrowInvalid
            values = pc.replace_substring(values, other, "")
        whole = pc.match_substring_regex(values, r"^[-+]?\d+$")
        if _all(whole) and not (field and field.dtype.kind == "f"):
            return pc.utf8_ltrim(values, "+").cast(pa.int64())
        if mark == ",":
            values = pc.replace_substring(values, ",", ".")
        floats = values.cast(pa.float64())
        if pc.any(pc.and_(whole, pc.greater(pc.abs(floats), 2**53))).as_py():
            raise pa.ArrowInvalid  # an int that a float would round
        return floats

    def _parse_error(self, records: Records, reason: object) -> DataError:
        """Make the error for the first record that may have caused Arrow's failure."""
        expected = len(self._style.names)
        for place, record in enumerate(records.each()):
            try:
                record.decode()
            except UnicodeError:
                return not_text(self.path, records.line_of(place) or 1)
            if (found := len(cells_of(record, self.marks))) != expected:
                return records.error(
                    place,
                    f"expected {expected} cells split by {self.marks.delimiter!r}, found {found} "
                    f"in {record[:60]!r}. Mend the line, or pass delimiter=, quote=None, "
                    "skip_rows= or names=.",
                )
        return records.error(0, f"the text from here on is not CSV ({reason}). Check its quotes.")


def _trim_and_nullify(cells: Any) -> Any:
    """Trim cells, and replace those that spell a missing value with nulls."""
    trimmed = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(trimmed, _MISSING), None, trimmed)


def _numbers_with_marks(values: Any) -> list[str]:
    """The cells that have a point or a comma, if all cells are numbers."""
    marked = values.filter(pc.match_substring_regex(values, "[.,]"))
    numeric = len(marked) and _all(pc.match_substring_regex(marked, f"^{NUMBER.pattern}$"))
    return marked.to_pylist() if numeric else []


def _all(mask: Any) -> bool:
    return bool(pc.all(mask).as_py())
