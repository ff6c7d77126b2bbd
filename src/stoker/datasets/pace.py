"""Tells whether the training loop has a step of its own, which reading ahead could overlap.

A loop that only drains its loader gains little from threads, which then cost it up to twice the
CPU time by passing the GIL to and fro. This is the one choice of a way that goes by the clock.
It compares two of the loop's own times, which the machine's load stretches alike.
"""

import time

_LEAST_SHARE = 1 / 4  # of the time that loading takes


class Pace:
    """Serves one loader. Once a step has been seen, it is taken to stay."""

    def __init__(self) -> None:
        self.has_step = False
        self._began = self._ended = 0.0
        self._slow_steps = 0

    def begin_batch(self) -> None:
        now = time.perf_counter()
        if self._ended:
            is_slow = now - self._ended >= _LEAST_SHARE * (self._ended - self._began)
            self._slow_steps = self._slow_steps + 1 if is_slow else 0
            self.has_step |= self._slow_steps >= 2  # one may be a hiccup
        self._began = now

    def end_batch(self) -> None:
        self._ended = time.perf_counter()
