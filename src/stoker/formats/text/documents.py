"""Rewrites JSON that is not a record a line as JSON Lines: arrays, indented objects and members."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import numpy as np

from stoker import kernels
from stoker.errors import DataError, listing

_BLANK = rb"(?:\xef\xbb\xbf|\s)*"
_ARRAY, _INDENTED = re.compile(_BLANK + rb"\["), re.compile(_BLANK + rb"\{(?:.*[\[{,])?\s*?\n")
_MEMBER = re.compile(rb'[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_SPACE, _EMPTY = re.compile(_BLANK), re.compile(rb"\{\s*(?=\})")
_PIECE = 1 << 20


def is_blank(piece: bytes) -> bool:
    return _SPACE.fullmatch(piece) is not None


def has_other_lines(start: bytes) -> bool:
    """Whether text that starts like this is an array, or has objects that take several lines."""
    return bool(_ARRAY.match(start) or _INDENTED.match(start))


def as_lines(pieces: Iterator[bytes], path: str) -> Iterator[bytearray]:
    """Yield text with a line for each item of an array, or else for each object."""
    first = next(pieces)
    rewrite = kernels.text.lines.unwrap if _ARRAY.match(first) else kernels.text.lines.join_lines
    # `state` is the nesting depth, and whether the text so far ends in a string or an escape.
    state = np.zeros(3, np.int64)
    for text in map(bytearray, chain([first], pieces)):
        rewrite(np.frombuffer(text, np.uint8), state)
        yield text
    if state.any():
        raise DataError("a bracket never closes, so the file is truncated. Copy it again.", path)


def under_key(pieces: Iterable[bytes], group: str, path: str) -> Iterator[bytearray]:
    """Yield a line for each record in the list that each document has at `group`, such as "a/b".

    The text is held whole, but nothing outside that list is parsed.
    """
    text, at = b"".join(pieces), 0
    while (at := _skip_space(text, at)) < len(text):
        members, at = _members(text, at, path)
        *outer, last = [group] if group in members else group.strip("/").split("/")
        for key in outer:
            members, _ = _members(text, _find(members, key, path).start, path)
        value = _find(members, last, path)
        if text[value.start] != ord("["):
            found = text[value][:60]
            raise DataError(
                f"expected a list under {group!r}, found {found!r}. Correct group=.", path
            )
        starts = range(value.start, value.stop, _PIECE)
        yield from as_lines((text[n : min(n + _PIECE, value.stop)] for n in starts), path)


def _skip_space(text: bytes, at: int) -> int:
    return match.end() if (match := _SPACE.match(text, at)) else at


def _members(text: bytes, at: int, path: str) -> tuple[dict[str, slice], int]:
    """Return where each value of the object at `at` lies, and where the object ends."""
    if text[at] != ord("{"):
        message = f"expected an object with keys for group=, found {text[at : at + 60]!r}."
        raise DataError(f"{message} Correct group=, or leave it out.", path)
    members, array = {}, np.frombuffer(text, np.uint8)
    at = empty.end() if (empty := _EMPTY.match(text, at)) else at
    with suppress(ValueError):
        while member := _MEMBER.match(text, at):
            at = kernels.text.lines.value_end(array, member.end())
            members[json.loads(member[1])] = slice(member.end(), at)
    if text[at : at + 1] != b"}":
        message = "the JSON is truncated or damaged by here. Copy or write it again."
        raise DataError(message, path, line=text.count(b"\n", 0, at) + 1)
    return members, at + 1


def _find(members: dict[str, slice], key: str, path: str) -> slice:
    if key not in members:
        message = f"there is no key {key!r}. The keys there are: {listing(map(repr, members))}."
        raise DataError(f"{message} Correct group=.", path)
    return members[key]
