"""Refuses input that decodes to an absurd size, before it fills the memory or the disk."""

from typing import Any

from stoker.errors import DataError

_RATIO, _ALWAYS_FINE = 1000, 256 * 10**6  # real text and arrays shrink up to some tens of times


def is_beyond_limit(decoded: Any, stored: Any) -> Any:
    """For two sizes, or two arrays of them."""
    return (decoded > _ALWAYS_FINE) & (decoded / _RATIO > stored)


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
