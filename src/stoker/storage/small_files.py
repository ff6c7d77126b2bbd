"""Reads many small files, without the cost of a `File` for each."""

import hashlib
import os
from contextlib import suppress
from itertools import islice

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, slices
from stoker.errors import DataError
from stoker.runtime import libraries, machine
from stoker.storage import ranges
from stoker.storage.archives.members import SIZE, STORED_SIZE
from stoker.storage.change_time import version_of
from stoker.storage.file_sets import Files
from stoker.storage.files import File, RemoteFile
from stoker.storage.member_paths import find_members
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
    members, others = find_members(paths := paths.take(files))
    few = np.flatnonzero(members.are_readable & (members.table[:, STORED_SIZE] <= EXTENT))
    if len(few) and members.are_objects:
        with suppress(DataError):
            homes, sizes = members.homes[few], ints(members.table[few, STORED_SIZE])
            members.objects().need(homes, members.as_set().starts(few), sizes)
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


def read_each(paths: Paths, starts: Ints, sizes: Ints, targets: Ints) -> None:
    """Copy one range of each file to its target."""
    fresh = ColdDetector(paths[0], cold=False)
    cold = _cold_detectors.setdefault(machine.file_system(paths[0]), fresh)
    if not paths.may_have_members:
        _read_each(paths, starts, sizes, targets, cold)
        return
    members, others = find_members(paths)
    if len(positions := members.positions):
        for bad in positions[~members.are_readable].tolist():
            File(paths[bad])  # which raises, and says why
        wanted = (each[positions] for each in (starts, sizes, targets))
        members.as_set(cold).read(np.arange(len(positions)), *wanted)
    if len(others):
        _read_each(paths.take(others), starts[others], sizes[others], targets[others], cold)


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
    if not paths.may_have_members:
        return _versions(paths)
    members, others = find_members(paths)
    found, good = np.full((len(paths), 4), -1), members.are_readable
    found[others] = _versions(paths.take(others))
    of_archives = versions(Paths(each.path for each in members.archives))
    found[members.positions[good]] = of_archives[members.homes[good]]
    found[members.positions[good], 0] = members.table[good, SIZE]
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
