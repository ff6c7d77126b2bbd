"""Reads a batch's rows of an h5py dataset in bulk, through Stoker's own reader of HDF5."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.batch.box import WHOLE
from stoker.batch.values import as_array
from stoker.datasets.lifting.array_rules import row_index, sliced
from stoker.datasets.lifting.trace import Price, Trace, price_of_hdf5_rows
from stoker.datasets.lifting.varying import Stack, numbers_in
from stoker.errors import NoFastPath
from stoker.formats.arrays import memory
from stoker.formats.options import Options
from stoker.sources.source import Source
from stoker.storage.files import File

_MOST_DATASETS = 256
_LEAST_SHARE = 1 / 8  # h5py does the read if less of each row is wanted


def is_h5py(value: object, *names: str) -> bool:
    """Whether a value is of exactly one of these classes of h5py."""
    return is_h5py_class(type(value), *names)


def is_h5py_class(kind: object, *names: str) -> bool:
    """This goes by name, so that h5py need not be imported, and a patch is not taken for it."""
    return isinstance(kind, type) and kind.__name__ in names and kind.__module__.startswith("h5py.")


@dataclass(frozen=True)
class _Opened:
    file: File
    source: Source
    shape: tuple[int, ...]
    price: Price


@dataclass
class Hdf5Sources:
    """A source for each HDF5 dataset that has been read, by the version of its file.

    The sources outlive the user's h5py handles, and must not keep those handles open.
    """

    _by_name: dict[tuple[str, str], _Opened] = field(default_factory=dict)
    _by_handle: dict[int, tuple[weakref.ref[Any], _Opened]] = field(default_factory=dict)

    def read(self, dataset: Any, key: Any, trace: Trace) -> Stack:
        """Return `dataset[index, ...]` or `dataset[start:stop, ...]` for each row."""
        opened = self._find(dataset)
        opened.file.check()
        length, *row_shape = opened.shape
        index = row_index(key, length)
        if index is None or None in index.rest:
            raise NoFastPath(
                "it indexes an HDF5 dataset by more than a row or a window, and slices"
            )
        rows, rest = index.starts, index.rest
        if rest and np.broadcast_to(0, row_shape)[rest].size < _LEAST_SHARE * math.prod(row_shape):
            raise NoFastPath("it reads only a little of each row of an HDF5 dataset")
        if index.window is not None:
            rows = rows[:, None] + np.arange(index.window)
            rest = (slice(None), *rest)
        trace.add(opened.price)
        values = as_array(opened.source.read(rows.ravel(), {"x": WHOLE})["x"])
        whole_rows = Stack(values.reshape(*rows.shape, *row_shape), "numpy")
        if (found := sliced(whole_rows, rest) if rest else whole_rows) is None:
            raise NoFastPath("it indexes an HDF5 dataset in a way that is not known")
        return Stack(np.ascontiguousarray(found.array), "numpy")

    def _find(self, dataset: Any) -> _Opened:
        if id(dataset) in self._by_handle:
            handle, opened = self._by_handle[id(dataset)]
            if dataset.id.valid and handle() is dataset:
                return opened
        opened = self._open(dataset)
        if len(self._by_handle) >= _MOST_DATASETS:
            self._by_handle.clear()
        self._by_handle[id(dataset)] = weakref.ref(dataset), opened
        return opened

    def _open(self, dataset: Any) -> _Opened:
        handle = dataset.file
        is_read_only = handle.mode == "r" and not handle.swmr_mode
        if not is_read_only or handle.driver != "sec2" or dataset.is_virtual or dataset.external:
            raise NoFastPath("its HDF5 file is open for writing, or is not one plain file")
        if not dataset.shape or numbers_in(np.empty(0, dataset.dtype)) is None:
            raise NoFastPath(f"its HDF5 dataset holds {dataset.dtype}")
        file = File(handle.filename)
        if not file.is_open_as(handle.id.get_vfd_handle()):
            raise NoFastPath("its HDF5 file has been replaced since it was opened")
        key = file.path, dataset.name
        if key not in self._by_name or self._by_name[key].file.identity != file.identity:
            if len(self._by_name) >= _MOST_DATASETS:
                raise NoFastPath("it reads too many HDF5 datasets")
            source = memory.open_source({"x": dataset}, Options())
            row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
            price = price_of_hdf5_rows(row_bytes, bool(dataset.compression))
            self._by_name[key] = _Opened(file, source, dataset.shape, price)
        return self._by_name[key]
