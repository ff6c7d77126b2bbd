"""Finds and decodes a dataset's chunks without h5py's global lock, with h5py as the fallback."""

import ctypes
import math
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, offsets_of
from stoker.codecs.filters import ChunkFilter
from stoker.errors import DataError
from stoker.formats.arrays.hdf5.access import opened
from stoker.runtime import libraries
from stoker.runtime.once import Once
from stoker.runtime.progress import progress
from stoker.runtime.threads import check_stopped
from stoker.sources.layouts import SliceDecoder
from stoker.storage import file_indexes
from stoker.storage.file_sets import Files
from stoker.storage.files import File

_SAMPLE_CHUNKS = 8  # chunks that are compared with h5py's on opening
# Python ints that are collected before they are packed into an array.
_FLUSH_INTS = 1 << 14
# Chunks above which they are listed by a compiled callback.
_MANY_CHUNKS = 10_000


@dataclass(frozen=True)
class _ChunkIndex:
    """The chunks that exist, sorted by their number in the grid."""

    files: Files
    numbers: Ints
    masks: Ints
    offsets: Ints
    sizes: Ints


@dataclass(frozen=True)
class ChunkDecoder:
    """Reads chunks straight from the file and undoes their filters. `h5py` is the fallback."""

    h5py: SliceDecoder
    file: File
    name: str
    shape: tuple[int, ...]
    filters: list[ChunkFilter]
    _index: Once[_ChunkIndex | None] = field(default_factory=Once)
    _fill: Once[Array] = field(default_factory=Once)

    @property
    def _grid(self) -> list[int]:
        return [-(-size // step) for size, step in zip(self.shape, self.h5py.chunk, strict=True)]

    def decode(self, origins: Ints) -> tuple[Ints, object]:
        """Decode the chunks at `origins`. Returns their addresses, and what owns that memory."""
        found = self._index.get(self._make_index)
        if found is None:
            return self.h5py.decode(origins)
        numbers = np.ravel_multi_index(tuple((origins // self.h5py.chunk).T), self._grid)
        entries = np.searchsorted(found.numbers, numbers)
        exists = found.numbers[entries] == numbers
        addresses = np.zeros(len(origins), np.int64)
        addresses[exists], owners = self._decode_stored(found, entries[exists], origins[exists])
        if not exists.all():
            origin = origins[~exists][0]
            addresses[~exists] = address(self._fill.get(lambda: self._make_fill(origin)))
        if not addresses.all():
            failed = addresses == 0
            addresses[failed], owner = self.h5py.decode(origins[failed])
            owners.append(owner)
        return addresses, owners

    def offsets(self) -> Ints | None:
        """Return where each chunk of a dataset without filters is, or None if any is missing."""
        found = self._index.get(self._make_index)
        if found is None or len(found.offsets) < math.prod(self._grid):
            return None
        size = math.prod(self.h5py.chunk) * self.h5py.dtype.itemsize
        return found.offsets if (found.sizes == size).all() else None

    def _decode_stored(
        self, found: _ChunkIndex, entries: Ints, origins: Ints
    ) -> tuple[Ints, list[Any]]:
        """Decode chunks that exist in the file. An address is 0 where h5py must do it."""
        raw = math.prod(self.h5py.chunk) * self.h5py.dtype.itemsize
        sizes, masks = found.sizes[entries], found.masks[entries]
        starts = offsets_of(sizes)
        stored = np.empty(starts[-1], np.uint8)
        addresses = address(stored) + starts[:-1]
        owners: list[Any] = [stored]
        found.files.read(np.zeros_like(sizes), found.offsets[entries], sizes, addresses)
        if self.filters:  # an edge chunk may be stored unfiltered, and its mask does not say so
            sizes[(sizes == raw) & (origins + self.h5py.chunk > self.shape).any(axis=1)] = -1
        for number, step in reversed(list(enumerate(self.filters))):
            # A set bit in a chunk's mask means that the writer skipped that filter.
            picks = np.flatnonzero((masks >> number & 1 == 0) & (sizes >= 0))
            undone = step.undo(addresses[picks], sizes[picks], raw + 8)
            addresses[picks], sizes[picks], owner = undone
            owners.append(owner)
            # h5py is not asked again, since it would inflate the chunk to any size.
            if step.is_codec and len(bad := picks[sizes[picks] < 0]):
                raise self._damaged(origins[bad[0]].tolist(), raw)
        return np.where(sizes == raw, addresses, 0), owners

    def _damaged(self, origin: list[int], raw: int) -> DataError:
        message = (
            f"the chunk at {tuple(origin)} is damaged: it fails its checksum, or does not decode "
            f"within its limit of {raw:,} bytes. Restore the file from a good copy."
        )
        return DataError(message, self.file.path, self.name.lstrip("/"), origin[0])

    def _make_fill(self, origin: Ints) -> Array:
        """Make the contents of an unwritten chunk, from the value that h5py reads there."""
        with opened(self.file) as handle:
            dataset = handle[self.name]
            item = dataset[tuple(origin[: dataset.ndim].tolist())]
        return np.full(self.h5py.chunk, item, self.h5py.dtype)

    def _make_index(self) -> _ChunkIndex | None:
        """Index the chunks. Returns None if HDF5's list is unavailable or unreliable."""
        self.file.check()
        [table] = file_indexes.saved_if_remote(
            self.file, f"The chunk map of {self.name}", self._list
        )
        if table.ndim == 1:
            return None
        origins = np.zeros((len(table), len(self.shape)), np.int64)
        origins[:, : table.shape[1] - 3] = table[:, 3:]
        numbers = np.ravel_multi_index(tuple((origins // self.h5py.chunk).T), self._grid)
        order = np.argsort(numbers, kind="stable")
        numbers = np.append(numbers[order], np.iinfo(np.int64).max)  # so that a search ends inside
        if not np.diff(numbers).all():
            return None
        return _ChunkIndex(
            Files([self.file]), numbers, *(table[order, column] for column in range(3))
        )

    def _list(self) -> list[Array]:
        """Return a row for each chunk, or a flat array if HDF5's list cannot be used."""
        with opened(self.file) as handle:
            dataset = handle[self.name]
            table = _list_chunks(dataset) if hasattr(dataset.id, "chunk_iter") else None
            return [table if table is not None and self._matches_file(dataset, table) else ints([])]

    def _matches_file(self, dataset: Any, table: Ints) -> bool:
        """Check the chunk list against the file, and compare a few chunks with h5py's.

        Some versions of HDF5 report wrong coordinates, or offsets without the user block.
        """
        offsets, sizes, origins = table[:, 1], table[:, 2], table[:, 3:]
        on_grid = (origins >= 0) & (origins < dataset.shape) & (origins % dataset.chunks == 0)
        in_file = (offsets >= 0) & (sizes > 0) & (sizes <= self.file.size - offsets)
        if not (on_grid.all() and in_file.all()):
            return False
        picks = np.linspace(0, len(table) - 1, min(_SAMPLE_CHUNKS, len(table)))
        for mask, offset, size, *origin in table[np.unique(picks.astype(int))].tolist():
            try:
                theirs = dataset.id.read_direct_chunk(origin)
            except (OSError, RuntimeError, ValueError):
                return False
            if theirs != (mask, self.file.read(offset, size).tobytes()):
                return False
        return True


def _list_chunks(dataset: Any) -> Ints | None:
    """Return a row for each chunk: its filter mask, offset, size and origin. None on failure."""
    total = math.prod(-(-n // step) for n, step in zip(dataset.shape, dataset.chunks, strict=True))
    # The C path allocates a row for every possible chunk, so a huge sparse grid must not take it.
    # Nor can it pass on the errors of a Python file object.
    if dataset.file.driver != "fileobj" and _MANY_CHUNKS < total < dataset.file.id.get_filesize():
        if (table := _list_in_c(dataset, total)) is not None:
            return table
    tables: list[Ints] = []
    flat: list[int] = []
    width = 3 + dataset.ndim

    def flush() -> None:
        check_stopped()
        tables.append(np.fromiter(flat, np.int64, len(flat)).reshape(-1, width))
        advance(len(tables[-1]))
        flat.clear()

    def note(chunk: Any) -> None:
        flat.extend(chunk[1:])
        flat.extend(chunk[0])
        if len(flat) > _FLUSH_INTS:
            flush()

    try:
        with progress(f"Mapping the chunks of {dataset.name}", total) as advance:
            dataset.id.chunk_iter(note)
            flush()
    except (OSError, RuntimeError, TypeError, OverflowError):
        return None
    return np.concatenate(tables)


def _list_in_c(dataset: Any, most: int) -> Ints | None:
    """List the chunks with a compiled callback, if h5py's HDF5 exports `H5Dchunk_iter`."""
    found = libraries.exported("h5py.defs", "H5Dchunk_iter")
    lock = getattr(h5py._objects, "phil", None)
    if found is None or lock is None or h5py.version.hdf5_version_tuple < (1, 14):
        return None
    table = np.empty((most, 3 + dataset.ndim), np.int64)
    notes = ints([address(table), *table.shape, 0])
    iterate = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)(int(found[0]))
    note = kernels.io.listing.note_chunk.address
    # h5py serializes all calls into HDF5 with this lock, and a direct call must hold it too.
    with lock:
        status = iterate(dataset.id.id, 0, note, address(notes))
    return None if status else table[: notes[3]]
