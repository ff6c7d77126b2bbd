"""Runs the user's code in worker processes, which are those of a PyTorch loader.

So their seeds, their `get_worker_info()`, their errors and their end are PyTorch's own. They end
when the last reference to that loader goes, so nothing here may hold it in a cycle.
"""

import multiprocessing
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, Dataset, get_worker_info

from stoker.batch.transport import note_slots
from stoker.datasets.fetcher import Failure, Fetcher, Finished, Unfinished
from stoker.errors import DataError
from stoker.loader.pinning import Unpinned
from stoker.loader.workers import transport
from stoker.loader.workers.slots import SharedSlots
from stoker.loader.workers.transport import Parcel, Sender
from stoker.loader.workers.workers import WorkerOptions, torch_loader

_SPARE_SLOTS = 4  # for the batches that the user holds, and for those of several tensors
_AWAY = object()  # stands for a batch while a worker makes it
_ADVICE = (
    "The worker processes could not start. They need `if __name__ == '__main__':` round the main "
    "code, and a dataset and functions that can be pickled. worker_method='thread' needs neither."
)


@dataclass
class PersistentWorkers:
    """Holds the workers from epoch to epoch, with `persistent_workers`."""

    loader: DataLoader[Any] | None = None
    dataset: Any = None  # that of the last epoch


