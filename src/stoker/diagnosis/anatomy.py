"""Watches a loader work in one process: where its time goes, and what it calls with what."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any
from unittest import mock

from torch.utils.data._utils import worker as torch_worker

from stoker.diagnosis.calls import Calls, watching
from stoker.diagnosis.line_times import timing_lines
from stoker.diagnosis.loaders import copy_of, has_worker_processes
from stoker.diagnosis.profiling import Profile, hottest, summary
from stoker.diagnosis.timing import Timing, bytes_read, timed
from stoker.diagnosis.user_lines import Line
from stoker.table.chain import Chain


@dataclass(frozen=True)
class Anatomy:
    """What a loader does in one process: its timing, its profile and its costly calls."""

    timing: Timing
    profile: Profile
    calls: Calls


def inspect_loader(loader: Any, seconds: float) -> Anatomy:
    """Profiles a copy without workers, and then watches the calls behind a few of its batches."""
    from pyinstrument import Profiler

    clone = copy_of(loader, workers=0)
    profiler = Profiler(0.001, async_mode="disabled")
    with as_worker(loader, 0, 1):
        profiler.start()
        try:
            timing = timed(clone, seconds * 0.7)
        finally:
            records = profiler.stop().frame_records
        profile = summary(records, getattr(clone.collate_fn, "__name__", "__call__"))
        with watching() as calls:
            calls.rows = _load(clone, seconds * 0.2, most_batches=8)
    return Anatomy(timing, profile, calls)


def hottest_lines(loader: Any, seconds: float) -> list[tuple[Line, float]]:
    """Times a copy without workers line by line, and returns the costliest with their shares."""
    with as_worker(loader, 0, 1):
        clone = copy_of(loader, workers=0)
        next(iter(clone), None)  # so that its imports are over
        with timing_lines() as spent:
            _load(clone, seconds)
    return hottest(spent)


def bytes_for_a_row(loader: Any, workers: int, seconds: float) -> float:
    """Measures the bytes that the first of `workers` workers reads for each row that it yields."""
    with as_worker(loader, 0, workers):
        clone = copy_of(loader, workers=0)
        next(iter(clone), None)  # so that its imports are over
        before = bytes_read()
        rows = _load(clone, seconds)
        return (bytes_read() - before) / max(rows, 1)


@contextmanager
def as_worker(loader: Any, worker: int, workers: int) -> Iterator[None]:
    """Makes this process look like a worker to a dataset that expects to run in one."""
    # Stoker's tables and streams do their own reading, and their workers never iterate over them.
    if not has_worker_processes(loader) or isinstance(loader.dataset, Chain):
        yield
        return
    info = torch_worker.WorkerInfo(id=worker, num_workers=workers, seed=0, dataset=loader.dataset)
    with mock.patch.object(torch_worker, "_worker_info", info):
        if loader.worker_init_fn:
            loader.worker_init_fn(worker)
        yield


def _load(loader: Any, seconds: float, most_batches: int | None = None) -> int:
    """Takes batches for a while, and returns about how many rows they had."""
    deadline = time.perf_counter() + seconds
    batches = 0
    for _ in islice(loader, most_batches):
        batches += 1
        if time.perf_counter() > deadline:
            break
    return batches * int(loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1))
