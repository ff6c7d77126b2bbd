"""What a command hands back to `main`: a result to print, or a mistake to report."""

from dataclasses import dataclass
from typing import Any


class UsageError(Exception):
    """An error of the user's, which is reported without a traceback."""


@dataclass(frozen=True)
class Outcome:
    """A command's result as values for JSON and as lines of text, and its exit code."""

    values: Any
    lines: list[str]
    status: int = 0


def capitalized(text: str) -> str:
    """Capitalises the first letter and, unlike `str.capitalize`, leaves the others as they are."""
    return text[:1].upper() + text[1:]
