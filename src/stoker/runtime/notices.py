"""Tells the user what is worth knowing but is no error, through the logger "stoker"."""

import functools
import logging

from stoker.errors import printable

log = logging.getLogger("stoker")


def _escape(record: logging.LogRecord) -> bool:
    """Notices quote names and values from files, which may hold a terminal's control codes."""
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_escape)


@functools.lru_cache(4096)
def notice(message: str) -> None:
    """Logs a message once, however often the file that it is about is read."""
    log.warning("%s", message)
