"""Reads many small files, without the cost of a `File` for each."""

import hashlib
import os
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, slices
from stoker.errors import DataError
from stoker.runtime import libraries, machine
from stoker.storage import ranges
from stoker.storage.archives.member_set import MemberSet
from stoker.storage.archives.members import SIZE, STORED_SIZE, are_readable
from stoker.storage.change_time import version_of
from stoker.storage.file_sets import Files
from stoker.storage.files import Archive, File, RemoteFile, locate_member
from stoker.storage.page_cache import ColdDetector
from stoker.storage.paths import ARCHIVE_END, Paths
from stoker.storage.remote import browsing, catalog
from stoker.storage.remote.messages import EXTENT
from stoker.storage.remote.object_set import ObjectSet
from stoker.storage.remote.store import MissingObject
from stoker.storage.remote.urls import is_url

_CPU_CACHE = 1 << 20  # bytes that stay in it

_cold_detectors: dict[str, ColdDetector] = {}  # by the type of file system


def are_read_whole(paths: Paths) -> bool:
    """Whether whole files are read instead of pieces: objects, members, and all on Windows."""
    return libraries.libc() is None or not paths.are_on_disk


def download(paths: Paths, files: Ints) -> None:
    """Have the mirrors fetch the small objects among some files, all at once."""
    if not paths.has_urls:
        return
    in_archives, others = _by_archive(paths := paths.take(files))
    for archive, _, numbers in in_archives:
        small = numbers[(numbers >= 0) & (archive.index.table[numbers, STORED_SIZE] <= EXTENT)]
        if isinstance(archive.file, RemoteFile) and len(small):
            with suppress(DataError):
                starts, sizes = (
                    _member_set(archive).starts(small),
                    archive.index.table[small, STORED_SIZE],
                )
                ObjectSet([archive.file.stored]).need(np.zeros_like(small), starts, ints(sizes))
    if named := list(filter(is_url, paths.take(others))):
        browsing.look_up(named)
        found = filter(None, map(_object_or_none, named))
        if small := [file.stored for file in found if file.size <= EXTENT]:
            sizes = ints([each.info.size for each in small])
            with suppress(DataError):  # the row that needs the bad one will say so
                ObjectSet(small).need(np.arange(len(small)), np.zeros_like(sizes), sizes)


def _object_or_none(path: str) -> RemoteFile | None:
    with suppress(MissingObject):
        return RemoteFile(path)
    return None


class _InArchive(NamedTuple):
    """The `positions` of some paths, and their members' `numbers`, which are -1 if missing."""

    archive: Archive
    positions: Ints
    numbers: Ints


def _by_archive(paths: Paths) -> tuple[list[_InArchive], Ints]:
    """Group the members among some paths. Also return the positions of all the other paths."""
    if not paths.may_have_members:
        return [], np.arange(len(paths))
    found, others, left = [], list[int](), np.arange(len(paths))
    if located := locate_member(paths[0]):  # mostly all are in one archive, and plainly spelt
        numbers = (archive := located[0]).index.find_after(
            os.path.join(archive.file.path, ""), paths
        )
        found.append(_InArchive(archive, left[numbers >= 0], numbers[numbers >= 0]))
        left = left[numbers < 0]
    by_start: dict[str, dict[int, str]] = {}
    for position in left.tolist():
        path = paths[position]
        end = max((each.end() for each in ARCHIVE_END.finditer(path)), default=0)
        by_start.setdefault(path[:end], {})[position] = path[end:].replace(os.sep, "/")
    for start, names in by_start.items():
        if located := locate_member(start):
            numbers = located[0].index.find(located[1] + name for name in names.values())
            found.append(_InArchive(located[0], ints([*names]), numbers))
        else:
            others += names
    return found, ints(others)


def _member_set(archive: Archive, cold: ColdDetector | None = None) -> MemberSet:
    table = archive.index.table
    homes = np.broadcast_to(np.int64(0), len(table))
    return MemberSet(table, Files([archive.file], cold), homes, archive.path_of)


def read_each(paths: Paths, starts: Ints, sizes: Ints, targets: Ints) -> None:
    """Copy one range of each file to its target."""
    fresh = ColdDetector(paths[0], cold=False)
    cold = _cold_detectors.setdefault(machine.file_system(paths[0]), fresh)
    in_archives, others = _by_archive(paths)
    for archive, positions, numbers in in_archives:
        for bad in positions[~_are_readable(archive, numbers)].tolist():
            File(paths[bad])  # which raises, and says why
        wanted = (each[positions] for each in (starts, sizes, targets))
        _member_set(archive, cold).read(numbers, *wanted)
    if len(others):
        rest = paths.take(others) if in_archives else paths
        _read_each(rest, starts[others], sizes[others], targets[others], cold)


