"""Whether a cell looks like the name of a column, or like the cells below it."""

import re

from stoker.formats.text.csv.sample import MISSING, Row, is_numeric, is_word, present_cells

_NAME = re.compile(r"[^\W\d]\w*([ .-]\w+)?")
_WORD = re.compile(r"[A-Z][a-z]+|[A-Z]+|[^\W\d_]+")
_USUAL_WORDS = frozenset(
    """
    abstract address annotation answer author body brand caption category city class code col color
    colour column comment completion content context country date description document domain email
    entity feature field file filename filepath first folder gender gene genre group head hypothesis
    id image img index input instruction item key kind label lang language last lemma location mask
    message name note output path premise product prompt query question region relation response
    review sample sentence sentiment sequence sex smiles source speaker species split src state
    status subject summary tag target term text tgt time timestamp title token topic town transcript
    translation tweet type url user username value word year
    en english de german es spanish fr french zh chinese
    ciudad land nachname naam nom nombre nome ort pays país prénom stadt ville vorname
    город имя 名前 名称 姓名 이름
    """.split()  # noqa: SIM905
)
_EXTENSION = re.compile(r"\.[A-Za-z]\w{1,3}$")
_PATH = re.compile(rf".*{_EXTENSION.pattern}|\S*[^\W\d][/\\]\S+")
_SENTENCE = re.compile(r"\S+ .*[.!?]|(\S+ +){4}.*", re.DOTALL)

Column = tuple[str, list[str]]  # a cell, and those below it that are not missing


def columns_under(first: Row, rest: list[Row]) -> list[Column]:
    return [(cell.strip(), present_cells(rest, n)) for n, cell in enumerate(first)]


def is_surely_header(first: Row, rest: list[Row]) -> bool:
    """Whether a row has a word above numbers, or mostly names that columns often have."""
    return has_word_above_numbers(first, rest) or 2 * sum(map(is_usual_name, first)) > len(first)


def has_word_above_numbers(first: Row, rest: list[Row]) -> bool:
    """A dash or some dots stand for a missing number, and are no word."""
    return any(
        is_word(cell) and cell.strip(" .-\N{EN DASH}") and is_numeric(rest, n)
        for n, cell in enumerate(first)
    )


def is_usual_name(cell: str) -> bool:
    """Whether a cell is like "label", "userId" or "file_names"."""
    if not _NAME.fullmatch(cell := cell.strip()) or not (words := _WORD.findall(cell)):
        return False
    last = words[-1].lower()
    return last in _USUAL_WORDS or last.removesuffix("s") in _USUAL_WORDS


def could_be_name(cell: str) -> bool:
    return bool(_NAME.fullmatch(cell)) and not _EXTENSION.search(cell)


def is_odd_name(head: str, cells: list[str]) -> bool:
    """Whether a cell could be a name, and is made unlike nearly all of those below it."""
    if " " in head and len(cells) >= 100 and not any(" " in cell for cell in cells):
        return True
    if not could_be_name(head) or head.lower() in MISSING:
        return False
    if " " in head and len(cells) < 20 and all(map(could_be_name, cells)):  # New York, Oslo, Rome
        return False
    return 10 * list(map(_pattern, cells)).count(_pattern(head)) < len(cells)


def _pattern(cell: str) -> str:
    """The kinds of characters in a cell: "Img_07.png" and "Cat_1.jpg" both give "Aa_0.a"."""
    kinds = "".join(
        "0" if c.isdigit() else "A" if c.isupper() else "a" if c.isalpha() else c for c in cell[:40]
    )
    return re.sub(r"(.)\1+", r"\1", kinds)


def series_of(cell: str) -> str:
    """What a cell shares with others of its column, and no name of a column does, or "".

    That holds for files of one type, URLs, addresses, booleans, hashes, and dates or ids that
    differ only in their digits.
    """
    if cell.lower() in ("true", "false"):
        return "boolean"
    if "://" in cell:
        return "URL"
    if re.fullmatch(r"\S+@\S+\.\w+", cell):
        return "address"
    if extension := _EXTENSION.search(cell):
        return extension[0].lower()
    if re.fullmatch(r"[\da-fA-F-]{8,}", cell):
        return f"{len(cell)} hex digits"
    pattern = re.sub(r"\d+", "0", cell)
    return pattern if "0" in pattern else ""


def is_of_a_series(head: str, cells: list[str]) -> bool:
    """Whether a cell is of one series with most of those below it."""
    if not cells or not (series := series_of(head)):
        return False
    return 2 * sum(series_of(cell) == series for cell in cells) >= len(cells)


def breaks_a_series(head: str, cells: list[str]) -> bool:
    """Whether the cells below are all of one series, and this one is of none like it."""
    series = set(map(series_of, cells))
    is_one = len(series) == 1 and not series & {"", series_of(head)}
    return is_one and not is_among_paths(head, cells)


def is_like_data(head: str, cells: list[str]) -> bool:
    return head in cells or is_of_a_series(head, cells) or is_among_sentences(head, cells)


def is_among_files_of_its_type(head: str, cells: list[str]) -> bool:
    return series_of(head).startswith(".") and is_of_a_series(head, cells)


def is_among_paths(head: str, cells: list[str]) -> bool:
    return _is_among(_PATH, head, cells)


def is_among_sentences(head: str, cells: list[str]) -> bool:
    return _is_among(_SENTENCE, head, cells)


def _is_among(kind: re.Pattern[str], head: str, cells: list[str]) -> bool:
    if not cells or not kind.fullmatch(head):
        return False
    return 2 * sum(bool(kind.fullmatch(cell)) for cell in cells) >= len(cells)
