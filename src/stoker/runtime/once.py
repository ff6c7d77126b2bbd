"""Work that is done once, whichever threads need it, in a way that survives forks and pickling."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from stoker.arrays import Array, Ints, distinct

Value = TypeVar("Value")


class Once(Generic[Value]):
    """A value that is made on first use. A pickled copy makes its own."""

    def __init__(self) -> None:
        self._made: list[Value] = []
        self._locks: dict[int, threading.RLock] = {}  # by process: a fork may copy a held lock

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, ()

    def get(self, make: Callable[[], Value]) -> Value:
        if not self._made:
            with self._locks.setdefault(os.getpid(), threading.RLock()):
                if not self._made:
                    self._made.append(make())
        return self._made[0]

    def peek(self) -> Value | None:
        return self._made[0] if self._made else None


class WorkClaims:
    """Numbered pieces of work, of which each is done by the first thread that needs it."""

    def __init__(self, count: int) -> None:
        self.done = np.zeros(count, bool)
        self._claims: dict[int, tuple[threading.Condition, Array]] = {}  # by process

    def do(self, pieces: Ints, work: Callable[[Ints], object], *, wait: bool) -> None:
        """Do the pieces that nobody has begun. With `wait`, return only when all are done."""
        if (process := os.getpid()) not in self._claims:
            self._claims.setdefault(process, (threading.Condition(), np.zeros_like(self.done)))
        changed, claimed = self._claims[process]
        while len(pieces := pieces[~self.done[pieces]]):
            mine = pieces[:0]
            try:
                with changed:
                    mine = distinct(pieces[~claimed[pieces]])
                    claimed[mine] = True
                    if wait and not len(mine) and not self.done[pieces].all():
                        changed.wait()
                if len(mine):
                    work(mine)
                    self.done[mine] = True
            finally:
                if len(mine):  # after a failure, a waiting thread takes them over and fails in turn
                    with changed:
                        claimed[mine] = self.done[mine]
                        changed.notify_all()
            if not wait:
                return
