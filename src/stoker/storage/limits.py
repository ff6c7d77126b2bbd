"""Refuses input that decodes to an absurd size, before it fills the memory or the disk."""

import math
from typing import Any

from stoker.errors import DataError
from stoker.runtime import machine

_RATIO, _ALWAYS_FINE = 1000, 256 * 10**6  # real text and arrays shrink up to some tens of times
_LARGEST_CHUNK, _LARGEST_ARRAY = 1 << 32, 1 << 62  # offsets are counted in int64


def is_beyond_limit(decoded: Any, stored: Any) -> Any:
    """For two sizes, or two arrays of them."""
    return (decoded > _ALWAYS_FINE) & (decoded / _RATIO > stored)


def is_beyond_memory(size: int) -> bool:
    """A small file may rightly describe a vast array, of which only parts can be read."""
    return size > _ALWAYS_FINE and size > machine.total_memory()


def beyond_memory(shape: tuple[int, ...]) -> str:
    """Return the message for a read of that shape."""
    return (
        f"reading the shape {shape} takes more memory than there is. Read fewer rows, or a part of "
        "each with .crop. If the data cannot be so large, the file is damaged: write it again."
    )


def check_shape(
    shape: tuple[int, ...], item: int, path: str, field: str | None, chunk: tuple[int, ...] = ()
) -> None:
    """For an array that is empty, sparse or in chunks, and so may claim any size."""
    if math.prod(filter(None, (*shape, item))) > _LARGEST_ARRAY:
        message = f"the shape {shape} is beyond the limit of 4 EiB. Write the array again."
        raise DataError(message, path, field)
    if math.prod(chunk) * item > _LARGEST_CHUNK:
        message = f"chunks of {chunk} are beyond the limit of 4 GiB."
        raise DataError(f"{message} Write the array again with smaller ones.", path, field)


def check_inflation(
    decoded: int,
    stored: int,
    path: str,
    field: str | None = None,
    remedy: str = "decompress it first, or stream it",
) -> None:
    """For data that must be decoded whole before any row of it can be read."""
    if is_beyond_limit(decoded, stored):
        raise DataError(
            f"it decodes to more than the limit, which is both {_RATIO:,} times its size and "
            f"{_ALWAYS_FINE // 10**6} MB. If that is right, {remedy}.",
            path,
            field,
        )
