"""Access to data files: `File` for one file, and `Files` for batches of byte ranges.

A format may rely on a file's `size`, `identity` and reads. `local_path` and `mapped` are shortcuts
that a file elsewhere, as in a bucket, would not have.
"""

import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from io import BufferedReader

import numpy as np

from stoker.arrays import Array, Ints, address, distinct, ints
from stoker.errors import DataError
from stoker.runtime import machine, settings
from stoker.runtime.once import Once
from stoker.storage import ranges
from stoker.storage.listing import files_under
from stoker.storage.page_cache import ColdDetector
from stoker.storage.paths import Paths

_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class File:
    """A data file, with the size and times it had when opened. `check` detects later changes."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        status = self._status()
        self.size, self.modified = status.st_size, status.st_mtime_ns
        self._changed = status.st_ctime_ns
        self._map: Once[Array | None] = Once()

    @property
    def identity(self) -> str:
        """A string that identifies this version of the file, for cache keys.

        It includes `ctime`, because a copy can preserve the modification time but not that.
        """
        return f"{self.path} {self.size} {self.modified} {self._changed}"

    @property
    def local_path(self) -> str:
        """The path to give a library that opens the file by itself, as h5py and Arrow do."""
        return self.path

    def open(self) -> AbstractContextManager[BufferedReader]:
        """Open it as a binary stream. An `OSError` inside the block becomes a `DataError`."""
        return ranges.opened(self.path)

    def head(self, size: int) -> bytes:
        """Read its first `size` bytes, or all of a shorter file."""
        with self.open() as stream:
            return stream.read(size)

    def is_open_as(self, descriptor: int) -> bool:
        """Whether `descriptor` is open on the file now at this path, which may be a new one."""
        return os.path.samestat(os.fstat(descriptor), self._status())

    def _status(self) -> os.stat_result:
        try:
            return os.stat(self.path)
        except OSError as error:
            raise ranges.unreadable(self.path, error) from error

    def check(self) -> None:
        """Raises if the file has been written to. `ctime` is left out: `chmod` changes it too."""
        status = self._status()
        if ((size := status.st_size), status.st_mtime_ns) != (self.size, self.modified):
            how = "rewritten" if size == self.size else "truncated" if size < self.size else "grown"
            raise DataError(
                f"the file has changed since it was opened ({how}: it had {self.size:,} bytes and "
                f"has {size:,}). Let its writer finish, then call stoker.open again.",
                self.path,
            )

    def require(self, end: int, field: str | None = None) -> None:
        """Refuse metadata that points past the end of the file."""
        if end > self.size:
            raise ranges.truncated(self.path, end, self.size, field)

    def read(self, offset: int, size: int) -> Array:
        """Read exactly `size` bytes from `offset`, or raise that the file is truncated."""
        self.require(offset + size)
        data = np.empty(size, np.uint8)
        with self.open() as file:
            file.seek(offset)
            found = file.readinto(data.data)
        if found != size:
            raise ranges.truncated(self.path, offset + size, offset + found)
        return data

    def mapped(self) -> Array | None:
        """Its bytes as a memory map, or None if that is not possible or not safe."""
        return self._map.get(self._make_map)

    def _make_map(self) -> Array | None:
        if machine.is_remote(self.path):
            return None
        # Empty files cannot be mapped, nor any on some file systems.
        with self.open() as file, suppress(OSError, ValueError):
            view = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
            if hasattr(mmap, "MADV_RANDOM"):
                view.madvise(mmap.MADV_RANDOM)  # a miss then reads a page, not its neighbourhood
            _maps.add(view)
            return np.frombuffer(view, np.uint8)
        return None


class Files:
    """The files of one column, which batches of byte ranges refer to by number."""

    def __init__(self, files: Sequence[File], cold: ColdDetector | None = None) -> None:
        self.files = list(files)
        self._paths = Paths(file.path for file in files)
        self.cold = cold or ColdDetector(self.files[0].path)
        self._bases: Once[Ints | None] = Once()

    def bases(self) -> Ints | None:
        """Return the address of each file's memory map, or None if system calls must be used."""
        return self._bases.get(self._map_all) if settings.may_map() else None

    def check(self, numbers: Ints) -> None:
        """Raises if one of these files has changed."""
        for number in distinct(numbers).tolist() if len(self.files) > 1 else [0]:
            self.files[number].check()

    def hint(self, numbers: Ints, offsets: Ints, sizes: Ints) -> None:
        """Ask the OS to prefetch byte ranges, so that the disk can fetch them all at once."""
        ranges.hint(self._paths, numbers, offsets, sizes)

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        """Copies each range to the address in `targets`."""
        if len(self.files) > 1:
            order = np.argsort(numbers, kind="stable")
            numbers, offsets = numbers[order], offsets[order]
            sizes, targets = sizes[order], targets[order]
        try:
            with self.cold.reading() as cold:
                if cold:
                    self.hint(numbers, offsets, sizes)
                ranges.read(self._paths, numbers, offsets, sizes, targets)
        finally:
            self.check(numbers)  # afterwards, so that a change during the read is seen too

    def _map_all(self) -> Ints | None:
        unmapped = sum(file._map.peek() is None for file in self.files)
        if len(_maps) + unmapped > _most_maps():
            return None
        maps = [view for file in self.files if (view := file.mapped()) is not None]
        return ints([address(view) for view in maps]) if len(maps) == len(self.files) else None


def _most_maps() -> int:
    """Return the limit on memory maps. Each holds a file descriptor, which the user needs too."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(limit // 8, 512) if limit > 0 else 512


class Folder:
    """A folder whose files hold one array, each as it was when the folder was first looked into."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._files: Once[dict[str, File]] = Once()

    @property
    def files(self) -> dict[str, File]:
        """The files at any depth, by their relative paths with "/" between the parts."""
        return self._files.get(self._list)

    @property
    def identity(self) -> str:
        return " ".join(sorted(file.identity for file in self.files.values()))

    def _list(self) -> dict[str, File]:
        start = len(os.path.join(self.path, ""))
        return {path[start:].replace(os.sep, "/"): File(path) for path in files_under(self.path)}
