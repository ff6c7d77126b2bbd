"""The threads that share the work of one iterator, or of one direct read."""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from stoker.runtime import machine
from stoker.runtime.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_JOIN_TIMEOUT = 0.5  # seconds to wait for stopped threads, which may be stuck in a read


class Stopped(BaseException):
    """Unwinds work whose result nobody wants any more."""


class _CurrentPool(threading.local):
    pool: "ThreadPool | None" = None


_current = _CurrentPool()
_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


class Task(Generic[Result]):
    """A call that is made once, by whichever thread comes to it first."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work: Callable[[], Result] | None = work
        self._pid = os.getpid()
        self._claim, self._done = threading.Lock(), threading.Lock()
        self._done.acquire()
        self._outcome: list[Any] = []

    def run(self) -> None:
        if self._claim.acquire(blocking=False):
            assert self._work is not None
            try:
                self._outcome = [self._work(), None]
            except BaseException as error:
                self._outcome = [None, error]
            self._work = None
            self._done.release()

    def result(self) -> Result:
        """Wait for the call, or make it. The task then lets go of the result."""
        if self._pid != os.getpid() and self._work is not None:
            return self._work()  # its thread stayed behind in the parent
        self.run()
        if not self._outcome:
            self._done.acquire()
        if self._outcome[1] is not None:
            raise self._outcome.pop()
        return self._outcome.pop(0)  # type: ignore[no-any-return]


class ThreadPool:
    """Up to `size` threads, started as work arrives. Leaving its `with` block stops them."""

    def __init__(self, size: int | None = None) -> None:
        self.size = machine.cpus() if size is None else min(size, machine.cpus())
        self.stopped = False
        self._pid = os.getpid()
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unstarted = iter(range(self.size))
        _pools.add(self)

    def __enter__(self) -> "ThreadPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def submit(self, work: Callable[[], Result]) -> Task[Result]:
        task = Task(partial(self.run, work))
        self._post(task.run)
        return task

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work` on this thread, with the pool at hand for `parallel_map`."""
        outer, _current.pool = _current.pool, self
        try:
            return work()
        finally:
            _current.pool = outer

    def prefetch(self, jobs: Iterable[Callable[[], Result]], depth: int) -> Iterator[Result]:
        """The results of `jobs` in order, with `depth` of them under way beyond the one awaited."""
        jobs = map(_unless_stopped, jobs)
        if depth == 0:
            return map(self.run, jobs)
        return map(Task.result, look_ahead(map(self.submit, jobs), depth))

    def in_background(self, items: Iterator[Item]) -> Iterator[Item]:
        """The items, each made by the pool while the one before is being used."""
        task = self.submit(lambda: list(islice(items, 1)))
        while found := task.result():
            task = self.submit(lambda: list(islice(items, 1)))
            yield found.pop()

    def stop(self) -> None:
        self.stopped = True
        if self._pid != os.getpid():
            return
        self._queue.put(None)
        deadline = time.monotonic() + _JOIN_TIMEOUT
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _post(self, call: Callable[[], object]) -> None:
        if self._pid != os.getpid():
            return
        self._queue.put(call)
        if next(self._unstarted, None) is not None:
            thread = threading.Thread(target=self._serve, name="stoker", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        _current.pool = self
        while (call := self._queue.get()) is not None:
            if not self.stopped:
                call()
            del call
        self._queue.put(None)  # for the next thread


def look_ahead(items: Iterator[Item], depth: int) -> Iterator[Item]:
    """The items, each drawn `depth` places before its turn. The first are drawn at once."""
    drawn = deque(islice(items, depth))

    def rest() -> Iterator[Item]:
        while True:
            drawn.extend(islice(items, 1))
            if not drawn:
                return
            yield drawn.popleft()

    return rest()


@contextmanager
def current_pool() -> Iterator[ThreadPool]:
    """The pool that this thread works for, or else one for the occasion."""
    if _current.pool is not None:
        yield _current.pool
    else:
        with ThreadPool() as pool:
            yield pool


def check_stopped() -> None:
    """For long loops to call between steps."""
    if _current.pool is not None and _current.pool.stopped:
        raise Stopped


def _unless_stopped(item: Item) -> Item:
    check_stopped()
    return item


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item], title: str | None = None
) -> list[Result]:
    """`work(item)` for all items, on this thread and on any of its pool that are idle.

    No call is still running when this returns or raises, since calls write to raw addresses. The
    error raised is that of the earliest item, whatever the timing.
    """
    if len(items) <= 1:
        return [work(item) for item in items]
    pending = deque(enumerate(items))
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}

    def drain() -> None:
        while not errors:
            try:
                number, item = pending.popleft()
            except IndexError:
                return
            try:
                check_stopped()
                results[number] = work(item)
                advance(1)
            except Exception as error:
                errors[number] = error
            except BaseException as error:  # such as Ctrl-C, which must not wait for long items
                errors.setdefault(-1, error)
                pool.stopped = True

    with current_pool() as pool, progress(title, len(items)) as advance:
        helpers = [pool.submit(drain) for _ in range(min(pool.size, len(items)) - 1)]
        try:
            pool.run(drain)
        finally:
            pending.clear()
            for helper in helpers:
                helper.result()
    if errors:
        raise errors.pop(min(errors))
    return results


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is inside torch when the interpreter ends aborts the process.
    for pool in list(_pools):
        pool.stop()
