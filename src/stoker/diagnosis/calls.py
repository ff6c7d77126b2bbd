"""Notes the costly calls that a loader makes: files opened, reads of h5py, tensors from lists."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, repeat, takewhile
from typing import Any
from unittest import mock

import numpy as np
import torch

from stoker.diagnosis import user_lines
from stoker.diagnosis.user_lines import Line


@dataclass
class Read:
    """Totals of the h5py reads from one HDF5 dataset. `delivered` and `decoded` are in bytes."""

    line: Line | None
    length: int
    calls: int = 0
    delivered: int = 0
    decoded: int = 0


@dataclass
class Calls:
    """What was called while `rows` rows were loaded."""

    rows: int = 0
    opened: Counter[str] = field(default_factory=Counter)  # by path
    reads: dict[tuple[str, str], Read] = field(default_factory=dict)  # by path and dataset
    listed: Line | None = None  # where a tensor is made of a list of arrays

    def note_open(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            return
        # Imports and system statistics are not data.
        if not str(path).endswith((".py", ".pyc")) and not str(path).startswith(("/proc", "/sys")):
            self.opened[os.path.abspath(path)] += 1

    def note_read(self, dataset: Any, index: Any, result: Any) -> None:
        if not dataset.shape:
            return
        key = os.path.abspath(dataset.file.filename), dataset.name.lstrip("/")
        read = self.reads.setdefault(key, Read(user_lines.caller(), len(dataset)))
        size = np.asarray(result).nbytes
        read.calls += 1
        read.delivered += size
        read.decoded += _chunk_bytes(dataset, index) if _decodes_each_time(dataset) else size


class Stacking(torch.overrides.TorchFunctionMode):
    """Notes where a tensor is made of a list of arrays, and saves time by stacking them first."""

    line: Line | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tensor, torch.as_tensor) and args and _is_list_of_arrays(args[0]):
            self.line = user_lines.caller()
            args = (np.array(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


@contextmanager
def watching() -> Iterator[Calls]:
    """Records the block's calls in the `Calls` that it yields, which is complete once it ends."""
    calls, stacking = Calls(), Stacking()
    with _watching_h5py(calls), _watching_open(calls), stacking:
        yield calls
    calls.listed = stacking.line


@contextmanager
def _watching_open(calls: Calls) -> Iterator[None]:
    active = True  # an audit hook cannot be removed

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if active and event == "open":
            calls.note_open(arguments[0])

    sys.addaudithook(audit)
    try:
        yield
    finally:
        active = False


@contextmanager
def _watching_h5py(calls: Calls) -> Iterator[None]:
    h5py = sys.modules.get("h5py")
    if h5py is None:
        yield
        return
    plain_read, plain_open = h5py.Dataset.__getitem__, h5py.File.__init__

    def noting_read(dataset: Any, index: Any, *more: Any, **options: Any) -> Any:
        result = plain_read(dataset, index, *more, **options)
        calls.note_read(dataset, index, result)
        return result

    def noting_open(file: Any, name: Any = None, *more: Any, **options: Any) -> None:
        calls.note_open(name)
        plain_open(file, name, *more, **options)

    with (
        mock.patch.object(h5py.Dataset, "__getitem__", noting_read),
        mock.patch.object(h5py.File, "__init__", noting_open),
    ):
        yield


def _is_list_of_arrays(value: Any) -> bool:
    inner = value
    while isinstance(inner, list | tuple) and inner:
        inner = inner[0]
    return inner is not value and isinstance(inner, np.ndarray) and inner.ndim > 0


def _decodes_each_time(dataset: Any) -> bool:
    """Whether the dataset is compressed, and too large for its chunk cache."""
    cache_bytes = dataset.id.get_access_plist().get_chunk_cache()[1]
    compressed = dataset.chunks and dataset.id.get_create_plist().get_nfilters()
    return bool(compressed and dataset.nbytes > cache_bytes)


def _chunk_bytes(dataset: Any, index: Any) -> int:
    """The size of the chunks that an index touches. Axes from an ellipsis on count in full."""
    parts = index if isinstance(index, tuple) else (index,)
    leading = takewhile(lambda part: part is not ... and not isinstance(part, str), parts)
    selections = chain(leading, repeat(slice(None)))
    size: int = dataset.dtype.itemsize
    for part, length, step in zip(selections, dataset.shape, dataset.chunks, strict=False):
        taken = np.arange(*part.indices(length)) if isinstance(part, slice) else np.atleast_1d(part)
        size *= len(np.unique(taken // step)) * step
    return size
