"""Times a loader for a while, and measures what it uses of the machine."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from stoker.diagnosis.loaders import is_iterable
from stoker.loader.repeats import are_repeats, digest

_MOST_FIELDS = 4  # a longer list is taken for a list of rows


@dataclass
class Timing:
    """The measurements of one timed run of a loader.

    `batches`, `rows`, `seconds` and `consumer` leave out the very first batch of each worker,
    unless there was no other. They were all made during the start-up. Later epochs count whole.
    """

    batches: int = 0
    rows: int = 0
    seconds: float = 0.0
    consumer: float = 0.0  # CPU seconds of the thread that takes the batches
    start_up: float = 0.0
    ended: bool = False
    repeats: bool = False  # whether each worker gave the same batches
    workers: int = 0
    disk_bytes: int = 0
    cpu_share: float = 1.0  # of the time that the processes which load were running
    worker_bytes: int = 0  # memory that workers do not share
    total_batches: int = 0
    epochs: int = 0  # that were begun
    first: list[Any] = field(default_factory=list)  # the first batch, if it was kept

    @property
    def rate(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0

    @property
    def batch_seconds(self) -> float:
        return self.seconds / max(self.batches, 1)

    def add_batch(self, rows: int, seconds: float, consumer: float) -> None:
        self.batches += 1
        self.rows += rows
        self.seconds += seconds
        self.consumer += consumer


@dataclass
class _Usage:
    """Totals for this process and its workers."""

    cpu_seconds: float = 0.0
    disk_bytes: int = 0
    worker_bytes: int = 0


def timed(loader: Any, seconds: float, keep_first: bool = False) -> Timing:
    """Runs the loader for `seconds` from its first batch on, through as many epochs as fit."""
    result, firsts = Timing(workers=loader.num_workers), Timing()
    workers = loader.num_workers
    compared = workers if workers > 1 and is_iterable(loader) else 0
    digests: list[bytes] = []  # of two batches from each worker that is compared
    began, deadline = time.perf_counter(), math.inf
    before = _usage()
    while time.perf_counter() < deadline:
        count = 0
        result.epochs += 1
        asked, cpu = time.perf_counter(), time.thread_time()
        iterator = iter(loader)
        for batch in iterator:
            now = time.perf_counter()
            tally = result if result.ended or count >= max(workers, 1) else firsts
            tally.add_batch(_rows_of(batch, loader), now - asked, time.thread_time() - cpu)
            if not result.total_batches:
                result.start_up = now - began
                result.first = [batch] if keep_first else []
                deadline = now + seconds
            count += 1
            result.total_batches += 1
            if len(digests) < 2 * compared and not result.ended:
                digests.append(digest(batch))
            heard_from_all = len(digests) >= compared and count > workers
            if now >= deadline and heard_from_all:
                break
            asked, cpu = time.perf_counter(), time.thread_time()
        else:
            result.ended = True
        after = _usage()  # while the iterator keeps its workers alive
        del iterator
        if not count:
            break
    if not result.batches:
        result.batches, result.rows, result.seconds = firsts.batches, firsts.rows, firsts.seconds
    result.repeats = are_repeats(digests, workers)
    result.disk_bytes = after.disk_bytes - before.disk_bytes
    result.worker_bytes = after.worker_bytes
    elapsed = time.perf_counter() - began
    result.cpu_share = (after.cpu_seconds - before.cpu_seconds) / elapsed / max(workers, 1)
    return result


def bytes_read() -> int:
    """What this process has read from the disk or the page cache, or 0 if that is not known."""
    with suppress(AttributeError, psutil.Error):
        counters = psutil.Process().io_counters()
        return int(getattr(counters, "read_chars", counters.read_bytes))
    return 0


def _usage() -> _Usage:
    usage = _Usage()
    this = psutil.Process()
    for process in (this, *this.children(recursive=True)):  # a fork server has the workers
        with suppress(AttributeError, OSError, psutil.Error):
            # The four are user and system time, of the process and of its children that have ended.
            usage.cpu_seconds += sum(process.cpu_times()[:4]) + _seconds_queued(process.pid)
            if psutil.LINUX:
                usage.disk_bytes += process.io_counters().read_bytes
            if process is not this:
                usage.worker_bytes += process.memory_full_info().uss
    return usage


def _seconds_queued(pid: int) -> float:
    """The time spent waiting for a CPU, which must not be mistaken for waiting for a disk."""
    with suppress(OSError), open(f"/proc/{pid}/schedstat") as statistics:  # noqa: PTH123
        # Linux's second field is the time spent on a run queue, in nanoseconds.
        return int(statistics.read().split()[1]) / 1e9
    return 0.0


def _rows_of(batch: Any, loader: Any) -> int:
    """The loader's batch size, unless the batch's fields agree on a smaller length."""
    lengths = list(_lengths(batch))
    size: int | None = loader.batch_size
    if size is None:
        return lengths[0] if lengths and loader.batch_sampler else 1
    return min(lengths[0], size) if len(set(lengths)) == 1 else size


def _lengths(batch: Any) -> Iterator[int]:
    """The length of each field."""
    if getattr(batch, "shape", None):
        yield batch.shape[0]
    elif isinstance(batch, Mapping):
        for child in batch.values():
            yield from [len(child)] if isinstance(child, list) else _lengths(child)
    elif isinstance(batch, list | tuple):
        if len(batch) > _MOST_FIELDS:
            yield len(batch)
        else:
            for child in batch:
                yield from _lengths(child)
