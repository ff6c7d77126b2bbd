"""Tables whose columns are aligned with runs of white space, as `np.loadtxt` reads them."""

import re
from collections.abc import Iterable, Iterator

from stoker.formats.text.records import LONGEST_LINE

DELIMITER = r"\s+"  # as pandas spells it

_CELL = re.compile(rb'"[^"]*"(?!\S)|\S+')
_NUMBER = re.compile(rb"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)|\?|NA")
_SAMPLE_ROWS = 500


def looks_aligned(sample: bytes, skip: int) -> bool:
    """Whether all lines have one number of cells between white space, and most are numbers.

    Single spaces or tabs between numbers alone are an ordinary delimiter, and so do not count.
    """
    whole_lines = sample.removeprefix(b"\xef\xbb\xbf").split(b"\n")[:-1]
    lines = [line.rstrip(b"\r") for line in whole_lines if line.strip()][skip : skip + _SAMPLE_ROWS]
    has_comments = any(line.lstrip().startswith(b"#") for line in lines)
    lines = [line for line in lines if not line.lstrip().startswith(b"#")]
    rows = list(map(_CELL.findall, lines))
    if len(rows) < 2 or len(set(map(len, rows))) > 1 or len(rows[0]) < 2:
        return False
    numeric = [all(map(_NUMBER.fullmatch, column)) for column in zip(*rows[1:], strict=True)]
    has_tabs = all(len(line.split(b"\t")) == len(numeric) for line in lines)
    has_runs = any(line != b" ".join(row) for line, row in zip(lines, rows, strict=True))
    if has_tabs or any(mark in lines[0] for mark in b",;|"):
        return False
    if has_runs:
        return 2 * sum(numeric) > len(numeric)
    has_header = not all(map(_NUMBER.fullmatch, rows[0]))
    return all(numeric) and (has_header or has_comments)


class Tabulated:
    """The pieces of an aligned table, with one tab between cells. Comments become blank lines."""

    changed = True

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = pieces

    def __iter__(self) -> Iterator[bytes]:
        rest = b""
        for piece in self._pieces:
            *lines, rest = (rest + piece).split(b"\n")
            yield b"".join(map(_tabulated, lines))
            if len(rest) > LONGEST_LINE:  # which the next stage reports
                break
        yield _tabulated(rest)


def _tabulated(line: bytes) -> bytes:
    cells = _CELL.findall(line.removeprefix(b"\xef\xbb\xbf"))
    return b"\n" if cells and cells[0].startswith(b"#") else b"\t".join(cells) + b"\n"
