"""The time that the doctor has for a loader, which each experiment uses up some of."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker.diagnosis.isolation import Result, Trouble, isolated

GRACE = 3.0  # seconds for workers to start


@dataclass
class Visit:
    """`advance` moves a progress bar on by so many percent."""

    loader: Any
    seconds: float
    advance: Callable[[int], object]
    began: float = field(default_factory=time.perf_counter)
    percent: int = 0

    @property
    def left(self) -> float:
        return max(self.began + self.seconds - time.perf_counter(), 0)

    def attempt(
        self, work: Callable[[], Result], patience: float | None = None
    ) -> Result | Trouble:
        """Runs an experiment in isolation. By default it may take all the time that is left."""
        outcome = isolated(work, self.left + GRACE if patience is None else patience)
        percent = int(100 * (1 - self.left / self.seconds))
        self.advance(percent - self.percent)
        self.percent = percent
        return outcome
