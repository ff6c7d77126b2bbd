"""Cuts text into chunks of whole records, and says what a text format must supply."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, offsets_of
from stoker.batch.field import Field
from stoker.errors import DataError
from stoker.formats.columns.arrow import WORDS, ArrowColumn

LONGEST_LINE = 1 << 27
_CHUNK_BYTES = 1 << 19

ColumnRequest = dict[str, Field | None]  # columns to parse, each with its field if that is known


class Marks(NamedTuple):
    """The delimiter and quote character of a CSV file. "" means that there is none."""

    delimiter: str = ""
    quote: str = ""
    keeps_blank: bool = False  # whether a blank line is a record


@dataclass(frozen=True, eq=False)
class Records:
    """Some records of a file, as byte ranges in a chunk of text.

    `text` starts at byte `offset` and on line `line` of the decoded file. The first record is row
    `row`. `line` is None where line numbers are unknown.
    """

    text: Array
    starts: Ints
    ends: Ints
    path: str
    offset: int = 0
    line: int | None = None
    row: int = 0

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice) -> "Records":
        row = self.row + (rows.start or 0)
        return replace(self, starts=self.starts[rows], ends=self.ends[rows], row=row)

    def at(self, position: int) -> bytes:
        return self.text[self.starts[position] : self.ends[position]].tobytes()

    def each(self) -> Iterator[bytes]:
        view, starts, ends = self.text.data, self.starts.tolist(), self.ends.tolist()
        return (bytes(view[start:end]) for start, end in zip(starts, ends, strict=True))

    def joined(self) -> Array:
        """The records alone, with a line end between them."""
        if (self.starts[1:] == self.ends[:-1] + 1).all() and self.ends[-1] < len(self.text):
            return self.text[self.starts[0] : self.ends[-1] + 1]
        sizes = self.ends - self.starts
        offsets = offsets_of(sizes + 1)
        text = np.full(offsets[-1], ord("\n"), np.uint8)
        sources, targets = address(self.text) + self.starts, address(text) + offsets[:-1]
        kernels.io.copy.copy_ranges(sources, sizes, targets)
        return text

    def line_of(self, position: int) -> int | None:
        """Return the line number of the record at `position`, if it is known."""
        return self.line and self.line + _line_ends(self.text[: self.starts[position]])

    def error(self, position: int, message: str, field: str | None = None) -> DataError:
        """Make an error that points at the record at `position`."""
        return DataError(message, self.path, field, self.row + position, self.line_of(position))


class Dialect:
    """Decodes and parses one text file. Each text format gives `decoded` and `columns`."""

    path: str
    marks = Marks()
    skipped = 0  # records before the data
    numbered = True  # whether lines of the decoded text are those of the file
    clash = WORDS  # what a column is if its values are of different kinds
    hidden: frozenset[str] = frozenset()  # columns without a name, which are hidden if empty
    header: tuple[str, ...] | None = None  # the fields, if the file declares them

    def decoded(self, limited: bool = False) -> "TextPieces":
        """Return the file's text as UTF-8. If `limited`, it may inflate only so far."""
        raise NotImplementedError

    def without_footer(self, chunks: Iterator[Records]) -> Iterator[Records]:
        """Leave out the rows below the data."""
        return chunks

    def columns(self, records: Records, wanted: ColumnRequest | None) -> dict[str, ArrowColumn]:
        """The wanted columns, or all. One without a field gets the type that its values suggest."""
        raise NotImplementedError


class TextPieces(Protocol):
    """The decoded text of a file, in pieces that may end anywhere."""

    @property
    def changed(self) -> bool:
        """Whether the bytes so far differ from those of the file."""

    def __iter__(self) -> Iterator[bytes | bytearray]: ...


def split(text: Array, marks: Marks, final: bool = True) -> tuple[Ints, Ints, int]:
    """Find where records start and end, and how many bytes of `text` they use up.

    Unless `final`, more text may follow, so an unfinished last record is left out.
    """
    found, used, room = [], 0, len(text) // 64 + 16
    codes = [ord(mark) if mark else -1 for mark in (marks.delimiter, marks.quote)]
    while True:
        starts, ends = np.empty((2, room), np.int64)
        count, taken = kernels.text.lines.split(
            text[used:], codes[0], codes[1], marks.keeps_blank, final, starts, ends
        )
        found.append(np.stack([starts[:count], ends[:count]]) + used)
        used += taken
        if count < room:
            starts, ends = np.concatenate(found, axis=1)
            return starts, ends, used
        room *= 8


def record_chunks(pieces: Iterable[bytes | bytearray], dialect: Dialect) -> Iterator[Records]:
    """Yield the records of a file's decoded text in chunks, without titles, header and footer."""
    return dialect.without_footer(record_chunks_to_end(pieces, dialect))


def record_chunks_to_end(
    pieces: Iterable[bytes | bytearray], dialect: Dialect
) -> Iterator[Records]:
    """Do as `record_chunks`, but go on through the footer."""
    pieces = iter(pieces)
    pending = bytearray()
    offset, line, row = 0, 1, -dialect.skipped  # where `pending` starts
    while True:
        # The goal doubles while a record is unfinished, so that rescanning it takes linear time.
        goal = min(max(_CHUNK_BYTES, 2 * len(pending)), LONGEST_LINE + 1)
        while len(pending) < goal and (piece := next(pieces, None)) is not None:
            pending += piece
        final = len(pending) < goal
        text = np.frombuffer(pending, np.uint8)
        starts, ends, used = split(text, dialect.marks, final)
        if not final and used == len(text) and pending.endswith(b"\r") and len(starts):
            starts, ends, used = starts[:-1], ends[:-1], int(starts[-1])  # a line feed may follow
        first_line = line if dialect.numbered else None
        found = Records(text[:used], starts, ends, dialect.path, offset, first_line, row)
        skip = max(-row, 0)
        if len(found) > skip:
            yield found[skip:]
        if final:
            return
        pending = pending[used:]
        offset += used
        line += _line_ends(found.text)
        row += len(found)
        if len(pending) > LONGEST_LINE:
            problem = f"this record is longer than the limit of {LONGEST_LINE >> 20} MiB."
            remedy = "Check its line ends and quotes, or for one JSON document pass group=."
            raise DataError(f"{problem} {remedy}", dialect.path, row=max(row, 0), line=line)


def no_records(path: str) -> DataError:
    """Make the error for a file without records."""
    return DataError("there is no record in it. Check that this is the right file.", path)


def _line_ends(text: Array) -> int:
    """Count line feeds, or carriage returns if there are none."""
    return int(np.count_nonzero(text == ord("\n")) or np.count_nonzero(text == ord("\r")))
