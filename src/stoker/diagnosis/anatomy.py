"""Watches a loader work in one process: where its time goes, and what it calls with what."""

import math
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils import data
from torch.utils.data._utils import worker as torch_worker

from stoker.diagnosis import places
from stoker.diagnosis.places import Line
from stoker.diagnosis.timing import Timing, bytes_read, copy_of, timed

# Kinds of work, each told by a frame's file and function.
_KINDS = {
    "transform": r"torchvision.transforms|albumentations|kornia|stoker.steps.(map|transform)",
    "h5py": r"h5py.*\0__getitem__",
    "load": (
        r"serialization.py\0load|npyio.*\0(load|__getitem__)|h5py.*files.py|"
        r"PIL.Image\w*.py\0(open|load)|>\0(open|.*Reader.read)$"
    ),
    "tensor": r">\0.*\b(as_)?tensor$",
}


@dataclass
class Read:
    """One dataset that h5py was asked for parts of."""

    line: Line | None
    length: int
    calls: int = 0
    delivered: int = 0
    decoded: int = 0


@dataclass
class Anatomy:
    """Shares are of the profiled time. `lines` has the user's line behind each kind of work."""

    timing: Timing
    stages: dict[str, float]
    shares: dict[str, float]
    lines: dict[str, Line]
    hottest: list[tuple[Line, float]]
    opened: Counter[str] = field(default_factory=Counter)
    reads: dict[tuple[str, str], Read] = field(default_factory=dict)
    listed: Line | None = None  # where a tensor is made of a list of arrays
    watched_rows: int = 0


def dissect(loader: Any, seconds: float) -> Anatomy:
    from pyinstrument import Profiler

    clone = copy_of(loader, workers=0)
    profiler = Profiler(0.001, async_mode="disabled")
    with as_worker(loader, 1):
        profiler.start()
        try:
            timing = timed(clone, seconds * 0.7)
        finally:
            records = profiler.stop().frame_records
        anatomy = _summary(timing, records, getattr(clone.collate_fn, "__name__", "__call__"))
        with _watching(anatomy):
            anatomy.watched_rows = _a_few_batches(clone, seconds * 0.2)
    return anatomy


@contextmanager
def as_worker(loader: Any, count: int) -> Iterator[None]:
    """This process as the first of `count` workers, if the loader has any, as datasets expect."""
    processes = loader.num_workers and getattr(loader, "worker_method", "process") == "process"
    if not processes or hasattr(loader.dataset, "_step"):
        yield
        return
    info = torch_worker.WorkerInfo(id=0, num_workers=count, seed=0, dataset=loader.dataset)
    with mock.patch.object(torch_worker, "_worker_info", info):
        if loader.worker_init_fn:
            loader.worker_init_fn(0)
        yield


def bytes_for_a_row(loader: Any, workers: int, seconds: float) -> float:
    """What the first of so many workers reads from files for each row that it gives."""
    with as_worker(loader, workers):
        clone = copy_of(loader, workers=0)
        next(iter(clone), None)  # so that its imports are over
        before = bytes_read()
        rows = _a_few_batches(clone, seconds, 10**9)
        return (bytes_read() - before) / max(rows, 1)


