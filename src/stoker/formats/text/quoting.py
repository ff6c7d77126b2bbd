"""Notices when the quotation marks in a CSV file may be plain text.

Many TSV files are written with no quoting. Read with it, a cell that starts with a quotation mark
loses its marks, and swallows the lines after it up to the next one.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.arrays import offsets_of
from stoker.formats.text.records import Marks, Records

REMEDY = "Pass quote=None if quotation marks are plain text, or quote='\"' if they enclose cells."


def doubt(records: Records, marks: Marks, width: int) -> str | None:
    """Check whether records of `width` cells would also form a table without quoting.

    Returns a warning if so, and None otherwise. Raises if quoting has probably merged rows.
    """
    text = records.joined()
    if not (text == ord(marks.quote)).any():
        return None
    offsets = offsets_of(records.ends - records.starts + 1)
    memory = [None, pa.py_buffer(offsets), pa.py_buffer(text)]
    lines = pa.Array.from_buffers(pa.large_binary(), len(records), memory)

    def matching(pattern: str) -> np.ndarray:
        found: np.ndarray = pc.match_substring_regex(lines, pattern).to_numpy(zero_copy_only=False)
        return found

    mark = rf"\x{ord(marks.delimiter):02x}"
    cell = rf'(?:"(?:[^"]|"")*" *|[^"{mark}][^{mark}]*|)'
    malformed = ~matching(rf"^{cell}(?:{mark}{cell})*[\r\n]$")
    merged = matching(r"[\r\n][^\r\n]")
    if not (malformed | merged).any():
        return None
    counts = pc.count_substring(lines, marks.delimiter).to_numpy()
    line_counts = pc.count_substring_regex(lines, r"[^\r\n]+").to_numpy()
    whole = counts == line_counts * (width - 1)  # as many cells as if each line were a row
    # Text has commas, so that lines can be whole by chance. It seldom has tabs, except to indent.
    tabbed = (marks.delimiter == "\t" and width > 1) & ~matching(r"[\r\n]\t")
    lost = whole & merged & (malformed | tabbed)
    if lost.any():
        place = int(lost.argmax())
        message = f"a quote joins {line_counts[place]} lines here, each of which looks like a row."
        raise records.error(place, f"{message} {REMEDY}")
    suspect = (whole & malformed) | (merged & whole.all())
    if not suspect.any():
        return None
    place = int(suspect.argmax())
    effect = f"joins {line_counts[place]} lines into one row" if merged[place] else "is dropped"
    return str(records.error(place, f"a quotation mark here {effect}. {REMEDY}"))