def _are_readable(archive: Archive, numbers: Ints) -> Array:
    are_found = numbers >= 0
    are_found[are_found] = are_readable(archive.index.table[numbers[are_found]])
    return are_found


def _read_each(paths: Paths, starts: Ints, sizes: Ints, targets: Ints, cold: ColdDetector) -> None:
    numbers = np.arange(len(sizes))
    if paths.has_urls:
        Files([File(path) for path in paths], cold).read(numbers, starts, sizes, targets)
        return
    with cold.reading() as is_cold:
        if is_cold:
            ranges.hint(paths, numbers, starts, sizes)
        ranges.read(paths, numbers, starts, sizes, targets)


def hint(paths: Paths, files: Ints, most_bytes: int) -> None:
    """Ask the OS to prefetch the first `most_bytes` of each file."""
    ranges.hint(paths, files, np.zeros_like(files), np.full(len(files), most_bytes))


def versions(paths: Paths) -> Ints:
    """Return each file's size, two words for its version, and its inode. A missing file has -1s."""
    in_archives, others = _by_archive(paths)
    if not in_archives:
        return _versions(paths)
    found = np.full((len(paths), 4), -1)
    found[others] = _versions(paths.take(others))
    for archive, positions, numbers in in_archives:
        good = _are_readable(archive, numbers)
        found[positions[good]] = versions(Paths([archive.file.path]))
        found[positions[good], 0] = archive.index.table[numbers[good], SIZE]
    return found


def _versions(paths: Paths) -> Ints:
    found, done = np.full((len(paths), 4), -1), 0
    if paths.has_urls:
        browsing.look_up(filter(is_url, paths))
    elif (statx := libraries.statx()) is not None:
        done = kernels.io.files.status(
            statx, paths.text, paths.starts, np.empty(32, np.int64), found
        )
    for number, path in enumerate(islice(paths, done, None) if done < len(paths) else (), done):
        if is_url(path):
            bucket, key = catalog.locate(path)
            if info := bucket.info(key):
                version = ascii((bucket.store.identity, key, info.version)).encode()
                words = np.frombuffer(hashlib.blake2b(version, digest_size=16).digest(), np.int64)
                found[number] = info.size, *words, 0
            continue
        with suppress(OSError):
            found[number] = *version_of(path), os.stat(path).st_ino % 2**63
    return found


def read_pieces(
    paths: Paths, files: Ints, most_bytes: int, members: tuple[int, Array, Ints], pieces: Ints
) -> Array:
    """Read the same pieces from each file that has the expected `members`.

    Returns which files had them, and so were read. See `kernels.io.members.read` for the arguments.
    """
    if (libc := libraries.libc()) is not None and paths.are_on_disk:
        return kernels.io.members.read(libc, paths.text, paths.starts[files], *members, pieces)
    # Python reads a few files at a time, and the kernel takes them apart while the CPU has them.
    sections = slices(len(files), _CPU_CACHE // most_bytes)
    memory, alike = np.empty((sections[0].stop, most_bytes), np.uint8), []
    for section in sections:
        pairs = zip(files[section].tolist(), memory, strict=False)
        sizes = [_read_whole(paths[file], row) for file, row in pairs]
        loaded = np.stack([address(memory) + most_bytes * np.arange(len(sizes)), sizes], 1)
        alike.append(kernels.io.members.extract(loaded, *members, pieces))
        pieces[:, 3] += len(sizes) * pieces[:, 2]  # the addresses of the next rows
    return np.concatenate(alike)


def _read_whole(path: str, row: Array) -> int:
    """Read a file into `row`. Returns its size, or 0 if it is unreadable or may not have fit."""
    try:
        if is_url(path) or ARCHIVE_END.search(path):
            size = whole.size if (whole := File(path)).size < len(row) else 0
            row[:size] = whole.read(0, size)
            return size
        with open(path, "rb", buffering=0) as file:
            return file.readinto(row.data) % len(row)
    except (OSError, DataError):  # the caller reads it again by itself, and can then name the fault
        return 0
