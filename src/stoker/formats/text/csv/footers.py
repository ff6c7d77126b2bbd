"""Keeps totals and notes out of the rows of a CSV file.

A row is a total if it is called so and holds the sums of the others. A name alone proves nothing,
since a list of words may end in "total", and nor does a sum alone.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from stoker.arrays import Array
from stoker.formats.text.csv.numbers import floats
from stoker.formats.text.csv.sample import NUMBER, Row, RowSample, cells_of, is_word, present_cells
from stoker.formats.text.records import Marks, Records

TAIL = 4  # rows at the end that may be totals or notes
_TOTAL = re.compile(
    r"\W*(((grand|sub|overall)[ -]?)?total(s|e|es|t)?( g[eé]n[eé]ral)?|sum|summe|gesamt\w*|"
    r"insgesamt|totaal|somme|summ?a|razem|celkem|toplam|итого|всего|[合总總][计計]|합계)"
    r"\W*(\(.*\)\W*)?",
    re.IGNORECASE,
)
_SUMMARY = re.compile(
    rf"{_TOTAL.pattern}|(overall|all( \w+)?|average|avg|mean)\W*|total .*", re.IGNORECASE
)
_AMOUNT = re.compile(r"=.*|\W*\d[\d.,\s]*\W*\w{0,3}")  # a formula, or a number with a unit
_NOTE = re.compile(r"(?i)(sources?|notes?|quelle) ?:|[#*©] ")


class Sums(NamedTuple):
    """The numbers of one column, over some rows."""

    total: float = 0
    rows: int = 0
    largest: float = -math.inf

    def including(self, values: Array) -> "Sums":
        largest = max(self.largest, float(values.max()))
        return Sums(self.total + float(values.sum()), self.rows + len(values), largest)


class _Cell(NamedTuple):
    """A number in a row that may be a total, how far it may be rounded, and what it sums."""

    value: float
    rounding: float
    others: Sums

    @property
    def is_sum(self) -> bool:
        return self.value != 0 and self.is_near(self.others.total)

    @property
    def is_mean(self) -> bool:
        return self.others.rows > 1 and self.is_near(self.others.total / self.others.rows)

    @property
    def exceeds(self) -> bool:
        return self.value > self.others.total > 0

    def is_near(self, number: float) -> bool:
        return math.isclose(self.value, number, abs_tol=self.rounding)


# Gives the sums of each column of numbers over a range of rows, by the column's position.
Summer = Callable[[range], dict[int, Sums]]


def is_summary(row: Row) -> bool:
    """Whether the row's label is a word such as "Total" or "Mean"."""
    return bool(_SUMMARY.fullmatch(_label(row)))


def _is_total(row: Row) -> bool:
    return bool(_TOTAL.fullmatch(_label(row)))


def _label(row: Row) -> str:
    """The first cell that is a word. Empty cells and a row number may stand before it."""
    return next(filter(is_word, islice(filter(str.strip, row), 2)), "").strip()


def refuse_inner_totals(body: RowSample, columns: list[int], mark: str) -> None:
    """Refuse a total at the top of the table, and a subtotal among its first rows."""
    rows = body.rows
    totals = [n for n, row in enumerate(rows) if _is_total(row)]
    edges = [-1, *totals, len(rows)]
    for before, position, after in zip(edges, totals, edges[2:], strict=False):
        if all(map(_may_be_footer, rows[position:])):
            break
        for group in (rows[before + 1 : position], rows[position + 1 : after]):
            cells = [c for n in columns if (c := _cell(rows[position], group, n, mark))]
            is_on_top = totals == [0]  # of more rows, perhaps, than the sample has
            if _are_sums(cells) or (is_on_top and cells and all(c.exceeds for c in cells)):
                problem = f"{rows[position][:5]!r:.200} may be a total of the rows beside it."
                remedy = (
                    "Remove such rows, or pass skip_footer=0 to read them, and filter them out."
                )
                raise body.error(position, f"{problem} {remedy}")


