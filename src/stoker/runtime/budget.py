"""The one memory budget that caches and read-ahead share."""

import itertools
import weakref

from stoker.runtime import settings

_CACHE_SHARE = 0.875  # the rest is always there for read-ahead

# Single operations on a dict are atomic, so finalizers and forks need no lock here.
_held: dict[int, int] = {}
_tickets = itertools.count()


def free() -> int:
    return max(settings.memory() - sum(_held.copy().values()), 0)


def hold(owner: object, size: int) -> None:
    """Count `size` bytes as used for as long as `owner` lives."""
    ticket = next(_tickets)
    _held[ticket] = size
    weakref.finalize(owner, _held.pop, ticket).atexit = False


def admit(owner: object, size: int) -> bool:
    """Hold `size` bytes for a cache if they fit."""
    ticket = next(_tickets)
    _held[ticket] = size  # first, so that two threads cannot both be given the last room
    try:
        fits = sum(_held.copy().values()) <= settings.memory() * _CACHE_SHARE
        if fits:
            hold(owner, size)
        return fits
    finally:
        del _held[ticket]


def fits(size: int) -> bool:
    """Whether `admit` would agree now."""
    return size <= free() - settings.memory() * (1 - _CACHE_SHARE)
