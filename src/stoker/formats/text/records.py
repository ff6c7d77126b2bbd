"""Cuts text into blocks of whole records, and says what a text format must supply."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, offsets_of
from stoker.batch.field import Field
from stoker.errors import DataError
from stoker.formats.arrow import Column, Seen

LONGEST_LINE = 1 << 27
_BLOCK = 1 << 19


@dataclass(frozen=True, eq=False)
class Records:
    """`text` starts at byte `offset` and on line `line` of the decoded file, and at row `row`."""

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
        return replace(
            self, starts=self.starts[rows], ends=self.ends[rows], row=self.row + (rows.start or 0)
        )

    def each(self) -> Iterator[bytes]:
        view = self.text.data
        return (
            bytes(view[a:b]) for a, b in zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        )

    def joined(self) -> Array:
        """The records alone, with a line end between them."""
        if (self.starts[1:] == self.ends[:-1] + 1).all() and self.ends[-1] < len(self.text):
            return self.text[self.starts[0] : self.ends[-1] + 1]
        offsets = offsets_of(self.ends - self.starts + 1)
        text = np.full(offsets[-1], ord("\n"), np.uint8)
        kernels.copy.copy_ranges(
            address(self.text) + self.starts, self.ends - self.starts, address(text) + offsets[:-1]
        )
        return text

    def line_of(self, place: int) -> int | None:
        return self.line and self.line + _line_ends(self.text[: self.starts[place]])

    def error(self, place: int, message: str, field: str | None = None) -> DataError:
        return DataError(message, self.path, field, self.row + place, self.line_of(place))


class Dialect(Protocol):
    """How one file is written."""

    path: str
    delimiter: int  # of CSV, or -1
    skipped: int  # records before the data
    numbered: bool  # whether lines of the decoded text are those of the file
    clash: Seen  # what a column is if its values are of different kinds
    hidden: frozenset[str]
    header: tuple[str, ...] | None  # the fields, if the file declares them

    def decoded(self) -> "Text": ...

    def columns(
        self, records: Records, wanted: dict[str, Field | None] | None
    ) -> dict[str, Column]:
        """The wanted columns, or all. Each suits its field if one is given, and else its values."""


class Text(Protocol):
    @property
    def changed(self) -> bool:
        """Whether the bytes so far differ from those of the file."""

    def __iter__(self) -> Iterator[bytes]: ...


def split(text: Array, delimiter: int, final: bool = True) -> tuple[Ints, Ints, int]:
    """Where records start and end, and how many bytes were used."""
    parts, used, room = [], 0, len(text) // 64 + 16
    while True:
        starts, ends = np.empty((2, room), np.int64)
        count, taken = kernels.lines.split(text[used:], delimiter, final, starts, ends)
        parts.append(np.stack([starts[:count], ends[:count]]) + used)
        used += taken
        if count < room:
            starts, ends = np.concatenate(parts, axis=1)
            return starts, ends, used
        room *= 8


def blocks(chunks: Iterable[bytes], dialect: Dialect) -> Iterator[Records]:
    pending, offset, line, row, goal = bytearray(), 0, 1, -dialect.skipped, _BLOCK
    pieces = iter(chunks)
    while True:
        while len(pending) < goal and (chunk := next(pieces, None)) is not None:
            pending += chunk
        final, text = len(pending) < goal, np.frombuffer(pending, np.uint8)
        starts, ends, used = split(text, dialect.delimiter, final)
        if not final and used == len(text) and pending.endswith(b"\r") and len(starts):
            starts, ends, used = starts[:-1], ends[:-1], int(starts[-1])  # a line feed may follow
        found = Records(
            text[:used], starts, ends, dialect.path, offset, line if dialect.numbered else None, row
        )
        if len(found) > max(-row, 0):
            yield found[max(-row, 0) :]
        if final:
            return
        pending, offset, line, row = (
            pending[used:],
            offset + used,
            line + _line_ends(text[:used]),
            row + len(found),
        )
        if len(pending) > LONGEST_LINE:
            message = f"this record is longer than the limit of {LONGEST_LINE >> 20} MiB."
            raise DataError(
                f"{message} Check its line ends and quotes.", dialect.path, None, max(row, 0), line
            )
        goal = min(max(_BLOCK, 2 * len(pending)), LONGEST_LINE + 1)


def _line_ends(text: Array) -> int:
    return int(np.count_nonzero(text == ord("\n")) or np.count_nonzero(text == ord("\r")))
