"""Refuses input that decodes to an absurd size, before it fills the memory or the disk."""

from stoker.errors import DataError

_RATIO, _ALWAYS_FINE = 1000, 256 * 10**6  # real text and arrays shrink up to some tens of times


def check_inflation(decoded: int, stored: int, path: str, field: str | None = None) -> None:
    """For data that must be decoded whole before any row of it can be read."""
    if decoded > max(_RATIO * stored, _ALWAYS_FINE):
        raise DataError(
            f"it decodes to more than the limit, which is both {_RATIO:,} times its size and "
            f"{_ALWAYS_FINE // 10**6} MB. If that is right, decompress it first, or stream it.",
            path,
            field,
        )
