"""Keeps a decoded column in memory: HDF5 chunks, row groups, parsed text or an inflated array.

A column is kept whole or not at all, and nothing is evicted. Under a true shuffle each chunk is
as likely to come next as any other, so keeping some saves little, and takes the room that
read-ahead needs to decode the rest just a few times an epoch.

A column first reserves its estimated size. Each chunk is then measured, and if the column turns
out larger than the budget allows, it is dropped for good.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from stoker.runtime import budget
from stoker.runtime.once import Once, PerProcess

Column = TypeVar("Column")

_NEVER = 1 << 62  # bytes that no budget has


@dataclass
class _Room(Generic[Column]):
    reservation: budget.Reservation
    measured: int = 0
    column: Once[Column] = field(default_factory=Once)


class Kept(Generic[Column]):
    """Holds one column of about `size` bytes, if that is `allowed` and the budget has room."""

    def __init__(self, size: int, allowed: bool = True) -> None:
        self.size = size
        self._allowed = allowed
        self._room: _Room[Column] | None = None
        self._lock = PerProcess(threading.RLock)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled copy, as for a worker, starts empty."""
        return Kept, (self.size, self._allowed)

    def lacking(self) -> int:
        """Return the bytes that the budget must still grant to keep it, or `_NEVER`."""
        if self._room is not None:
            return 0
        return self.size if self._allowed else _NEVER

    def would_fit(self) -> bool:
        """Return whether the column is kept or could be, without reserving anything."""
        return budget.fits(self.lacking())

    def reserve(self) -> bool:
        """Take the column's bytes from the budget if they fit. Return whether it is kept."""
        if self._room is None and self._allowed:
            with self._lock.get():
                reservation = budget.Reservation()
                if self._room is None and self._allowed and reservation.grow(self.size):
                    self._room = _Room(reservation)
        return self._room is not None

    def get(self, make: Callable[[], Column]) -> Column | None:
        """Return the column, which is made on first use, or None if it is not kept."""
        self.reserve()
        room = self._room
        return None if room is None else room.column.get(make)

    def peek(self) -> Column | None:
        """Return the column if it has been made, without reserving or waiting."""
        room = self._room
        return None if room is None else room.column.peek()

    def count(self, size: int) -> None:
        """Add to the column's measured bytes, and drop it if they no longer fit."""
        with self._lock.get():
            if (room := self._room) is None:
                return
            room.measured += size
            self.size = max(self.size, room.measured)
            if not room.reservation.grow(max(room.measured - room.reservation.size, 0)):
                self._allowed = False
                self._room = None
