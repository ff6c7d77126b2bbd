"""Begins the costly reads of the next lifted batch, so that they overlap the loop's step.

A *rehearsal* interprets the next batch on the loop's thread, only as far as its reads. It computes
and draws nothing. The batch is interpreted anew when it is due, and so sees every change.
"""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from stoker.arrays import ints
from stoker.datasets.lifting.ahead import Work
from stoker.datasets.lifting.batches import call_for, raising_for_warnings
from stoker.datasets.lifting.guessing import Guessing, guess
from stoker.datasets.lifting.images.lifted import draw_together
from stoker.datasets.lifting.readers import Readers
from stoker.datasets.lifting.trace import Trace
from stoker.datasets.lifting.wrappers import portions_of
from stoker.errors import NoFastPath

# A rehearsal is itself work for the loop's thread.
_LEAST_RATIO = 3  # of the work that is moved to the pool, to the price of moving it
_PRICE, _PRICE_PER_FILE = 200, 4  # microseconds, besides half the price of the batch's steps
_QUIET_BATCHES = 16  # without a draw by the loop, after which it is expected to make none
_FIRST_PAUSE = 4  # batches, after a rehearsal whose work was wasted


@dataclass
class Rehearsals:
    """Decides by counts which of an epoch's batches to rehearse.

    With `is_seeded`, each batch starts from a state of the generator that the loop cannot change.
    """

    readers: Readers
    is_seeded: bool
    _steps: float | None = None  # their price, if this batch was lifted
    _has_rehearsed: bool = False
    _pause: int = _FIRST_PAUSE
    _batches_to_skip: int = 0
    _state_left: torch.Tensor | None = None  # of the generator, after the last batch
    _batches_to_watch: int = 0  # until the loop has been quiet for long enough

    def begin_batch(self) -> None:
        """See whether the loop draws, as dropout on a CPU does. Then only decoding is of use."""
        self._steps, self.readers.ahead.work = None, Work()
        if self._state_left is not None and not self._state_left.equal(torch.get_rng_state()):
            self._batches_to_watch = _QUIET_BATCHES
        elif self._batches_to_watch:
            self._batches_to_watch -= 1
        self._state_left = None

    def note_lifted(self, traces: list[Trace]) -> None:
        self._steps = sum(trace.per_batch for trace in traces)

    def end_batch(self) -> bool:
        """Return whether to rehearse the next one, which is taken to be like this one."""
        if self._has_rehearsed and self.readers.ahead.end_batch():
            self._batches_to_skip, self._pause = self._pause, 4 * self._pause
        elif self._has_rehearsed:
            self._pause = max(self._pause - 1, _FIRST_PAUSE)
        elif self._batches_to_skip:
            self._batches_to_skip -= 1
        self._has_rehearsed = False
        if self._steps is None or not (work := self.readers.ahead.work).files:
            return False
        if not self.is_seeded:
            self._state_left = torch.get_rng_state()
        moved = work.reading + (0 if self._batches_to_watch else work.after_draws)
        price = _PRICE + _PRICE_PER_FILE * work.files + self._steps / 2
        return moved >= _LEAST_RATIO * price and not self._batches_to_skip

    def rehearse(self, dataset: Any, rows: list[Any]) -> None:
        ahead = self.readers.ahead
        ahead.is_rehearsing, ahead.foresees_draws = True, not self._batches_to_watch
        self._has_rehearsed = True
        try:
            with suppress(Exception), raising_for_warnings(), ExitStack() as stack:
                self._begin_reads(dataset, rows, stack)
        finally:
            ahead.is_rehearsing = False

    def _begin_reads(self, dataset: Any, rows: list[Any], stack: ExitStack) -> None:
        portions, batches = portions_of(dataset, rows), []
        for portion in portions:
            among = ints(portion.positions) if len(portions) > 1 else None
            semantics = stack.enter_context(Guessing(len(portion.rows), self.readers, among))
            guess(call_for(portion), semantics)
            batches.append(semantics.images.batch)
        with suppress(NoFastPath):
            draw_together(batches)
        for images in (images for batch in batches for images in batch.images):
            if not images.has_successor and not images.is_random:
                with suppress(NoFastPath):
                    images.pixels()
