"""Access to data files: `File` for one file, and `Files` for batches of byte ranges.

A file is on a local or mounted disk, or an object in a bucket. Formats need not know which.
"""

import mmap
import os
import shutil
import uuid
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from io import BufferedReader
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, address, distinct, ints
from stoker.errors import DataError, shown
from stoker.runtime import machine, settings
from stoker.runtime.once import Once
from stoker.storage import cache_folder, ranges
from stoker.storage.change_time import version_of
from stoker.storage.page_cache import ColdDetector
from stoker.storage.paths import Paths
from stoker.storage.remote import catalog, urls
from stoker.storage.remote.object_set import ObjectSet
from stoker.storage.remote.reading import Follow, ObjectStream, StoredObject
from stoker.storage.remote.urls import is_url

_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class File:
    """A data file, with the size and times it had when opened. `check` detects later changes."""

    _start: int | None = None  # a checksum of its first bytes, as they were when first read
    _checked: int | None = None  # the `ctime` at which they were last compared

    def __new__(cls, path: str = "") -> "File":
        return object.__new__(RemoteFile if is_url(path) else cls)

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        try:
            self.size, self.modified, self.changed = version_of(self.path)
        except OSError as error:
            raise ranges.unreadable(self.path, error) from error
        self._map: Once[Array | None] = Once()

    @property
    def identity(self) -> str:
        """A string that identifies this version of the file, for cache keys.

        It includes `ctime`, because a copy can preserve the modification time but not that.
        """
        return f"{self.path} {self.size} {self.modified} {self.changed}"

    def for_library(self, follow: Follow | None = None, reads_ahead: bool = True) -> Any:
        """Return a context with the path or file object to give a library such as h5py or Arrow.

        If the file is far away, `follow` is shown what is read, and returns offsets to prefetch.
        """
        return nullcontext(self.path)

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        """Open it as a binary stream. An `OSError` inside `with` becomes a `DataError`."""
        with ranges.opened(self.path) as stream:
            if self._start is None:
                self._start = _checksum_of_start(stream)
            yield stream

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
        """Raises if the file has been written to.

        A copy can preserve `mtime`, and `chmod` changes `ctime` too, so then the bytes decide.
        """
        status = self._status()
        is_same = ((size := status.st_size), status.st_mtime_ns) == (self.size, self.modified)
        if is_same and status.st_ctime_ns not in (self.changed, self._checked):
            with self.open() as stream:
                if is_same := _checksum_of_start(stream) == self._start:
                    self._checked = status.st_ctime_ns
        if not is_same:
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


def _checksum_of_start(stream: BufferedReader) -> int:
    return zlib.crc32(stream.peek()[:4096])


