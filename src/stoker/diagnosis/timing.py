"""Times a loader for a while, on a copy that leaves the user's own as it is."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
from torch.utils import data

from stoker.loader.foreign import digest
from stoker.loader.loader import DataLoader


@dataclass
class Timing:
    """All but `start_up` leave out the first batch of each epoch, unless there was no other."""

    start_up: float = 0.0
    batches: int = 0
    rows: int = 0
    seconds: float = 0.0
    consumer: float = 0.0  # CPU seconds of the thread that takes the batches
    ended: bool = False
    repeats: bool = False  # whether each worker gave the same batches
    disk_bytes: int = 0
    cpu_share: float = 1.0  # of the time that the processes which load were running
    worker_bytes: int = 0  # memory that workers do not share
    total_batches: int = 0
    first: list[Any] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.rows / self.seconds if self.seconds else 0.0

    @property
    def batch_seconds(self) -> float:
        return self.seconds / max(self.batches, 1)


def copy_of(loader: Any, workers: int | None = None, threads: bool = False) -> Any:
    """It shares the dataset. It neither pins nor moves batches: a fork cannot use a GPU."""
    shared = (
        loader.dataset,
        *(getattr(loader.sampler, name, None) for name in ("data_source", "dataset")),
    )
    memo, clone = {id(thing): thing for thing in shared}, copy.copy(loader)
    state = vars(clone)
    for name in state.keys() & {
        "sampler",
        "batch_sampler",
        "generator",
        "_bookmark",
        "_meter",
        "_told",
    }:
        with suppress(Exception):
            state[name] = copy.deepcopy(state[name], memo)
    state |= {"_iterator": None, "pin_memory": False} | dict.fromkeys(state.keys() & {"device"})
    if workers is not None:
        state |= {
            "num_workers": workers,
            "prefetch_factor": (loader.prefetch_factor or 2) if workers else None,
        }
        state |= (
            {}
            if workers
            else {
                "timeout": 0,
                "persistent_workers": False,
                "_DataLoader__multiprocessing_context": None,
            }
        )
    if isinstance(clone, DataLoader):
        clone.worker_method = "thread" if threads else "process" if workers else clone.worker_method
        clone._accelerated = False
    elif threads:
        batching = (
            {"batch_sampler": clone.batch_sampler}
            if clone.batch_sampler
            else {"sampler": clone.sampler, "batch_size": None}
        )
        if isinstance(clone.dataset, data.IterableDataset):
            batching = {"batch_size": clone.batch_size}
        return DataLoader(
            clone.dataset,
            num_workers=clone.num_workers,
            collate_fn=clone.collate_fn,
            worker_method="thread",
            **batching,
        )
    return clone


def timed(loader: Any, seconds: float, keep: bool = False, limit: float | None = None) -> Timing:
    """For `seconds` from the first batch on. `limit` ends it sooner, counted from the call."""
    result, firsts, digests = Timing(), Timing(), list[bytes]()
    workers = getattr(loader, "num_workers", 0)
    watched = 2 * workers if workers > 1 and isinstance(loader.dataset, data.IterableDataset) else 0
    began = time.perf_counter()
    deadline, before = float("inf"), _usage()
    while time.perf_counter() < deadline:
        count, last, cpu = 0, time.perf_counter(), time.thread_time()
        for batch in (iterator := iter(loader)):
            now, into = time.perf_counter(), result if count else firsts
            into.batches, into.rows = into.batches + 1, into.rows + _rows_of(batch, loader)
            into.seconds, into.consumer = (
                into.seconds + now - last,
                into.consumer + time.thread_time() - cpu,
            )
            if not result.total_batches:
                result.start_up, result.first = now - began, [batch] * keep
                deadline = min(now + seconds, began + (limit or float("inf")))
            count, result.total_batches = count + 1, result.total_batches + 1
            if len(digests) < watched and not result.ended:
                digests.append(digest(batch))
            if (
                now >= deadline
                and len(digests) >= watched // 2
                and (count > workers or result.ended)
            ):
                break
            last, cpu = time.perf_counter(), time.thread_time()
        else:
            result.ended = True
        after = _usage()
        del iterator
        if not count:
            break
    if not result.batches:
        result.batches, result.rows, result.seconds = firsts.batches, firsts.rows, firsts.seconds
    rounds = [set(digests[:workers]), set(digests[workers:])]
    result.repeats = (
        len(digests) >= workers > 1 and max(map(len, rounds)) == 1 and rounds[0] != rounds[1]
    )
    result.disk_bytes, result.worker_bytes = after[1] - before[1], after[2]
    result.cpu_share = (after[0] - before[0]) / (time.perf_counter() - began) / max(workers, 1)
    return result


def bytes_read() -> int:
    """By this process, from the disk or the page cache. 0 where the system does not say."""
    with suppress(AttributeError, psutil.Error):
        counters = psutil.Process().io_counters()
        return int(getattr(counters, "read_chars", counters.read_bytes))
    return 0


def _usage() -> tuple[float, int, int]:
    """CPU seconds and bytes from disk of this process and its workers; their private memory."""
    me, cpu, disk, private = psutil.Process(), 0.0, 0, 0
    for process in (me, *me.children()):
        with suppress(AttributeError, psutil.Error):
            cpu += sum(process.cpu_times()[:4])
            with suppress(OSError), open(f"/proc/{process.pid}/schedstat") as waits:
                cpu += (
                    int(waits.read().split()[1]) / 1e9
                )  # waiting for a CPU is not waiting for a disk
            disk += process.io_counters().read_bytes if psutil.LINUX else 0
            private += process.memory_full_info().uss if process is not me else 0
    return cpu, disk, private


def _rows_of(batch: Any, loader: Any) -> int:
    """The length that the batch's fields agree on, if it is a possible one."""
    size = getattr(loader, "batch_size", None)
    lengths = list(_lengths(batch))
    if size is None:
        return lengths[0] if lengths and getattr(loader, "batch_sampler", None) else 1
    return size if size in lengths or len(set(lengths)) != 1 else min(lengths[0], size)


def _lengths(batch: Any) -> Iterator[int]:
    if getattr(batch, "shape", None):
        yield batch.shape[0]
    elif isinstance(batch, Mapping):
        for part in batch.values():
            yield from [len(part)] if isinstance(part, list) else _lengths(part)
    elif isinstance(batch, list | tuple):
        yield from [len(batch)] if len(batch) > 4 else (n for part in batch for n in _lengths(part))