class Stacking(torch.overrides.TorchFunctionMode):
    """Notes where a tensor is made of a list of arrays, and stacks them with NumPy first."""

    line: Line | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tensor, torch.as_tensor) and args:
            inner = args[0]
            while isinstance(inner, list | tuple) and inner:
                inner = inner[0]
            if inner is not args[0] and isinstance(inner, np.ndarray) and inner.ndim:
                self.line, args = places.caller(), (np.array(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def _a_few_batches(loader: Any, seconds: float, most: int = 8) -> int:
    deadline, count = time.perf_counter() + seconds, 0
    for _ in islice(loader, most):
        count += 1
        if time.perf_counter() > deadline:
            break
    return count * int(loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1))


def _summary(timing: Timing, records: list[tuple[list[str], float]], collate: str) -> Anatomy:
    stages, shares, hottest = (Counter[Any]() for _ in range(3))
    behind: dict[str, Counter[Line]] = {kind: Counter() for kind in _KINDS}
    for stack, seconds in records:
        frames = [_frame(text) for text in stack]
        start = max(
            (n for n, frame in enumerate(frames) if frame[0].endswith("timing.py")),
            default=len(frames),
        )
        frames = frames[start + 1 :]
        names = [f"{file}\0{function}" for file, function, _ in frames]
        if not frames or any("psutil" in name or "importlib" in name for name in names):
            continue
        kind = next(
            (
                kind
                for kind, pattern in _KINDS.items()
                if any(re.search(pattern, name) for name in names)
            ),
            None,
        )
        line = places.users_line([(file, number) for file, _, number in frames])
        fetch = next(
            (
                n
                for n, name in enumerate(names)
                if re.search(r"(fetch.py\0fetch|jobs.py\0results)$", name)
            ),
            None,
        )
        called = frames[fetch + 1][1] if fetch is not None and fetch + 1 < len(frames) else ""
        if called in (collate, "collate", "default_collate") and called != "__getitem__":
            stage = "collate"
        elif kind == "transform":
            stage = "transforms"
        else:
            stage = (
                "fetching"
                if fetch is not None or any("crew.py" in name for name in names)
                else "hand-over"
            )
        stages[stage] += seconds  # type: ignore[assignment]
        shares[kind] += seconds  # type: ignore[assignment]
        hottest[line] += seconds  # type: ignore[assignment]
        if kind and line:
            behind[kind][line] += seconds  # type: ignore[assignment]
    total = sum(stages.values()) or math.inf
    return Anatomy(
        timing,
        {
            stage: stages[stage] / total
            for stage in ("fetching", "transforms", "collate", "hand-over")
        },
        {kind: shares[kind] / total for kind in _KINDS},
        {kind: lines.most_common(1)[0][0] for kind, lines in behind.items() if lines},
        [
            (line, seconds / total)
            for line, seconds in hottest.most_common(6)
            if line and seconds > 0.03 * total
        ],
    )


def _frame(text: str) -> tuple[str, str, int]:
    """pyinstrument writes a function, its file and first line, then attributes, such as a line."""
    identity, *attributes = text.split("\x01")
    function, file, first = [*identity.split("\x00"), "", "0"][:3]
    number = next((each[1:] for each in attributes if each[:1] == "l"), first)
    return file, function, int(number) if number.isdigit() else 0


@contextmanager
def _watching(anatomy: Anatomy) -> Iterator[None]:
    active = [True]

    def audit(event: str, arguments: tuple[Any, ...]) -> None:  # a hook cannot be removed
        if active and event == "open" and isinstance(arguments[0], str | os.PathLike):
            if not str(arguments[0]).endswith((".py", ".pyc")) and not str(arguments[0]).startswith(
                ("/proc", "/sys")
            ):
                anatomy.opened[os.path.abspath(arguments[0])] += 1

    with ExitStack() as stack:
        if h5py := sys.modules.get("h5py"):
            read, opened = h5py.Dataset.__getitem__, h5py.File.__init__

            def noting_read(dataset: Any, index: Any, *more: Any, **options: Any) -> Any:
                result = read(dataset, index, *more, **options)
                _note(anatomy, dataset, index, result)
                return result

            def noting_open(file: Any, name: Any = None, *more: Any, **options: Any) -> None:
                audit("open", (name,))
                opened(file, name, *more, **options)

            stack.enter_context(mock.patch.object(h5py.Dataset, "__getitem__", noting_read))
            stack.enter_context(mock.patch.object(h5py.File, "__init__", noting_open))
        sys.addaudithook(audit)
        stack.callback(active.clear)
        stacking = stack.enter_context(Stacking())
        yield
        anatomy.listed = stacking.line


def _note(anatomy: Anatomy, dataset: Any, index: Any, result: Any) -> None:
    if not dataset.shape:
        return
    key = os.path.abspath(dataset.file.filename), dataset.name.lstrip("/")
    read = anatomy.reads.setdefault(key, Read(places.caller(), len(dataset)))
    size = np.asarray(result).nbytes
    read.calls, read.delivered = read.calls + 1, read.delivered + size
    parts = index if isinstance(index, tuple) else (index,)
    cached = dataset.nbytes <= dataset.id.get_access_plist().get_chunk_cache()[1]
    if dataset.chunks and dataset.id.get_create_plist().get_nfilters() and not cached:
        parts = (
            *parts[
                : next(
                    (n for n, p in enumerate(parts) if p is ... or isinstance(p, str)), len(parts)
                )
            ],
            *[slice(None)] * dataset.ndim,
        )
        size = dataset.dtype.itemsize
        for part, length, step in zip(parts, dataset.shape, dataset.chunks, strict=False):
            places_ = (
                np.arange(*part.indices(length)) if isinstance(part, slice) else np.atleast_1d(part)
            )
            size *= len(np.unique(places_ // step)) * step
    read.decoded += size


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)
