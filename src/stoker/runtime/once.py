"""Lazy values and one-time work that are safe across threads and forks.

A fork copies every lock in its present state, but only the thread that forked. A lock that another
thread held would stay locked for ever in the child. So these classes keep their locks in a dict by
process id: a child keeps the finished results, makes new locks, and redoes any work that was under
way. `dict.setdefault` is atomic, so threads that race to make a lock get the same.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from stoker.arrays import Array, Ints, distinct

Value = TypeVar("Value")


class PerProcess(Generic[Value]):
    """Gives each process a value of its own, such as a lock."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make, self._values = make, dict[int, Value]()

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)

    def get(self) -> Value:
        if (process := os.getpid()) not in self._values:
            self._values.setdefault(process, self._make())
        return self._values[process]


class Once(Generic[Value]):
    """Holds a value that is made on first use. A pickled copy starts empty."""

    def __init__(self) -> None:
        self._made: list[Value] = []
        self._lock = PerProcess(threading.RLock)

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, ()

    def get(self, make: Callable[[], Value]) -> Value:
        """Return the value, calling `make` if there is none yet.

        Other threads wait for that call. If it raises, nothing is stored and the next caller tries.
        """
        # Checked twice: without the lock for speed, and with it since another thread may have made
        # the value while this one waited.
        if not self._made:
            with self._lock.get():
                if not self._made:
                    self._made.append(make())
        return self._made[0]

    def peek(self) -> Value | None:
        """Return the value if it has been made, and else None, without waiting."""
        return self._made[0] if self._made else None


class WorkClaims:
    """Shares numbered pieces of work between threads, so that each piece is done once.

    A piece is free, claimed or done. A thread claims free pieces under the lock, works on them
    without it, marks them done and wakes the waiting threads. If the work raises, its pieces become
    free again. A thread waits only while it holds no claim from this call, so two threads cannot
    wait for each other.

    `done` is set only after the work has finished, so it can be read without the lock. Claims
    belong to one process: in a forked child, every piece that is not done is free.
    """

    def __init__(self, count: int) -> None:
        self.done = np.zeros(count, bool)
        self._claims: dict[int, tuple[threading.Condition, Array]] = {}  # by process

    def do(self, pieces: Ints, work: Callable[[Ints], object], *, wait: bool) -> None:
        """Call `work` on the pieces that are free. With `wait`, return only when all are done."""
        if (process := os.getpid()) not in self._claims:
            self._claims.setdefault(process, (threading.Condition(), np.zeros_like(self.done)))
        changed, claimed = self._claims[process]
        while len(pieces := pieces[~self.done[pieces]]):
            # Claiming is inside the `try`, so that a KeyboardInterrupt cannot leave a claim behind.
            mine = pieces[:0]
            try:
                with changed:
                    mine = distinct(pieces[~claimed[pieces]])
                    claimed[mine] = True
                    # `done` is checked again under the lock. The owner may have finished and
                    # notified since the loop's test, and that wake-up would be missed.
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
