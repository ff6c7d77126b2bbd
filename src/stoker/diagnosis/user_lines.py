"""Finds the user's own lines of code in stacks and tracebacks, among those of libraries."""

import inspect
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from stoker.usercode.libraries import is_library_file

_ISOLATION = os.path.join(os.path.dirname(__file__), "isolation.py")


class Line(NamedTuple):
    file: str
    number: int


def innermost(stack: Sequence[tuple[str, int]]) -> Line | None:
    """The last of the user's lines in a stack that runs from outer to inner."""
    return next((Line(file, number) for file, number in reversed(stack) if is_users(file)), None)


def raised_at(error: BaseException) -> Line | None:
    """The last of the user's lines in the error's traceback."""
    stack = traceback.extract_tb(error.__traceback__)
    return innermost([(frame.filename, frame.lineno or 0) for frame in stack])


def leading_to(frame: FrameType | None) -> Line | None:
    """The user's line that led to a frame. An isolated experiment's own caller does not count."""
    while frame and (file := frame.f_code.co_filename) != _ISOLATION:
        if is_users(file):
            return Line(file, frame.f_lineno or 0)
        frame = frame.f_back
    return None


def caller() -> Line | None:
    """The user's line that led to this call."""
    return leading_to(sys._getframe(1))


def definition(thing: Any, method: str) -> Line | None:
    """Where the method is defined, if the user wrote it."""
    with suppress(AttributeError):
        code = inspect.unwrap(getattr(type(thing), method)).__code__
        if is_users(code.co_filename):
            return Line(code.co_filename, code.co_firstlineno)
    return None


def is_users(file: str) -> bool:
    return not is_library_file(file) and file != "<string>"  # as a dataclass's methods have
