"""Tells quotation marks that enclose the cells of a CSV file from those that are plain text.

Many TSV files are written with no quoting. Read with it, a cell that starts with a quotation mark
loses its marks, and swallows the lines after it up to the next one.
"""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.arrays import offsets_of
from stoker.formats.text.csv.likeness import series_of
from stoker.formats.text.csv.sample import NUMBER, ROWS, RowSample
from stoker.formats.text.records import Marks, Records

_REMEDY = "Pass quote=None if quotation marks are plain text, or quote='\"' if they enclose cells."
_INNER_QUOTE = re.compile(rb'[^\t\r\n ] *" *[^\t\r\n ]')


def is_unquoted_tsv(text: bytes) -> bool:
    """Whether each line is a row of tabbed cells, with marks that no quoting would have left."""
    if b'"' not in text or b"\t" not in text or b'""' in text or b'\\"' in text:
        return False
    lines = [line for line in text[: text.rfind(b"\n")].splitlines() if line.strip()][:ROWS]
    if len({line.count(b"\t") for line in lines}) != 1 or b"\t" not in lines[0]:
        return False
    is_quoted = all(cell.startswith(b'"') for cell in lines[0].split(b"\t"))
    return not is_quoted and any(_INNER_QUOTE.search(line) for line in lines if b'"' in line)


def needless_quotes(table: RowSample, header: bool) -> str:
    """A pattern for the quoted cells that the writer of a TSV file would have left bare.

    It is "" if the writer quotes freely: the header, or a whole column.
    """
    lines = [record.split(b"\t") for record in table.records.each()]
    if header and any(cell.startswith(b'"') for cell in lines[0]):
        return ""
    columns = [list(filter(None, cells)) for cells in zip(*lines[header:], strict=False)]
    if any(cells and all(cell.startswith(b'"') for cell in cells) for cells in columns):
        return ""
    # Writers also quote cells with spaces at their ends, and Excel those with other delimiters.
    has_bare_comma = any(b"," in cell and b'"' not in cell for cells in columns for cell in cells)
    others = "" if has_bare_comma else ",;"
    return rf'"[^"\s{others}](?:[^"\t\r\n{others}]*[^"\s{others}])?"'


def check(records: Records, marks: Marks, width: int, numeric: list[int], needless: str) -> None:
    """Raise if reading these records with quoting may lose marks or rows.

    `numeric` are the positions of the columns of numbers, and `needless` is from `needless_quotes`.
    """
    text = records.joined()
    if not (text == ord(marks.quote)).any():
        return
    offsets = offsets_of(records.ends - records.starts + 1)
    memory = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    lines = pa.Array.from_buffers(pa.large_binary(), len(records), memory)

    def matching(pattern: str) -> np.ndarray:
        found: np.ndarray = pc.match_substring_regex(lines, pattern).to_numpy(zero_copy_only=False)
        return found

    def refuse(mask: np.ndarray, problem: str) -> None:
        if mask.any():
            raise records.error(int(mask.argmax()), f"{problem} {_REMEDY}")

    mark = rf"\x{ord(marks.delimiter):02x}"
    cell = rf'(?:"(?:[^"]|"")*" *|[^"{mark}][^{mark}]*|)'
    malformed = ~matching(rf"^{cell}(?:{mark}{cell})*[\r\n]$")
    if malformed.any():
        is_open = matching(rf'^(?:{cell}{mark})*"(?:[^"]|"")*$')  # which the parser reports
        refuse(malformed & ~is_open, "a cell goes on after its closing quote.")
    if needless:
        problem = "a cell is in quotes that it does not need, unlike others in its column."
        refuse(matching(rf"^(?:{cell}\t)*{needless}(?:\t{cell})*[\r\n]$"), problem)
    if width == 1 or not (merged := matching(r"[\r\n][^\r\n]")).any():
        return
    counts = pc.count_substring(lines, marks.delimiter).to_numpy()
    line_counts = pc.count_substring_regex(lines, r"[^\r\n]+").to_numpy()
    for position in np.flatnonzero(merged & (counts == line_counts * (width - 1))).tolist():
        physical = records.at(position).splitlines()
        rows = [line.decode(errors="replace").split(marks.delimiter) for line in physical if line]
        if _are_rows(rows, width, numeric, marks.delimiter):
            problem = f"a quote joins {len(rows)} lines here, each of which looks like a row."
            raise records.error(position, f"{problem} {_REMEDY}")


def _are_rows(lines: list[list[str]], width: int, numeric: list[int], delimiter: str) -> bool:
    """Whether the lines of one record would each be a row of the table."""
    if any(len(cells) != width for cells in lines):
        return False
    # Text has commas, so that lines can have the width by chance. It has tabs only to indent.
    if not all(cells[0] for cells in lines):
        return False
    if numeric:
        return all(NUMBER.fullmatch(cells[n].strip() or "0") for cells in lines for n in numeric)
    kinds = ({series_of(cell) for cell in column} for column in zip(*lines, strict=True))
    return delimiter == "\t" or any(len(each) == 1 and all(each) for each in kinds)
