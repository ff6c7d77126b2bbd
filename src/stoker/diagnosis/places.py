"""Tells the user's own lines from those of libraries."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

_STOKER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_STOKER, sysconfig.get_path("stdlib") + os.sep, "<frozen", "<built-in", "<thread")


class Line(NamedTuple):
    file: str
    number: int


def is_users(file: str) -> bool:
    return (
        not file.startswith(_LIBRARIES) and "-packages" + os.sep not in file and file != "<string>"
    )


def users_line(places: Sequence[tuple[str, int]]) -> Line | None:
    """The innermost, of places that run from outer to inner."""
    return next((Line(*place) for place in reversed(places) if is_users(place[0])), None)


def caller() -> Line | None:
    frame: Any = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = (
            None
            if frame.f_code.co_filename == _STOKER + os.path.join("diagnosis", "isolation.py")
            else frame.f_back
        )
    return Line(frame.f_code.co_filename, frame.f_lineno) if frame else None


def definition(thing: Any, method: str) -> Line | None:
    with suppress(AttributeError):
        code = inspect.unwrap(getattr(type(thing), method)).__code__
        return Line(code.co_filename, code.co_firstlineno) if is_users(code.co_filename) else None
    return None