def _cell(row: Row, group: list[Row], column: int, mark: str) -> _Cell | None:
    try:
        total, others = (floats(present_cells(rows, column), mark) for rows in ([row], group))
    except ValueError:
        return None
    if not len(total) or not len(others):
        return None
    return _Cell(total[0], _rounding(row[column]), Sums().including(others))


def _are_sums(cells: list[_Cell]) -> bool:
    """One of many columns may be a sum by chance, and one of rates or years never is."""
    return 2 * sum(cell.is_sum and cell.others.rows > 1 for cell in cells) >= max(len(cells), 1)


def without_footer(
    chunks: Iterator[Records], marks: Marks, count: int | None, summer: Summer
) -> Iterator[Records]:
    """Yield the chunks without their last `count` rows, or without the footer that they have."""
    held: deque[Records] = deque()
    for chunk in chunks:
        held.append(chunk)
        while held and sum(map(len, held)) - len(held[0]) >= (TAIL if count is None else count):
            yield held.popleft()
    if not held:
        return
    end = held[-1].row + len(held[-1])
    if count is None:
        tail = [(each, n) for each in held for n in range(len(each))[-TAIL:] if each.row + n]
        count = _count_footer(tail[-TAIL:], marks, summer)
    for chunk in held:
        if (kept := end - count - chunk.row) >= len(chunk):
            yield chunk
        elif kept > 0:  # the index takes the last row to end where the text does
            yield replace(chunk[:kept], text=chunk.text[: chunk.starts[kept]])


def _count_footer(tail: list[tuple[Records, int]], marks: Marks, summer: Summer) -> int:
    """How many of the last rows are totals, and notes below those."""
    rows = [cells_of(chunk.at(position), marks) for chunk, position in tail]
    count = 0
    while count < len(rows) and _may_be_footer(rows[-1 - count]):
        count += 1
    for left in range(count, 0, -1):
        row, (chunk, position) = rows[-left], tail[-left]
        if _is_note(row):
            problem = "looks like a note below the table"
        else:
            number = chunk.row + position
            above, last = summer(range(number)), summer(range(number, number + 1))
            cells = [_Cell(last[n].total, _rounding(row[n]), above[n]) for n in last if n in above]
            if _is_total(row) and _are_sums(cells):
                return left
            if not _may_be_summary(row, cells):
                continue
            problem = "may be a total or an average of the rows above"
        remedy = f"Pass skip_footer={left} to leave it out, or skip_footer=0 if it is data."
        raise chunk.error(position, f"{row[:5]!r:.200} {problem}. {remedy}")
    return 0


def _is_note(row: Row) -> bool:
    return bool(_NOTE.match(row[0])) and not "".join(row[1:]).strip()


def _may_be_footer(row: Row) -> bool:
    if is_summary(row):
        return any(map(str.isdigit, "".join(row)))
    filled = [cell.strip() for cell in row if cell.strip()]
    is_unlabelled = not row[0].strip() and bool(filled) and all(map(NUMBER.fullmatch, filled))
    return is_unlabelled or _is_note(row)


def _may_be_summary(row: Row, cells: list[_Cell]) -> bool:
    """Whether the numbers of a row are what a total, or the average that it claims to be, has."""
    if not is_summary(row):
        return bool(cells) and all(cell.is_sum and cell.others.rows > 1 for cell in cells)
    if not _is_total(row):
        return _are_sums(cells) or (bool(cells) and all(cell.is_mean for cell in cells))
    if not cells:
        return any(_AMOUNT.fullmatch(cell.strip()) for cell in row)
    # It may be rounded, or of rows that are gone.
    return any(c.is_near(c.others.total) or c.value > c.others.largest for c in cells)


def _rounding(cell: str) -> float:
    """How far a number that is written so may be from the one that it stands for."""
    decimals = re.search(r"[.,](\d+)\s*$", cell)
    return 0.5 * 10.0 ** -len(decimals[1]) if decimals else 0.5
