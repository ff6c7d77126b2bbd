"""CSV and TSV, through Arrow. Cells are read as text, and become numbers only if all can."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from stoker.batch.field import Field
from stoker.errors import DataError, no_such_field
from stoker.formats.columns import arrow
from stoker.formats.options import Options
from stoker.formats.text.csv import footers, numbers, quoting
from stoker.formats.text.csv.aligned import Tabulated
from stoker.formats.text.csv.sample import cells_of
from stoker.formats.text.csv.sniffing import sniff
from stoker.formats.text.decoding import DecodedText, not_text
from stoker.formats.text.records import (
    ColumnRequest,
    Dialect,
    Records,
    TextPieces,
    record_chunks_to_end,
    split,
)
from stoker.formats.text.streamed import streamed
from stoker.formats.text.table import TextTable
from stoker.runtime.notices import notice
from stoker.runtime.once import Once
from stoker.sources.source import Source
from stoker.sources.stream_source import StreamSource
from stoker.storage.files import File
from stoker.storage.paths import Paths

_LOOKS_NUMERIC = (
    r"^\s*[-+(\x{2212}]?\p{Sc}?(\p{Nd}{1,3}([,.\x{a0}]\p{Nd}{3})+|"
    r"\p{Nd}+)([.,\x{ff0e}]\p{Nd}+)?[-)%]?\s*$"
)
_BOOLEANS = pa.array(["true", "True", "TRUE", "false", "False", "FALSE"])


def open_source(paths: Paths, options: Options) -> Source:
    return TextTable(paths, options, partial(Csv, options.extra, options.fields))


def open_stream(paths: Paths, options: Options) -> StreamSource:
    return streamed(paths, options, partial(Csv, options.extra, options.fields))


class Csv(Dialect):
    """One CSV file. `given` has the user's keywords, and the rest is detected."""

    def __init__(self, given: dict[str, Any], fields: Sequence[str] | None, path: str) -> None:
        text = given.get("text") or ()
        self._text = [text] if isinstance(text, str) else list(text)
        self._explained = set(self._text)
        self.path = path
        self._encoding = given.get("encoding")
        self._style = style = sniff(path, given | {"text": self._text}, fields)
        self.marks = style.marks
        self._checks_quotes = "quote" not in given and bool(style.marks.quote)
        self._checks_header = given.get("header") is None and len(style.header) > 1
        self._footer = given.get("skip_footer")
        if self._footer is not None and not (isinstance(self._footer, int) and self._footer >= 0):
            raise ValueError(f"skip_footer must be a number of rows, not {self._footer!r}")
        self._numeric = [style.names.index(name) for name in style.numeric]
        self.skipped = style.skipped
        self.hidden = style.idle
        self.header = style.names or None
        self._late_decimal: Once[str] = Once()
        for name in self._text:
            if style.names and name not in style.names:
                raise no_such_field(name, style.names, path)

    def decoded(self, limited: bool = False) -> TextPieces:
        text = DecodedText(File(self.path), self._encoding, limited)
        return Tabulated(text) if self._style.is_aligned else text

    def without_footer(self, chunks: Iterator[Records]) -> Iterator[Records]:
        if self._footer is None and len(self._style.names) == 1:  # a total needs a label
            return chunks
        return footers.without_footer(chunks, self.marks, self._footer, self._sums)

    def columns(
        self, records: Records, wanted: ColumnRequest | None
    ) -> dict[str, arrow.ArrowColumn]:
        names = self._style.names
        wanted = dict.fromkeys(names) if wanted is None else wanted
        for name in wanted.keys() - set(names):
            raise no_such_field(name, names, self.path)
        if records.line and self._checks_quotes:  # only a pass from the start knows the lines
            needless = self._style.needless_quotes
            quoting.check(records, self.marks, len(names), self._numeric, needless)
        cells, columns = self._cells(records, list(wanted)), {}
        for name, field in wanted.items():
            columns[name] = column = self._convert(cells[name].combine_chunks(), name, field)
            if field is None and column.type == pa.string():
                if self._checks_header:
                    self._refuse_repeated_header(records, name, column)
                if name not in self._explained:
                    self._explain_text(records, name, column)
        return columns

    def _cells(self, records: Records, names: list[str]) -> Any:
        """An Arrow table of some columns, as text."""
        text = records.joined()
        closed = len(split(text, self.marks, final=False)[0])
        if closed < len(records):
            message = "a quote opens here and never closes. Close it, or pass quote=None."
            raise records.error(closed, message)
        # All the text goes into one Arrow buffer, whose size must fit an int32.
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
        """The file's decimal mark, if these cells need one."""
        if self._style.notation.decimal or not numbers.with_marks(values):
            return self._style.notation.decimal or "."
        return self._late_decimal.get(self._find_decimal)

    def _find_decimal(self) -> str:
        """Reads on from the start of the file, up to the first number that shows the mark."""
        if not self._style.numeric:  # asked for no columns, Arrow would give them all
            return "."
        doubt = None
        for records in self._whole_rows():
            table = self._cells(records, list(self._style.numeric))
            for name, column in zip(table.column_names, table.columns, strict=True):
                marked = numbers.with_marks(values := numbers.trimmed(column))
                if len(marks := numbers.marks_that_fit(marked)) == 1:
                    return marks
                if marked and marks and not doubt:
                    position = pc.index(values, marked[0]).as_py()
                    doubt = records.error(position, numbers.mark_doubt(marked[0], name), name)
        if doubt:
            raise doubt
        return "."

    def _whole_rows(self) -> Iterator[Records]:
        """Another pass over the file, with its totals, but without the notes below them."""
        for records in record_chunks_to_end(self.decoded(), self):
            rows = [cells_of(record, self.marks) for record in records[-footers.TAIL :].each()]
            short = takewhile(lambda row: len(row) != len(self._style.names), reversed(rows))
            if count := len(records) - len(list(short)):
                yield records[:count]

    def _sums(self, rows: range) -> dict[int, footers.Sums]:
        """Add up the columns of numbers. It costs a pass, which only a likely total calls for."""
        sums: dict[int, footers.Sums] = {}
        for chunk in self._whole_rows() if self._numeric else ():
            records = chunk[max(rows.start - chunk.row, 0) : max(rows.stop - chunk.row, 0)]
            if not len(records):
                continue
            table = self._cells(records, list(self._style.numeric))
            for position, column in zip(self._numeric, table.columns, strict=True):
                values = numbers.trimmed(column.combine_chunks()).drop_null()
                with suppress(pa.ArrowInvalid):
                    if len(found := numbers.floats(values, self._decimal(values))):
                        sums[position] = sums.get(position, footers.Sums()).including(found)
        return sums

    def _refuse_repeated_header(self, records: Records, name: str, cells: Any) -> None:
        header = self._style.header
        head = header[self._style.names.index(name)]
        for position in pc.indices_nonzero(pc.equal(cells, head)).to_pylist() if head else ():
            if tuple(map(str.strip, cells_of(records.at(position), self.marks))) == header:
                remedy = "Remove the line, or pass header=True if it is data."
                raise records.error(position, f"the header occurs again here. {remedy}")

    def _explain_text(self, records: Records, name: str, cells: Any) -> None:
        """Says why a column that looks like numbers is text."""
        if 2 * pc.sum(pc.match_substring_regex(cells, _LOOKS_NUMERIC)).as_py() <= len(cells):
            return
        plain = rf"^\s*([-+]?\d{{1,15}}([{self._style.notation.decimal or '.,'}]\d*)?)?\s*$"
        if (position := pc.index(pc.match_substring_regex(cells, plain), False).as_py()) < 0:
            return  # codes, such as 007
        self._explained.add(name)
        message = (
            f"{cells[position].as_py()!r:.40} is not a plain number, so this column is text. Mend "
            f"it, or pass decimal= if a mark groups thousands, or text=[{name!r}] if that is right."
        )
        notice(str(records.error(position, message, name)))

    def _convert(self, cells: Any, name: str, field: Field | None) -> Any:
        """Convert cells to booleans or numbers if all allow it, and otherwise keep them as text."""
        if name not in self._text and not (field and field.kind == "text"):
            if (plain := numbers.plain_ints(cells, field)) is not None:
                return plain
            values = numbers.trimmed(cells)
            if values.null_count == len(values):
                return pa.nulls(len(values))
            if pc.all(pc.is_in(values.drop_null(), _BOOLEANS)).as_py():
                return pc.starts_with(values, "t", ignore_case=True)
            with suppress(pa.ArrowInvalid):
                is_grouped = name in self._style.notation.grouped
                return numbers.parse(values, self._decimal(values), is_grouped, field)
        return pc.utf8_ltrim(cells, " ") if self._style.spaced else cells

    def _parse_error(self, records: Records, reason: object) -> DataError:
        """Make the error for the first record that may have caused Arrow's failure."""
        expected = len(self._style.names)
        for position, record in enumerate(records.each()):
            try:
                record.decode()
            except UnicodeError:
                return not_text(self.path, records.line_of(position) or 1)
            if (found := len(cells_of(record, self.marks))) != expected:
                return records.error(
                    position,
                    f"expected {expected} cells split by {self.marks.delimiter!r}, found {found} "
                    f"in {record[:60]!r}. Mend the line, or pass delimiter=, quote=None, "
                    "skip_rows=, skip_footer= or names=.",
                )
        return records.error(0, f"the text from here on is not CSV ({reason}). Check its quotes.")