class RemoteFile(File):
    """An object, at the version that it had when it was opened. Every request checks that."""

    def __init__(self, path: str) -> None:
        bucket, key = catalog.locate(path)
        self.stored = StoredObject(bucket.group_of(key), key)
        self.path = urls.join(bucket.store.root, key)
        self.size = self.stored.info.size

    @property
    def identity(self) -> str:
        store, info = self.stored.group.store, self.stored.info
        return f"{shown(self.path)} {store.identity} {info.size} {info.version}"

    def for_library(self, follow: Follow | None = None, reads_ahead: bool = True) -> Any:
        return ObjectStream(self.stored, self.path, follow, reads_ahead)

    @contextmanager
    def local_copy(self) -> Iterator[str]:
        """Yield the path of a temporary copy that has the object's name."""
        draft = cache_folder.new_draft(f"{uuid.uuid4().hex}.stoker.partial")
        path = draft / (os.path.basename(self.stored.key) or "data")
        try:
            with self.open() as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy, 1 << 22)
            yield str(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        with BufferedReader(self.for_library()) as stream:
            yield stream

    def head(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(min(size, self.size))

    def check(self) -> None:
        """Do nothing: bytes of another version are refused as they arrive."""

    def read(self, offset: int, size: int) -> Array:
        self.require(offset + size)
        data = self.stored.start_reading(offset, offset + size).result()
        return np.frombuffer(data, np.uint8).copy()

    def mapped(self) -> Array | None:
        """Download all of it into its mirror, if it has one."""
        if self.stored.group.mirror is None:
            return None
        return np.frombuffer(self.stored.start_reading(0, self.size).result(), np.uint8)


class Files:
    """The files of one column, which batches of byte ranges refer to by number."""

    def __init__(self, files: Sequence[File], cold: ColdDetector | None = None) -> None:
        self.files = list(files)
        self._paths = Paths(file.path for file in files)
        self.cold = cold or ColdDetector(self.files[0].path)
        self._bases: Once[Ints | None] = Once()
        self._sizes = ints([file.size for file in files])
        remote = [isinstance(file, RemoteFile) for file in files]
        self._is_remote = np.array(remote) if any(remote) else None
        self._objects: Once[ObjectSet] = Once()

    @staticmethod
    def of_segments(files: Sequence[File]) -> tuple["Files", Ints]:
        """Return the distinct files among those of some segments, and each segment's number."""
        by_path = {file.path: file for file in files}
        numbers = {path: number for number, path in enumerate(by_path)}
        return Files(list(by_path.values())), ints([numbers[file.path] for file in files])

    @property
    def are_downloaded_again(self) -> bool:
        """Whether some are objects without a mirror, so that each read of them takes a request."""
        return self._is_remote is not None and not self._remote().all_mirrored

    def explain(self) -> str:
        if self._is_remote is not None:
            return "from the store for each read" if self.are_downloaded_again else "from a mirror"
        return "with system calls" if self.bases() is None else "through a memory map"

    def bases(self) -> Ints | None:
        """Return the address of each file's memory map, or None if `read` must be used.

        A read at those addresses belongs inside `reading_maps`.
        """
        if self._is_remote is None:
            return self._bases.get(self._map_all) if settings.may_map() else None
        is_mapped = self._is_remote.all() and self._remote().all_mirrored
        return self._remote().addresses if is_mapped else None

    @contextmanager
    def reading_maps(self, numbers: Ints, offsets: Ints, reach: int, dense: bool) -> Iterator[None]:
        """Prepare to read, inside `with`, up to `reach` bytes from each offset.

        Only `dense` reads, which skip few of those bytes, are worth a hint to the disk.
        """
        if self._is_remote is not None:
            sizes = np.minimum(reach, self._sizes[numbers] - offsets)
            self._remote().need(numbers, offsets, sizes)
            yield
            return
        self.check(numbers)
        with self.cold.reading(len(numbers)) as cold:
            if cold and dense:
                self.hint(numbers, offsets, np.full(len(numbers), reach))
            yield
        self.check(numbers)  # a file cut short meanwhile may have read as zeros

    def check(self, numbers: Ints) -> None:
        """Raises if one of these files has changed."""
        for number in distinct(numbers).tolist() if len(self.files) > 1 else [0]:
            self.files[number].check()

    def hint(self, numbers: Ints, offsets: Ints, sizes: Ints) -> None:
        """Ask the OS to prefetch byte ranges, so that the disk can fetch them all at once."""
        ranges.hint(self._paths, numbers, offsets, sizes)

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        """Copies each range to the address in `targets`."""
        if self._is_remote is not None:
            far, wanted = self._is_remote[numbers], (offsets, sizes, targets)
            # A mirror is read through a map, with no check of the bounds.
            for position in np.flatnonzero(far & (offsets + sizes > self._sizes[numbers]))[:1]:
                self.files[numbers[position]].require(offsets[position] + sizes[position])
            among_remote = (np.cumsum(self._is_remote) - 1)[numbers[far]]
            self._remote().read(among_remote, *(each[far] for each in wanted))
            if far.all():
                return
            numbers, offsets, sizes, targets = (each[~far] for each in (numbers, *wanted))
        if len(self.files) > 1:
            order = np.argsort(numbers, kind="stable")
            numbers, offsets = numbers[order], offsets[order]
            sizes, targets = sizes[order], targets[order]
        try:
            with self.cold.reading(len(numbers)) as cold:
                if cold:
                    self.hint(numbers, offsets, sizes)
                ranges.read(self._paths, numbers, offsets, sizes, targets)
        finally:
            self.check(numbers)  # afterwards, so that a change during the read is seen too

    def _remote(self) -> ObjectSet:
        files = (file for file in self.files if isinstance(file, RemoteFile))
        return self._objects.get(lambda: ObjectSet([file.stored for file in files]))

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
