"""A thread pool for one iterator or one direct read, with prefetching and a parallel map.

Nested use cannot starve the pool: a thread that needs the result of a task that has not begun runs
the task itself, so it only ever waits for a task that is running.

Stopping is cooperative. `ThreadPool.stop` sets a flag, the threads skip what is still queued, and
running work raises `Stopped` at its next `check_stopped`.

A forked child inherits a pool but not its threads. There the pool queues nothing, and each task
runs on the thread that asks for its result.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from stoker.runtime import machine
from stoker.runtime.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_SPARE = 8
_JOIN_TIMEOUT = 0.5  # seconds to wait for stopped threads, which may be stuck in a read


class Stopped(BaseException):
    """Unwinds the work of a stopped pool. As a BaseException, it passes `except Exception`."""


class _CurrentPool(threading.local):
    pool: "ThreadPool | None" = None


_current = _CurrentPool()
_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()


class Task(Generic[Result]):
    """A call that runs once, on a pool thread or on the thread that asks for its result.

    Whoever acquires `_claim` runs the call, and never releases that lock. `_done` is held from the
    start, and is released once `_outcome` holds the result and the error.
    """

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work: Callable[[], Result] | None = work
        self._pid = os.getpid()
        self._claim, self._done = threading.Lock(), threading.Lock()
        self._done.acquire()
        self._outcome: list[Any] = []  # [result, error], once the call has ended

    def run(self) -> None:
        """Make the call and store its outcome, unless another thread has claimed it."""
        if self._claim.acquire(blocking=False):
            assert self._work is not None
            try:
                self._outcome = [self._work(), None]
            except BaseException as error:
                self._outcome = [None, error]
            self._work = None
            self._done.release()

    def result(self) -> Result:
        """Return the call's result or raise its error, running it here if it has not begun.

        Call this only once: the task drops the result, so that it does not keep a batch alive.
        """
        if self._pid != os.getpid() and self._work is not None:
            return self._work()  # after a fork, the thread that claimed it does not exist
        self.run()
        if not self._outcome:
            self._done.acquire()
        if self._outcome[1] is not None:
            raise self._outcome.pop()
        return self._outcome.pop(0)  # type: ignore[no-any-return]


class ThreadPool:
    """Runs tasks on up to `size` threads, which start as work arrives.

    Leaving its `with` block stops them.
    """

    def __init__(self, size: int | None = None) -> None:
        self._most = size
        self.stopped = False
        self.spare = 0  # threads beyond `size`, in place of those that wait for the network
        self._pid = os.getpid()
        self._queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._starting = threading.Lock()

    @cached_property
    def size(self) -> int:
        return machine.cpus() if self._most is None else min(self._most, machine.cpus())

    def __enter__(self) -> "ThreadPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def submit(self, work: Callable[[], Result]) -> Task[Result]:
        """Queue `work`, and return the task that gives its result."""
        task = Task(partial(self.run, work))
        self._enqueue(task.run)
        return task

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work` on this thread, not on the pool's, but let it hand work to this pool."""
        outer, _current.pool = _current.pool, self
        try:
            return work()
        finally:
            _current.pool = outer

    def prefetch(self, calls: Iterable[Callable[[], Result]], depth: int) -> Iterator[Result]:
        """Yield the results of `calls` in order, with `depth` more calls submitted in advance."""
        calls = map(_unless_stopped, calls)
        if depth == 0:
            return map(self.run, calls)
        return map(Task.result, look_ahead(map(self.submit, calls), partial(self._depth, depth)))

    def _depth(self, usual: int) -> int:
        """Spare threads need calls too. Callers leave room in the budget for four times `usual`."""
        return min(usual + self.spare, 4 * usual)

    def in_background(self, items: Iterator[Item]) -> Iterator[Item]:
        """Yield the items, while the pool fetches the next. Only one thread at a time does so."""
        task = self.submit(lambda: list(islice(items, 1)))
        while found := task.result():
            task = self.submit(lambda: list(islice(items, 1)))
            yield found.pop()

    def stop(self) -> None:
        """Tell the threads to end, and wait for them for up to `_JOIN_TIMEOUT`."""
        self.stopped = True
        self._queue.put(None)
        # Forgotten, since a second call may come when the interpreter has cleared its modules.
        threads, self._threads = self._threads, []
        if not threads or self._pid != os.getpid():
            return
        deadline = time.monotonic() + _JOIN_TIMEOUT
        # The garbage collector can stop a pool from one of its own threads, which cannot join
        # itself.
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def _enqueue(self, call: Callable[[], object]) -> None:
        if self._pid != os.getpid():
            return
        self._queue.put(call)
        self._add_thread()

    def _add_thread(self) -> None:
        if len(self._threads) < self.size + self.spare:
            with self._starting:
                if len(self._threads) < self.size + self.spare and not self.stopped:
                    _pools.add(self)
                    thread = threading.Thread(target=self._worker_loop, name="stoker", daemon=True)
                    thread.start()
                    # Listed only after it has started, since joining an unstarted thread raises.
                    self._threads.append(thread)

    def _worker_loop(self) -> None:
        _current.pool = self
        while (call := self._queue.get()) is not None:
            if not self.stopped:
                call()
            # Or the last task and its result would stay alive while this thread is idle.
            del call
        self._queue.put(None)  # for the next thread


def look_ahead(items: Iterator[Item], depth: int | Callable[[], int]) -> Iterator[Item]:
    """Yield the items, keeping `depth` of them fetched in advance, starting with this call."""
    depth_now = depth if callable(depth) else lambda: depth
    drawn = deque(islice(items, depth_now()))

    def rest() -> Iterator[Item]:
        while True:
            drawn.extend(islice(items, depth_now() + 1 - len(drawn)))
            if not drawn:
                return
            yield drawn.popleft()

    return rest()


@contextmanager
def current_pool() -> Iterator[ThreadPool]:
    """Give the pool that this thread works for, or else a temporary one."""
    if _current.pool is not None:
        yield _current.pool
    else:
        with ThreadPool() as pool:
            yield pool


def check_stopped() -> None:
    """Raise `Stopped` if this thread's pool has been stopped. Long loops should call this."""
    if _current.pool is not None and _current.pool.stopped:
        raise Stopped


def note_waiting() -> None:
    """Tell this thread's pool that it is about to wait for the network, so another may start."""
    if (pool := _current.pool) is not None and pool._pid == os.getpid():
        pool.spare = min(pool.spare + 1, _MOST_SPARE)
        pool._add_thread()


def _unless_stopped(item: Item) -> Item:
    check_stopped()
    return item


def parallel_map(
    work: Callable[[Item], Result], items: Sequence[Item], title: str | None = None
) -> list[Result]:
    """Return `work(item)` for all items, computed by this thread and its pool's idle threads.

    No call is still running when this returns or raises, since calls write to raw addresses. The
    error raised is that of the earliest item, whatever the timing: items are taken in order, so all
    before a failed one have begun, and they run to their end. `title` labels a progress bar.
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
                # The key -1 puts it before the error of any item.
                errors.setdefault(-1, error)
                pool.stopped = True

    with current_pool() as pool, progress(title, len(items)) as advance:
        helpers = [pool.submit(drain) for _ in range(min(pool.size + pool.spare, len(items)) - 1)]
        try:
            pool.run(drain)
        finally:
            # A helper that has not begun then finds nothing to do, and returns at once.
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
