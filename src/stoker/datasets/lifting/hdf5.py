"""Reads a batch's rows of an h5py dataset in bulk, through Stoker's own reader of HDF5."""

import math
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints
from stoker.batch.box import WHOLE
from stoker.batch.values import as_array
from stoker.datasets.lifting.ahead import COPIED_BYTES, INFLATED_BYTES, ReadsAhead
from stoker.datasets.lifting.array_rules import row_index, sliced
from stoker.datasets.lifting.hdf5_ahead import CountingDecoder, GuardedFile, for_reading_ahead
from stoker.datasets.lifting.trace import Price, Trace, price_of_hdf5_rows
from stoker.datasets.lifting.varying import Stack, numbers_in
from stoker.errors import NoFastPath
from stoker.sources.arrays import Arrays, SegmentArrays
from stoker.sources.source import Source
from stoker.storage.paths import Paths

_MOST_DATASETS = 256
_LEAST_SHARE = 1 / 8  # h5py does the read if less of each row is wanted


def is_h5py(value: object, *names: str) -> bool:
    """Whether a value is of exactly one of these classes of h5py."""
    return is_h5py_class(type(value), *names)


def is_h5py_class(kind: object, *names: str) -> bool:
    """This goes by name, so that h5py need not be imported, and a patch is not taken for it."""
    return isinstance(kind, type) and kind.__name__ in names and kind.__module__.startswith("h5py.")


@dataclass(frozen=True, eq=False)
class _Opened:
    file: GuardedFile
    source: Source
    decoder: CountingDecoder | None  # if it may be read ahead
    shape: tuple[int, ...]
    price: Price

    def rows(self, rows: Ints, ahead: ReadsAhead) -> Array:
        if self.decoder is None:
            ahead.refuse_in_rehearsal()
            return self._read(rows)
        key, files = (self, rows.tobytes()), [Paths([self.file.path])]
        if ahead.is_rehearsing:
            ahead.begin(key, files, partial(self._read_without_h5py, rows))
        ahead.refuse_in_rehearsal()
        found: Array | None = ahead.take(key, files)
        found = self._read(rows) if found is None else found
        ahead.count(self.decoder.pop_bytes() / INFLATED_BYTES + found.nbytes / COPIED_BYTES, 1)
        return found

    def _read(self, rows: Ints) -> Array:
        return as_array(self.source.read(rows, {"x": WHOLE})["x"])

    def _read_without_h5py(self, rows: Ints) -> Array:
        with self.file.without_h5py():
            return self._read(rows)


@dataclass
class Hdf5Sources:
    """A source for each HDF5 dataset that has been read, by the version of its file.

    The sources outlive the user's h5py handles, and must not keep those handles open.
    """

    _by_name: dict[tuple[str, str], _Opened] = field(default_factory=dict)
    _by_handle: dict[int, tuple[weakref.ref[Any], _Opened]] = field(default_factory=dict)
    _members: dict[int, tuple[weakref.ref[Any], dict[str, Any]]] = field(default_factory=dict)

    def look_up(self, group: Any, name: str) -> Any:
        """Return `group[name]`, and remember it for as long as the user has the group.

        h5py makes a new handle each time, and learning about one takes longer than most reads.
        """
        if (key := id(group)) not in self._members:
            self._members[key] = weakref.ref(group, partial(_forget, weakref.ref(self), key)), {}
        members = self._members[key][1]
        if name in members and group.id.valid and members[name].id.valid:
            return members[name]
        found = group[name]
        # Closing the group's file would leave that of an external link open.
        if len(members) < _MOST_DATASETS and found.id.fileno == group.id.fileno:
            if _is_read_only(group.file):
                members[name] = found
        return found

    def read(self, dataset: Any, key: Any, trace: Trace, ahead: ReadsAhead) -> Stack:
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
        values = opened.rows(rows.flatten(), ahead)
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
        from stoker.formats.arrays.hdf5.datasets import is_plain_file

        # First, so that a file that is replaced meanwhile is not taken for the one that is open.
        file = GuardedFile((handle := dataset.file).filename)
        if not is_plain_file(handle) or dataset.is_virtual or dataset.external:
            raise NoFastPath(
                "its HDF5 file is open for writing, has been replaced, or is not one plain file"
            )
        if not dataset.shape or numbers_in(np.empty(0, dataset.dtype)) is None:
            raise NoFastPath(f"its HDF5 dataset holds {dataset.dtype}")
        key = file.path, dataset.name
        if key not in self._by_name or self._by_name[key].file.identity != file.identity:
            if len(self._by_name) >= _MOST_DATASETS:
                raise NoFastPath("it reads too many HDF5 datasets")
            self._by_name[key] = _opened(dataset, file)
        return self._by_name[key]


def _forget(sources: weakref.ref[Hdf5Sources], key: int, _group: object) -> None:
    if (alive := sources()) is not None:
        del alive._members[key]


def _is_read_only(handle: Any) -> bool:
    return bool(handle.mode == "r" and not handle.swmr_mode)


def _opened(dataset: Any, file: GuardedFile) -> _Opened:
    from stoker.formats.arrays.hdf5.datasets import layout_of

    layout, decoder = for_reading_ahead(layout_of(dataset, file))
    source = Arrays([SegmentArrays("", {"x": layout})], 0)
    row_bytes = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    price = price_of_hdf5_rows(row_bytes, bool(dataset.compression))
    return _Opened(file, source, decoder, dataset.shape, price)
