"""Tells the header of a CSV file from its data, or refuses to.

A header that is taken for data invents a row, and data that is taken for a header loses one. So
each reading needs evidence.
"""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from string import ascii_lowercase
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.formats.text.csv import likeness
from stoker.formats.text.csv.footers import is_summary
from stoker.formats.text.csv.likeness import Column, is_odd_name, is_of_a_series, is_usual_name
from stoker.formats.text.csv.sample import (
    NUMBER,
    Row,
    RowSample,
    is_numeric,
    is_word,
    present_cells,
)
from stoker.formats.text.csv.titles import count_titles, is_one_short

_YEAR = re.compile(r"(1[89]|2[01])\d\d")


class Heading(NamedTuple):
    """What stands above the data: a count of rows, and the names that they give the columns."""

    rows: int
    names: tuple[str, ...]
    cells: Row  # of the header, one for each column, or none if there is no header


def heading(sample: RowSample, given: dict[str, Any], delimiter: str) -> Heading:
    """Find the titles and the header. `given` has the user's keywords, which take precedence."""
    header, names, skip = given.get("header"), given.get("names"), given.get("skip_rows")
    skip = count_titles(sample, delimiter) if skip is None else skip
    table = sample.after(skip)
    first = table.rows[0]
    rest = [row for row in table.rows if row != first and not is_summary(row)]
    if header is not False and is_one_short(table.rows):
        first, header = _completed(table, delimiter, bool(names)), True
    if header is None:
        _refuse_second_header(table, skip, given.get("text", ()))
        header = _repeats(names, first, rest, table) if names else _has_header(first, rest, table)
    path = sample.records.path
    if not isinstance(header, bool) or (names and len(names) != len(first)):
        raise ValueError(
            f"header must be True or False, and names must have {len(first)} items for {path}"
        )
    names = names or [
        cell.strip() if header and cell.strip() else f"f{n}" for n, cell in enumerate(first)
    ]
    if len(set(names)) < len(names):
        message = "two columns have this name. Pass names=[...] with header=True, or header=False."
        raise table.error(0, message, Counter(names).most_common(1)[0][0])
    return Heading(skip + header, tuple(names), first if header else [])


def _completed(table: RowSample, delimiter: str, is_named: bool) -> Row:
    """A header that is one cell short, with an empty cell for the column that it does not name."""
    first, *rest = table.rows
    if not any(row[-1].strip() for row in rest):  # each row ends in a delimiter
        return [*first, ""]
    # R's write.table leaves out the cell above its row names, which are unique. Between commas, a
    # comma in each row's text or number has the same effect, but R would have quoted the header.
    is_from_r = delimiter in "\t " or table.records.text[table.records.starts[0]] == ord('"')
    if is_named or (is_from_r and len({row[0] for row in rest}) == len(rest)):
        return ["", *first]
    raise table.error(
        0,
        f"the header has {len(first)} cells split by {delimiter!r}, and the rows have one more. If "
        f"they start with row names, pass names={['row', *first]!r:.200}. If this line is a title, "
        "pass skip_rows=. Otherwise quote the cells that hold the delimiter.",
    )


def _doubt(table: RowSample, reason: str) -> DataError:
    message = f"the first row, {table.rows[0][:5]!r:.200}, may be a header or data: {reason}."
    return table.error(0, f"{message} Pass header=True or header=False.")


def _repeats(names: list[str], first: Row, rest: list[Row], table: RowSample) -> bool:
    """Whether a file has a header besides the `names` that the user gave."""
    if [cell.strip().lower() for cell in first] == [name.lower() for name in names]:
        return True
    if likeness.is_surely_header(first, rest):
        raise _doubt(table, "it looks like names, but names= is given")
    return False


def _has_header(first: Row, rest: list[Row], table: RowSample) -> bool:
    columns = likeness.columns_under(first, rest)
    if any(likeness.is_among_files_of_its_type(*column) for column in columns):
        return False
    if likeness.has_word_above_numbers(first, rest):
        return True
    heads = [head for head, _ in columns]
    numbers = [n for n, head in enumerate(heads) if NUMBER.fullmatch(head)]
    if numbers := [n for n in numbers if is_numeric(rest or [first], n)]:
        return bool(rest) and _numbers_are_names(heads, rest, numbers, table)
    return len(table.rows) == 1 or _words_are_names(columns, table)


def _words_are_names(columns: list[Column], table: RowSample) -> bool:
    """Whether a first row is a header, where no column of numbers tells."""
    heads = [head for head, _ in columns]
    is_named, is_odd = any(map(is_usual_name, heads)), any(is_odd_name(*c) for c in columns)
    if series := [head for head, cells in columns if is_of_a_series(head, cells)]:
        could_be_names = all(map(likeness.could_be_name, series))  # as V1 or Q1 could
        if is_named or (could_be_names and (len(series[0]) < 4 or is_odd)):
            raise _doubt(table, "some of its cells look like names, and some like those below")
        return False
    is_repeated = not is_named and table.rows[0] in table.rows[1:]
    if is_repeated or any(head in cells and not is_usual_name(head) for head, cells in columns):
        raise _doubt(table, "a cell of it occurs again below")
    if is_named or _is_alphabet(heads) or _is_over_an_index(*columns[0]):
        return True
    if any(likeness.is_among_paths(*column) for column in columns):
        raise _doubt(table, "it names a file, like the rows below")
    if is_odd or any(_heads_a_series(*column) for column in columns):
        return True
    if any(likeness.is_among_sentences(*column) for column in columns):
        raise _doubt(table, "it has a sentence, like the rows below")
    if any(head and 0 < 10 * len(set(cells)) <= len(cells) for head, cells in columns):
        return True  # a few values make up a column, and this is none of them
    raise _doubt(table, "it looks like the rows below")


