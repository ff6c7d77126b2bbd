"""The iterator of a loader: starts a pass, counts its batches, and stops it."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from time import perf_counter
from typing import TYPE_CHECKING, Any, NoReturn, Self

from stoker.loader.jobs import Failure
from stoker.loader.starting import start_batches

if TYPE_CHECKING:
    from stoker.loader.loader import DataLoader


class Pass(Iterator[Any]):
    """One epoch. Nothing that works for it refers back to it, so dropping it stops that work."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._loader = loader
        self._meter = loader._meter
        self._clock = loader._bookmark.clock
        self._stack = ExitStack()
        self._stop = weakref.finalize(self, self._stack.close)
        self._batches: Iterator[Any] | None = None
        self._broken = False
        self._returned = perf_counter()  # when the user's loop last had control back
        self._rows = 0
        self.successor: Pass | None = None  # the pass that took over the persistent workers
        # With a seed or a state the first batch fixes the epoch, since Lightning sets it late.
        if loader._seed is None and loader._bookmark.saved is None:
            self._start()
            self._meter.waiting += perf_counter() - self._returned
            self._returned = perf_counter()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled: use state_dict()")

    def __next__(self) -> Any:
        if self.successor is not None:
            return next(self.successor)
        if self._broken:
            raise RuntimeError("this iterator was interrupted. Call iter(loader) for a new one.")
        began = perf_counter()
        try:
            batch = next(self._batches or self._start())
        except StopIteration:
            self._end()
            raise
        except BaseException:
            self._broken = True
            self.close()
            raise

        progress = self._progress
        progress.handed += 1
        if self._clock.current is not progress:
            self._retake_clock()
        if (schedule := progress.schedule) is None:
            rows = progress.handed * (self._loader.batch_size or 1)
        else:
            schedule.pulled(progress.handed + self._depth)
            rows = schedule.rows(progress.handed)

        meter, now = self._meter, perf_counter()
        meter.batches += 1
        meter.rows += rows - self._rows
        meter.working += began - self._returned
        meter.waiting += now - began
        self._rows = rows
        self._returned = now

        if isinstance(batch, Failure):
            try:
                raise batch.error
            finally:
                del batch, self  # the traceback must not keep this iterator's threads alive
        return batch

    def close(self) -> None:
        self._batches = iter(())
        self._stop()

    def _start(self) -> Iterator[Any]:
        loader = self._loader
        self._progress = loader._bookmark.begin(loader)
        workers = loader._workers()
        self._depth = workers.depth
        self._batches = start_batches(loader, self._progress, workers, self._stack)
        return self._batches

    def _retake_clock(self) -> None:
        """After `set_epoch` or another iterator, make this the pass whose place is saved."""
        self._clock.current = self._progress
        if self._clock.epoch == self._progress.epoch:
            self._clock.epoch += 1

    def _end(self) -> None:
        progress = self._progress
        if not progress.ended and progress.schedule is not None:
            progress.schedule.pulled(progress.handed + 1 + self._depth)
        progress.ended = True
        self.close()
