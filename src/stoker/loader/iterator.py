"""The iterator of a loader: starts an epoch, hands out and counts its batches, and stops it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NoReturn, Protocol, Self

from stoker.datasets.fetcher import Failure
from stoker.loader.state.checkpoints import Checkpointer
from stoker.loader.state.epoch import Epoch
from stoker.loader.stats import Meter


class Loader(Protocol):
    """What an iterator needs of its loader."""

    _checkpointer: Checkpointer
    _meter: Meter

    def __len__(self) -> int: ...

    def _begin_epoch(self) -> Epoch: ...

    def _start_batches(self, epoch: Epoch, stack: ExitStack) -> Iterator[Any]: ...


class LoaderIterator(Iterator[Any]):
    """Iterates over the batches of one epoch.

    Its threads and workers hold no reference to it, so dropping it stops them.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._stack = ExitStack()
        self._batches: Iterator[Any] | None = None
        self._is_closed = self._is_interrupted = False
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
        if self._is_interrupted:
            raise RuntimeError("this iterator was interrupted. Call iter(loader) for a new one.")
        if self._is_closed:
            raise StopIteration
        began = perf_counter()
        try:
            batch = next(self._prepare_next())
        except StopIteration:
            self._epoch.has_ended = True
            self.close()
            raise
        except BaseException:  # a generator that has raised would seem to have ended normally
            self._is_interrupted = True
            self.close()
            raise
        if not isinstance(batch, Failure):
            self._count_batch(began)
            return batch
        if batch.is_batch:
            self._count_batch(began)
        try:
            raise batch.error
        finally:
            del batch, self  # the traceback must not keep this iterator's threads alive

    def start_now(self) -> None:
        """Begin the epoch at `iter()`, as PyTorch does, and not at the first batch."""
        self._begin()
        now = perf_counter()
        self._loader._meter.waiting += now - self._returned_at
        self._returned_at = now

    def close(self) -> None:
        """Stop the epoch's threads and workers. The iterator then yields nothing more."""
        self._is_closed, self._batches = True, None
        self._stack.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        try:
            self.close()
        except Exception:  # at exit, the modules that it needs may have been emptied
            if not is_finalizing():
                raise

    def _begin(self) -> Iterator[Any]:
        self._epoch = self._loader._begin_epoch()
        self._batches_ahead = self._epoch.config.batches_ahead
        self._batches = self._loader._start_batches(self._epoch, self._stack)
        return self._batches

    def _prepare_next(self) -> Iterator[Any]:
        """Tell the schedule that another batch is asked for, and return the batches to come."""
        batches = self._batches or self._begin()
        epoch = self._epoch
        if (schedule := epoch.schedule) is not None:
            schedule.advance_sampler(epoch.delivered + 1 + self._batches_ahead)
            if schedule.outdated_from == epoch.delivered:  # the loop has changed the batch size
                self._stack.close()
                batches = self._batches = self._loader._start_batches(epoch, self._stack)
        return batches

    def _count_batch(self, began: float) -> None:
        epoch, meter = self._epoch, self._loader._meter
        epoch.delivered += 1
        self._loader._checkpointer.make_current(epoch)
        rows, now = epoch.rows_delivered(), perf_counter()
        meter.batches += 1
        meter.rows += rows - self._rows
        meter.working += began - self._returned_at
        meter.waiting += now - began
        self._rows, self._returned_at = rows, now
