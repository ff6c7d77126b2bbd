"""Where a member of an archive lies, and how it is stored."""

from typing import NamedTuple

import numpy as np

from stoker.arrays import Array, Ints
from stoker.errors import DataError
from stoker.storage import limits

STORED, DEFLATE, BZIP2, LZMA = METHODS = 0, 8, 12, 14  # as zip numbers them
ENCRYPTED, BROKEN_LINK = -1, -2
UNKNOWN = -1

_DEFLATE64 = 9  # which Windows uses for large files


class Member(NamedTuple):
    """A file in an archive, where it takes `stored` bytes.

    In a zip, the `start` of its data is `UNKNOWN` until its local `header` has been read. A tar
    has no `crc`.
    """

    start: int
    stored: int
    size: int
    method: int = STORED
    crc: int = UNKNOWN
    header: int = UNKNOWN


START, STORED_SIZE, SIZE, METHOD, CRC, HEADER = range(len(Member._fields))  # columns of a table


class Link(NamedTuple):
    """A member that stands for the file or folder `target` of its archive."""

    target: str


def are_readable(table: Ints) -> Array:
    """Whether each member of a table would pass `check_readable`."""
    is_too_large: Array = limits.is_beyond_limit(table[:, SIZE], table[:, STORED_SIZE])
    return np.isin(table[:, METHOD], METHODS) & ~is_too_large


def check_readable(member: Member, path: str) -> None:
    if member.method == ENCRYPTED:
        message = "this member of the archive is encrypted. Extract it with its password."
    elif member.method == BROKEN_LINK:
        message = "this is a link to what the archive lacks. Archive the file itself."
    elif member.method not in METHODS:
        method = "Deflate64" if member.method == _DEFLATE64 else f"zip's method {member.method}"
        message = f"this member is compressed with {method}. Extract the archive, as with 7-Zip."
    else:
        return limits.check_inflation(member.size, member.stored, path, remedy="extract it")
    raise DataError(message, path)


def damaged(path: str, reason: object) -> DataError:
    message = f"the archive is truncated or damaged ({reason}). Copy or write it again."
    return DataError(message, path)
