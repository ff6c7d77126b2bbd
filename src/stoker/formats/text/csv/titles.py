"""Finds the titles and comments above the table in a CSV file.

A header or data that is taken for a title is lost, so a row is skipped only with evidence.
"""

from itertools import pairwise

from stoker.formats.text.csv import likeness
from stoker.formats.text.csv.likeness import is_surely_header
from stoker.formats.text.csv.sample import NUMBER, Row, RowSample, is_prose, is_word, usual_width


def count_titles(sample: RowSample, delimiter: str) -> int:
    """How many rows stand above the table."""
    rows, width = sample.rows, usual_width(sample.rows)
    count = 0
    while count + 1 < len(rows) and _may_be_title(rows[count : count + 3], width):
        is_header = len(rows[count]) > 1 or delimiter in "\t "
        if is_header and is_one_short(rows[count:]) and not _stands_apart(sample, count):
            break
        count += 1
    unmarked = [n for n in range(count) if not rows[n][0].startswith(("#", "sep="))]
    if not unmarked or _stands_apart(sample, count - 1):
        return count
    if _is_title_of(rows[unmarked[-1]], rows[count:]):
        return count
    position, found = unmarked[0], len(rows[unmarked[0]])
    problem = (
        f"{delimiter.join(rows[position])!r:.60} may be a title, a header or data: it has {found} "
        f"cells split by {delimiter!r}, and the rows below have {width}."
    )
    if found == width:
        remedy = "skip_rows=0 if it is part of the table"
    elif found == 1:
        other = "|" if delimiter == "\t" else "\t"
        remedy = f"delimiter={other!r} if the file has one column"
    else:
        remedy = "mend the row"
    if found == width - 1:
        remedy += f". If the rows start with row names, pass skip_rows={count} and names=[...]"
    raise sample.error(position, f"{problem} Pass skip_rows={count} if it is a title, or {remedy}.")


def _is_title_of(title: Row, table: list[Row]) -> bool:
    """Whether a header follows this row, or it is a phrase that no row of the table is like."""
    first, *rest = table
    if is_surely_header(first, rest):
        return True
    if is_prose(table):
        return False
    columns = likeness.columns_under(first, rest)
    if all(map(is_word, first)) and any(likeness.is_odd_name(*column) for column in columns):
        return True
    head, cells = likeness.columns_under(title, table)[0]
    is_phrase = " " in head and not "".join(title[1:]).strip()
    return is_phrase and (not any(map(is_word, cells)) or likeness.breaks_a_series(head, cells))


def _may_be_title(rows: list[Row], width: int) -> bool:
    """Whether the first of these rows may stand above the table.

    A header of the wrong width does not count, so that the first row of data will report it.
    """
    row, following, *later = rows
    above_names = len(following) == width and all(
        cell.strip() and not NUMBER.fullmatch(cell.strip()) for cell in following
    )
    if len(row) != width and (above_names or row[0].startswith("#") or len(following) < width):
        return True
    if width == 1 or not row[0].strip() or "".join(row[1:]).strip():
        return False
    above_title = width > 2 and bool(later) and not any(following[1:])
    return len(row) < width or above_names or (above_title and not NUMBER.fullmatch(row[0]))


def _stands_apart(sample: RowSample, row: int) -> bool:
    """Whether a blank line follows this row, and not the next one as well."""
    lines = [sample.line_of(n) for n in range(row, min(row + 3, len(sample.rows)))]
    gaps = [after - before > 1 for before, after in pairwise(lines)]
    return gaps in ([True], [True, False]) and "\n" not in "".join(sample.rows[row])


def is_one_short(rows: list[Row]) -> bool:
    """Whether the first row is a header with one cell fewer than all the others."""
    first, *rest = rows
    if not rest or any(len(row) != len(first) + 1 for row in rest):
        return False
    is_title = first[0].startswith(("#", "sep=")) or (len(first) == 1 and " " in first[0])
    if is_title or not all(map(str.strip, first)):
        return False
    return not is_surely_header(rest[0], rest[1:])
