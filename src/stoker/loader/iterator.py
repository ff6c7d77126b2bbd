"""The iterator of a loader: starts an epoch, counts its batches, and stops it."""

import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NoReturn, Self

from stoker.loader.checkpoints import Checkpointer
from stoker.loader.epoch import EpochState
from stoker.loader.jobs import Failure
from stoker.loader.stats import Meter

# Begins an epoch and gives its batches. What must be stopped at its end goes on the stack.
StartEpoch = Callable[[ExitStack], tuple[EpochState, Iterator[Any]]]


class LoaderIterator(Iterator[Any]):
    """Iterates over the batches of one epoch.

    Its threads and workers hold no reference to it, so dropping it runs the finalizer that stops
    them.
    """

    def __init__(
        self, loader: Sized, start: StartEpoch, checkpointer: Checkpointer, meter: Meter
    ) -> None:
        self._loader, self._start_epoch = loader, start
        self._checkpointer, self._meter = checkpointer, meter
        self._stack = ExitStack()
        self._stop = weakref.finalize(self, self._stack.close)
        self._batches: Iterator[Any] | None = None
        self._interrupted = False
        self._returned_at = perf_counter()  # when the user's loop last had control back
        self._rows = 0
        self.successor: LoaderIterator | None = None  # the one that took over persistent workers

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled: use state_dict()")

    def __next__(self) -> Any:
        if self.successor is not None:
            return next(self.successor)
        if self._interrupted:
            raise RuntimeError("this iterator was interrupted. Call iter(loader) for a new one.")
        began = perf_counter()
        try:
            batch = next(self._batches or self._start())
        except StopIteration:
            self._end()
            raise
        except BaseException:  # a generator that has raised would seem to have ended normally
            self._interrupted = True
            self.close()
            raise
        self._count_batch(began)
        if isinstance(batch, Failure):
            try:
                raise batch.error
            finally:
                del batch, self  # the traceback must not keep this iterator's threads alive
        return batch

    def start_now(self) -> None:
        """Begins the epoch at `iter()`, as PyTorch does, and not at the first batch."""
        self._start()
        now = perf_counter()
        self._meter.waiting += now - self._returned_at
        self._returned_at = now

    def close(self) -> None:
        """Stops the epoch's threads and workers. The iterator then yields nothing more."""
        self._batches = iter(())
        self._stop()

    def _start(self) -> Iterator[Any]:
        self._epoch, self._batches = self._start_epoch(self._stack)
        self._batches_ahead = self._epoch.config.batches_ahead
        return self._batches

    def _count_batch(self, began: float) -> None:
        epoch, meter = self._epoch, self._meter
        epoch.delivered += 1
        if self._checkpointer.counter.running is not epoch:
            self._checkpointer.make_current(epoch)
        if epoch.schedule is not None:
            epoch.schedule.note_requested(epoch.delivered + self._batches_ahead)
        rows, now = epoch.rows_delivered(), perf_counter()
        meter.batches += 1
        meter.rows += rows - self._rows
        meter.working += began - self._returned_at
        meter.waiting += now - began
        self._rows, self._returned_at = rows, now

    def _end(self) -> None:
        epoch = self._epoch
        if not epoch.ended and epoch.schedule is not None:
            # PyTorch asks the sampler once more, to find that it has run out.
            epoch.schedule.note_requested(epoch.delivered + 1 + self._batches_ahead)
        epoch.ended = True
        self.close()