def _is_alphabet(heads: Row) -> bool:
    return all(len(head) == 1 for head in heads) and "".join(heads).lower() in ascii_lowercase


def _is_over_an_index(head: str, cells: list[str]) -> bool:
    """pandas and R leave the cell above their row numbers empty."""
    return not head and len(set(cells)) == len(cells) > 0 and all(map(str.isdecimal, cells))


def _numbers_are_names(heads: Row, rest: list[Row], columns: list[int], table: RowSample) -> bool:
    """Whether the numbers in a first row, above columns of numbers, are years that name them."""
    numbers, second = (_floats(row[n] for n in columns if n < len(row)) for row in (heads, rest[0]))
    years = [n for n in columns if _YEAR.fullmatch(heads[n])]
    if years == columns and (len(years) == 1 or _is_ordered(numbers)):
        below = [cell for n in years for cell in present_cells(rest, n)]
        if len(years) > 1 and not any(map(_YEAR.fullmatch, below)):
            return True
        if len(years) > 1 and not all(map(_YEAR.fullmatch, below)):
            raise _doubt(table, "its numbers look like years")
    others = [(head, present_cells(rest, n)) for n, head in enumerate(heads) if n not in columns]
    if any(_names_a_column(*column) for column in others):
        if not any(head in cells for head, cells in others):
            raise _doubt(table, "it has both names and numbers")
    if _is_scale(numbers) and not _is_scale(second):
        raise _doubt(table, "its numbers count up")
    if all(_stands_out(heads[n], present_cells(rest, n)) for n in columns):
        # pandas calls a column without a name 0, and leaves the cell above its index empty.
        from_pandas = heads == ["0"] or not heads[0]
        is_labelled = bool(others) and (years == columns or len(columns) > 1)
        if from_pandas or ((is_labelled or len(columns) > 2) and _is_ordered(numbers)):
            raise _doubt(table, "its numbers are unlike those below")
    return False


def _names_a_column(head: str, cells: list[str]) -> bool:
    if is_usual_name(head):
        return not is_of_a_series(head, cells)
    return len(cells) > 1 and _heads_a_series(head, cells)


def _heads_a_series(head: str, cells: list[str]) -> bool:
    is_name = likeness.could_be_name(head) or not likeness.series_of(head)
    return is_name and is_word(head) and likeness.breaks_a_series(head, cells)


def _floats(cells: Iterable[str]) -> list[float]:
    pointed = (cell.strip().replace(",", ".") for cell in cells)
    return [float(cell) for cell in pointed if NUMBER.fullmatch(cell) and cell.count(".") < 2]


def _is_ordered(numbers: list[float]) -> bool:
    return numbers in (sorted(set(numbers)), sorted(set(numbers), reverse=True))


def _is_scale(numbers: list[float]) -> bool:
    """Whether numbers count up by one, as pandas names columns, or rise as chance seldom would."""
    steps = {round(after - before, 9) for before, after in pairwise(numbers)}
    if len(steps) != 1:
        return len(numbers) > 6 and _is_ordered(numbers)
    step = abs(max(steps))
    counts = steps == {1} and numbers[0].is_integer()
    return counts or (len(numbers) > 3 and step > 0) or (len(numbers) > 2 and step >= 10)


def _stands_out(head: str, cells: list[str]) -> bool:
    """Whether a number is whole above fractions, or far from the numbers below it."""
    if head.isdecimal() and not any(cell.lstrip("-+").isdecimal() for cell in cells):
        return True
    above, below = _floats([head]), _floats(cells)
    if not above or len(below) < 2:
        return False
    margin = 5 * (max(below) - min(below))
    return not min(below) - margin <= above[0] <= max(below) + margin


def _refuse_second_header(table: RowSample, skip: int, text: list[str]) -> None:
    """Refuse a second row of dashes, or of words and no number above the columns of numbers."""
    if len(table.rows) < 4:
        return
    first, second, *rest = table.rows
    pairs = zip(first, second, strict=False)
    cells = ["" if name.strip() in text else cell for name, cell in pairs]
    if any(NUMBER.fullmatch(cell.strip()) for cell in first + second):
        return
    if any(likeness.is_like_data(*column) for column in likeness.columns_under(second, rest)):
        return
    is_rule = not any(map(str.isalnum, "".join(second))) and "-" in "".join(second)
    if is_rule or likeness.has_word_above_numbers(cells, rest):
        raise table.error(
            1,
            f"{second[:5]!r:.200} does not look like the rows below. If it is the header, pass "
            f"skip_rows={skip + 1}. If it is units or a rule, pass skip_rows={skip + 2} and "
            "names=[...]. If it is data, pass header=True.",
        )
