"""The exceptions that all layers share, and helpers for their messages."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

# What `storage.remote.urls` puts before a URL: its catalog, and the mark and number of its query.
TAG = re.compile(r"stoker-([0-9a-f]{16})(?:-([0-9a-f]{24}(?:\.(\d+))?))?::")

REPLACE_IT = "Replace or remove it, or pass on_error='replace' to the loader."


class DataError(Exception):
    """Data cannot be read as asked. The message says what is wrong and what to do.

    `path`, `field` and `row` say where, and are `None` if they do not apply. `row` counts from the
    start of the file or group, from 0. In text, `line` counts from 1.
    """

    def __init__(
        self,
        message: str,
        path: str | None = None,
        field: str | None = None,
        row: int | None = None,
        line: int | None = None,
    ) -> None:
        super().__init__(message)
        self.path, self.field, self.row, self.line = path and shown(path), field, row, line
        self.tagged_path = path  # by which Stoker itself can open the file

    def __str__(self) -> str:
        where = [] if self.path is None else [self.path]
        if self.line is not None or self.row is not None:
            where.append(f"row {self.row}" if self.line is None else f"line {self.line}")
        where += [] if self.field is None else [f"field {self.field!r}"]
        return printable(f"{', '.join(where)}: {self.args[0]}" if where else str(self.args[0]))


class Outage(DataError):
    """A store has not answered in time. That says nothing of the data, nor of whether it exists."""


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Suppress the `DataError` of what is missing or forbidden, which an `Outage` is not."""
    try:
        yield
    except Outage:
        raise
    except DataError:
        pass


class BadItem(Exception):
    """The value at `position` of a batch is at fault, such as an image that cannot be decoded.

    The message says why and what to do. The step that knows its file and row makes a `DataError`.
    """

    def __init__(self, message: str, position: int = 0) -> None:
        super().__init__(message)
        self.position = position


class NoFastPath(Exception):
    """A fast path does not apply, so the library or the user's own code must do the work.

    It never reaches the user, except that `explain()` quotes its message, which says why.
    """

    where = ""  # the file and line, if the reason lies in the user's code


def listing(items: Iterable[object], most: int = 30) -> str:
    """Items for a message, cut short if there are many."""
    shown = [str(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most] + ["..."] * (len(shown) > most)) or "none"


def no_such_field(name: str, known: Iterable[str], path: str | None = None) -> DataError:
    known = list(known)
    close = difflib.get_close_matches(str(name), known, 1)
    remedy = f"Did you mean {close[0]!r}?" if close else "Use one of those."
    message = f"no such field. The fields are: {listing(map(repr, known))}. {remedy}"
    return DataError(message, path, name)


def shown(path: str) -> str:
    """Return a path as users know it. URLs that differ only in their query end in "#2", "#3"..."""
    if not (tag := TAG.match(str(path))):
        return path
    return path[tag.end() :] + (f"#{tag[3]}" if tag[3] else "")


def printable(text: str) -> str:
    """One line in which names from files or code cannot send control codes to a terminal."""
    if (text := TAG.sub("", text)).isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
