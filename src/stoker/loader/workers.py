"""Runs the user's Python on workers: PyTorch's own processes, or threads."""

import multiprocessing
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from stoker.batch import transport
from stoker.batch.collation import map_tensors
from stoker.batch.shared_slots import SharedSlots
from stoker.errors import DataError
from stoker.loader.jobs import Failure
from stoker.loader.pinning import Pinner, Unpinned
from stoker.loader.sending import PickleGuard, start_worker
from stoker.runtime.threads import look_ahead

_SPARE_SLOTS = 4  # for the batches that the user holds, and for those of several tensors
_ADVICE = (
    "The worker processes could not start. They need `if __name__ == '__main__':` round the main "
    "code, and a dataset and functions that can be pickled. worker_method='thread' needs neither."
)


@dataclass
class IndexFeed:
    """A sampler that yields from `source`, which can be replaced while workers persist."""

    source: Callable[[], Iterator[Any]] = lambda: iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.source()


@dataclass(frozen=True)
class Workers:
    """Runs the user's code on worker processes, on worker threads, or with none on this thread.

    With persistent workers, `kept` caches their PyTorch loaders by purpose.
    """

    count: int = 0
    method: str = "process"
    prefetch: int = 2
    init: Callable[[int], None] | None = None
    context: Any = None
    timeout: float = 0
    kept: dict[Any, DataLoader[Any]] | None = None
    generator: torch.Generator = field(default_factory=torch.Generator)  # seeds worker processes
    pinner: Pinner | None = None  # pins results: on a worker thread, or on PyTorch's pinning thread

    @property
    def depth(self) -> int:
        """How many items all workers together have in flight."""
        return self.count * self.prefetch

    @property
    def processes(self) -> bool:
        return self.count > 0 and self.method == "process"

    @property
    def threads(self) -> bool:
        return self.count > 0 and self.method != "process"

    def new_slots(self) -> SharedSlots:
        """Returns memory in which workers that are yet to be forked can hand over their batches."""
        return SharedSlots(self.count, self.prefetch + _SPARE_SLOTS)

    def loader(self, purpose: Any, dataset: Any, **options: Any) -> DataLoader[Any]:
        """Returns a PyTorch loader with these workers. It can persist only with a `purpose`."""
        if self.kept is not None and purpose in self.kept:
            return self.kept[purpose]
        if self.processes:
            options.update(
                collate_fn=partial(_collate_and_guard, options["collate_fn"], self.pinner),
                pin_memory=self.pinner is not None,
                num_workers=self.count,
                prefetch_factor=self.prefetch,
                multiprocessing_context=self.context,
                timeout=self.timeout,
                persistent_workers=self.kept is not None and purpose is not None,
            )
        init = partial(start_worker, self.init) if self.processes else self.init
        loader = DataLoader(dataset, worker_init_fn=init, **options)
        if self.kept is not None and purpose is not None:
            self.kept[purpose] = loader
        return loader

    def results(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Starts the loader and returns its batches, with a `Failure` for each that raises."""
        try:
            iterator = iter(loader)
        except Exception as error:
            if raised_on_starting(error):
                _add_advice(error)
            raise
        return self._catch_errors(iterator)

    def _catch_errors(self, iterator: Iterator[Any]) -> Iterator[Any]:
        context = self.context or multiprocessing
        spawned = self.processes and context.get_start_method(allow_none=True) not in ("fork", None)
        for number in count():
            try:
                result = next(iterator)
                if isinstance(result, Unpinned):  # PyTorch has no pinning thread for this device
                    result = result.pin_memory()
            except StopIteration:
                return
            except Exception as error:
                if spawned and not number and "exited unexpectedly" in str(error):
                    _add_advice(error)
                result = Failure(error)
            if self.processes and transport.descriptors_are_scarce():
                result = map_tensors(transport.copy_out_of_shared, result)
            yield result
            del result

    def map(
        self,
        function: Callable[[Any], Any],
        items: Iterable[Any],
        stack: ExitStack,
        purpose: Any = None,
    ) -> Iterator[Any]:
        """Applies `function` to each item, and returns the results or `Failure`s in order.

        If there are workers, they begin at once.
        """
        if self.pinner is not None and not self.processes:
            function = partial(self.pinner.call, function)
        if not self.count:
            return (attempt(function, item) for item in items)
        if self.threads:
            pool = ThreadPoolExecutor(self.count, "stoker-worker", self._init_thread, (count(),))
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)
            futures = (pool.submit(attempt, function, item) for item in items)
            return map(self._wait_for, look_ahead(futures, self.depth))
        loader = self.loader(
            purpose,
            _FunctionDataset(function, self.new_slots()),
            sampler=IndexFeed(),
            batch_size=None,
            collate_fn=same,
            generator=self.generator.clone_state(),
        )
        feed: Any = loader.sampler
        source = map(PickleGuard, items)
        feed.source = lambda: source
        # A persistent loader outlives the epoch, and must not keep its items alive.
        stack.callback(setattr, feed, "source", IndexFeed.source)
        return self.results(loader)

    def _init_thread(self, numbers: Iterator[int]) -> None:
        if self.init is not None:
            self.init(next(numbers))

    def _wait_for(self, future: Future[Any]) -> Any:
        try:
            return future.result(self.timeout or None)
        except TimeoutError:
            return Failure(RuntimeError(f"DataLoader timed out after {self.timeout} seconds"))

    def complete(
        self,
        function: Callable[[Any], Any],
        items: Iterable[tuple[Any, Any]],
        stack: ExitStack,
        purpose: Any = None,
    ) -> Iterator[tuple[Any, Any]]:
        """Maps `function` over pairs of a note and an argument, and pairs each note with a result.

        Only the arguments are sent to the workers.
        """
        notes: deque[Any] = deque()

        def arguments() -> Iterator[Any]:
            for note, argument in items:
                notes.append(note)
                yield argument

        def paired(result: Any) -> tuple[Any, Any]:
            if isinstance(result, Failure) and _is_fatal(result.error):
                raise result.error  # it stands for no batch, so the notes would be out of step
            return notes.popleft(), result

        return map(paired, self.map(function, arguments(), stack, purpose))


def attempt(function: Callable[[Any], Any], item: Any) -> Any:
    """Returns `function(item)`, or its error as a `Failure`."""
    try:
        return function(item)
    except Exception as error:
        return Failure(error)


@dataclass
class _FunctionDataset(Dataset[Any]):
    """A function as a dataset, so that PyTorch's workers can run it."""

    function: Callable[[Any], Any]
    slots: SharedSlots

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, Failure):  # it could not be sent
            return item
        try:
            info = get_worker_info()
            send = partial(self.slots.for_sending, info.id if info else 0)
            return map_tensors(send, self.function(item))
        except DataError as error:  # PyTorch would rebuild it from its text alone
            return Failure(error)


def _collate_and_guard(
    collate: Callable[[Any], Any], pinner: Pinner | None, batch: Any
) -> PickleGuard:
    return PickleGuard(collate(batch), None if pinner is None else partial(Unpinned, pinner))


def same(result: Any) -> Any:
    """Returns its argument. It is a `collate_fn` that, unlike a lambda, can be pickled."""
    return result


def _is_fatal(error: BaseException) -> bool:
    """Whether a worker died or timed out. PyTorch raises a plain `RuntimeError` for both."""
    return str(error).startswith(("DataLoader worker (pid", "DataLoader timed out"))


def raised_on_starting(error: BaseException) -> bool:
    """Whether it came from starting a process, as errors of pickling do."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_qualname == "BaseProcess.start" for frame, _ in frames)


def _add_advice(error: Exception) -> None:
    """Adds advice on starting workers to the error's message."""
    # Such an error prints its `strerror` and ignores its `args`.
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror}. {_ADVICE}"
    else:
        error.args = (f"{error}. {_ADVICE}",)
