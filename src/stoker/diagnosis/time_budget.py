"""Keeps the doctor's experiments within the time that it has for a loader."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker.diagnosis.isolation import ExperimentFailure, Result, isolated

WORKER_START_SECONDS = 3.0  # allowed on top of the time for an experiment


@dataclass
class TimeBudget:
    """Runs the experiments on one loader, and tracks how many of its `seconds` are left.

    `advance` moves a progress bar on by so many percent.
    """

    loader: Any
    seconds: float
    advance: Callable[[int], object]
    began: float = field(default_factory=time.perf_counter)
    percent: int = 0

    @property
    def left(self) -> float:
        return max(self.began + self.seconds - time.perf_counter(), 0)

    def attempt(
        self, work: Callable[[], Result], timeout: float | None = None
    ) -> Result | ExperimentFailure:
        """Runs an experiment in isolation. By default it may take all the time that is left."""
        outcome = isolated(work, self.left + WORKER_START_SECONDS if timeout is None else timeout)
        percent = int(100 * (1 - self.left / self.seconds))
        self.advance(percent - self.percent)
        self.percent = percent
        return outcome