@dataclass(frozen=True)
class Processes:
    options: WorkerOptions
    persistent: PersistentWorkers | None = None

    def with_options(self, **changes: Any) -> "Processes":
        return Processes(self.options._replace(**changes))

    def finish(
        self, fetcher: Fetcher, items: Iterator[Finished | Unfinished], stack: ExitStack
    ) -> Iterator[Finished]:
        # Results may come in any order, so each brings back the ticket that its work went with.
        waiting: dict[int, Finished] = {}

        def tickets() -> Iterator[tuple[int, Parcel | None]]:
            for ticket, item in enumerate(items):
                if isinstance(item, Finished):
                    waiting[ticket] = item
                    yield ticket, None
                else:
                    waiting[ticket] = Finished(_AWAY, item.job)
                    yield ticket, Parcel(item)

        def collect(result: Any) -> Finished:
            if isinstance(result, Failure):
                return Finished(result)
            ticket, parcel = result
            item = waiting.pop(ticket)
            return Finished(_unpack(parcel), item.job) if item.value is _AWAY else item

        def make_loader() -> DataLoader[Any]:
            work = _Work(fetcher.for_processes(), self._sender())
            init = partial(_start_worker, self.options.init, work.fetcher.dataset, work.sender)
            return self._loader(work, init, sampler=_Feed(), batch_size=None, collate_fn=same)

        loader = self._persisting(make_loader)
        feed: Any = loader.sampler
        feed.items = tickets()
        # A persistent loader outlives the epoch, and must not keep its items alive.
        stack.callback(setattr, feed, "items", iter(()))
        return map(collect, self._results(loader))

    def iterate(self, dataset: Any, stack: ExitStack, **batching: Any) -> Iterator[Any]:
        def make_loader() -> DataLoader[Any]:
            sender = self._sender()
            collate_fn = partial(_collate_and_pack, batching.pop("collate_fn"), sender)
            init = partial(_start_worker, self.options.init, None, sender)
            return self._loader(dataset, init, collate_fn=collate_fn, **batching)

        return map(_unpack, self._results(self._persisting(make_loader)))

    def _persisting(self, make_loader: Callable[[], DataLoader[Any]]) -> DataLoader[Any]:
        if self.persistent is None:
            return make_loader()
        if self.persistent.loader is None:
            self.persistent.loader = make_loader()
        return self.persistent.loader

    def _sender(self) -> Sender:
        options = self.options
        slots = SharedSlots(options.number, options.prefetch + _SPARE_SLOTS)
        return Sender(slots, None if options.pinner is None else partial(Unpinned, options.pinner))

    def _loader(self, dataset: Any, init: Any, **batching: Any) -> DataLoader[Any]:
        options = self.options
        return torch_loader(
            dataset,
            num_workers=options.number,
            prefetch_factor=options.prefetch,
            timeout=options.timeout,
            worker_init_fn=init,
            multiprocessing_context=options.context,
            in_order=options.in_order,
            generator=options.generator,
            pin_memory=options.pinner is not None,
            persistent_workers=self.persistent is not None,
            **batching,
        )

    def _results(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Start the loader and return its results, with a `Failure` for each error."""
        try:
            iterator = iter(loader)
        except Exception as error:
            if raised_on_starting(error):
                _add_advice(error)
            raise
        method = (self.options.context or multiprocessing).get_start_method(allow_none=True)
        return _catch_errors(iterator, are_spawned=method not in ("fork", None))


@dataclass
class _Feed(Iterator[Any]):
    """A sampler whose items can be replaced while the workers persist.

    It is its own iterator, or PyTorch would hold on to an epoch that was left early.
    """

    items: Iterator[Any] = field(default_factory=lambda: iter(()))

    def __next__(self) -> Any:
        return next(self.items)


@dataclass
class _Work(Dataset[Any]):
    """A fetcher as a dataset, so that PyTorch's workers can run it."""

    fetcher: Fetcher
    sender: Sender

    def __getitem__(self, ticketed: tuple[int, Unfinished | Failure | None]) -> tuple[int, Any]:
        ticket, item = ticketed
        if not isinstance(item, Unfinished):  # there is nothing to do, or it could not be sent
            return ticket, item
        try:
            return ticket, self.sender.pack(self.fetcher.finish(*item))
        except DataError as error:  # PyTorch would rebuild it from its text alone
            return ticket, Parcel(Failure(error))
        except Exception:
            where = f"in DataLoader worker process {transport.worker_number()}"
            return ticket, _Raised(ExceptionWrapper(where=where))  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Raised:
    """Unpickles as the `Failure` of the error that PyTorch's loader would raise."""

    wrapper: ExceptionWrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_failure, (self.wrapper,)


def _as_failure(wrapper: Any) -> Any:
    try:
        wrapper.reraise()
    except Exception as error:
        return Failure(error.with_traceback(None))  # its frames would hold the loader in a cycle


def _start_worker(
    init: Callable[[int], None] | None, dataset: Any, sender: Sender, number: int
) -> None:
    note_slots(sender.slots.sizes)
    transport.send_local_exceptions()
    if dataset is not None:
        object.__setattr__(get_worker_info(), "dataset", dataset)
    if init is not None:
        init(number)


def _collate_and_pack(collate_fn: Callable[[Any], Any], sender: Sender, samples: Any) -> Any:
    return sender.pack(collate_fn(samples))


def _unpack(batch: Any) -> Any:
    if isinstance(batch, Unpinned):  # PyTorch has no pinning thread for this device
        return batch.pin_memory()
    return transport.spare_descriptors(batch)


def _catch_errors(iterator: Iterator[Any], are_spawned: bool) -> Iterator[Any]:
    for number in count():
        try:
            yield next(iterator)
        except StopIteration:
            return
        except Exception as error:
            # PyTorch raises a plain `RuntimeError` for a dead worker, and for a timeout.
            if str(error).startswith("DataLoader worker (pid"):  # batches are lost
                if are_spawned and not number:
                    _add_advice(error)
                raise
            yield Failure(error, is_batch=not str(error).startswith("DataLoader timed out"))


def same(result: Any) -> Any:
    """Return the argument. It is a `collate_fn` that, unlike a lambda, can be pickled."""
    return result


def raised_on_starting(error: BaseException) -> bool:
    """Whether it came from starting a process, as errors of pickling do."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_qualname == "BaseProcess.start" for frame, _ in frames)


def _add_advice(error: Exception) -> None:
    # Such an error prints its `strerror` and ignores its `args`.
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}. {_ADVICE}"
    else:
        error.args = (f"{error}. {_ADVICE}",)
