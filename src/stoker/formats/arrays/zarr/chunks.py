"""Finds the chunks of a Zarr array, in a file each or in shards, and decodes them."""

import math
import operator
import re
from dataclasses import dataclass, field

import numpy as np

from stoker.arrays import Array, Ints, address, groups, ints, offsets_of
from stoker.errors import DataError
from stoker.formats.arrays.zarr.metadata import Encoding, Sharding
from stoker.importing import import_extra
from stoker.runtime.once import Once
from stoker.storage.file_sets import Files
from stoker.storage.files import File
from stoker.storage.folder import Folder

_UNWRITTEN = -1  # the offset and size of an absent chunk in a shard's index: all bits are set


@dataclass(frozen=True)
class _StoredFiles:
    """The files that exist, sorted by their number in the grid, and the indexes read so far."""

    files: Files | None
    numbers: Ints
    sizes: Ints
    indexes: dict[int, Ints] = field(default_factory=dict)


@dataclass(frozen=True)
class ZarrDecoder:
    """The `Decoder` of one array. `name` is its field, for errors."""

    folder: Folder
    name: str
    encoding: Encoding
    _stored: Once[_StoredFiles] = field(default_factory=Once)
    _fill: Once[Array] = field(default_factory=Once)

    def decode(self, origins: Ints) -> tuple[Ints, object]:
        stored, encoding = self._stored.get(self._list_files), self.encoding
        files, offsets, sizes = self._locate(stored, origins)
        exists, addresses = sizes != _UNWRITTEN, np.zeros(len(origins), np.int64)
        if not exists.all():
            fill = self._fill.get(lambda: np.full(encoding.chunk, encoding.fill, encoding.dtype))
            addresses[~exists] = address(fill)
        if stored.files is None or not exists.any():
            return addresses, None
        files, sizes = files[exists], sizes[exists]
        starts = offsets_of(sizes)
        owner: Array | None = np.empty(starts[-1], np.uint8)
        assert owner is not None
        found = address(owner) + starts[:-1]
        stored.files.read(files, offsets[exists], sizes, found)
        raw = math.prod(encoding.chunk) * encoding.dtype.itemsize
        for codec in encoding.filters:
            found, sizes, owner = codec.undo(found, sizes, raw + 8)
        if len(bad := np.flatnonzero(sizes != raw)):
            origin = origins[exists][bad[0]].tolist()
            message = (
                f"the chunk at {tuple(origin)} is truncated or damaged: it does not decode to "
                f"{raw:,} bytes. Restore the file from a good copy."
            )
            raise DataError(message, stored.files.files[files[bad[0]]].path, self.name, origin[0])
        addresses[exists] = found
        return addresses, owner

    @property
    def _file_shape(self) -> tuple[int, ...]:
        return self.encoding.sharding.shape if self.encoding.sharding else self.encoding.chunk

    @property
    def _grid(self) -> list[int]:
        return [
            -(-n // step) for n, step in zip(self.encoding.shape, self._file_shape, strict=True)
        ]

    def _locate(self, stored: _StoredFiles, origins: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each chunk's file, and its offset and size there."""
        in_grid, in_file = np.divmod(origins, self._file_shape)
        numbers = np.ravel_multi_index(tuple(in_grid.T), self._grid)
        files = np.searchsorted(stored.numbers, numbers)
        exists = stored.numbers[files] == numbers
        offsets, sizes = np.zeros_like(files), np.where(exists, stored.sizes[files], _UNWRITTEN)
        if (sharding := self.encoding.sharding) is None or stored.files is None:
            return files, offsets, sizes
        for number, picks in groups(np.where(exists, files, -1)):
            if number >= 0:
                if number not in stored.indexes:
                    stored.indexes[number] = self._read_index(stored.files.files[number], sharding)
                in_shard = tuple((in_file[picks] // self.encoding.chunk).T)
                offsets[picks], sizes[picks] = stored.indexes[number][in_shard].T
        return files, offsets, sizes

    def _list_files(self) -> _StoredFiles:
        encoding, grid, found = self.encoding, self._grid, {}
        digits = re.escape(encoding.separator).join(["(0|[1-9][0-9]*)"] * len(grid))
        pattern = re.compile(re.escape(encoding.prefix) + digits)
        strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        for name, file in self.folder.files.items():
            coordinates = (
                list(map(int, match.groups())) if (match := pattern.fullmatch(name)) else grid
            )
            if all(map(operator.lt, coordinates, grid)):  # an array that was shrunk may leave files
                found[sum(map(operator.mul, coordinates, strides))] = file
        numbers = sorted(found)
        files = [found[number] for number in numbers]
        # The last entry matches no chunk, so that a search ends inside.
        ends = ints([*numbers, np.iinfo(np.int64).max]), ints([*(file.size for file in files), 0])
        return _StoredFiles(Files(files) if files else None, *ends)

    def _read_index(self, file: File, sharding: Sharding) -> Ints:
        """Return the offset and size of each chunk of a shard, on a last axis."""
        grid = [a // b for a, b in zip(sharding.shape, self.encoding.chunk, strict=True)]
        size = 16 * math.prod(grid)
        total = size + 4 * sharding.has_checksum
        file.check()
        data = file.read(0 if sharding.index_first else max(file.size - total, 0), total)
        index = ints(data[:size].view("<i8").reshape(*grid, 2))
        offsets, sizes = index[(index != _UNWRITTEN).any(axis=-1)].T
        intact = ((offsets >= 0) & (sizes >= 0) & (sizes <= file.size - offsets)).all()
        if intact and sharding.has_checksum:
            crc32c = import_extra("google_crc32c", "zarr", "A sharded Zarr array")
            intact = crc32c.value(data[:size].tobytes()) == data[size:].view("<u4")[0]
        if not intact:
            message = (
                "the index of this shard is truncated or damaged. Restore it from a good copy."
            )
            raise DataError(message, file.path, self.name)
        return index
