"""Tells the user what is worth knowing but is no error, through the logger "stoker"."""

import functools
import itertools
import logging
from collections.abc import Iterator

from stoker.errors import printable

log = logging.getLogger("stoker")


def _escape(record: logging.LogRecord) -> bool:
    """Notices quote names and values from files, which may hold a terminal's control codes."""
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_escape)


@functools.lru_cache(4096)
def _times_asked(message: str) -> Iterator[int]:
    return itertools.count()


def notice(message: str) -> None:
    """Logs a message once, however often and on however many threads its cause is met."""
    if not next(_times_asked(message)):
        log.warning("%s", message)


class Notices:
    """Remembers what one loader has told its user, so that later epochs do not say it again."""

    def __init__(self, *known: str) -> None:
        self._subjects = set(known)

    def __contains__(self, subject: str) -> bool:
        return subject in self._subjects

    def is_new(self, subject: str) -> bool:
        """Return True the first time that it is asked about a subject."""
        is_new = subject not in self._subjects
        self._subjects.add(subject)
        return is_new
