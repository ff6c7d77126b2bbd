"""A checksum of all files of a table or stream, in their order, which moving them leaves alone.

The work is bounded, since the first saved state waits for it, and files may be far away.
"""

import os
import zlib
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from stoker.errors import unless_unreadable
from stoker.runtime.threads import current_pool
from stoker.storage import small_files
from stoker.storage.files import File
from stoker.storage.listing import files_under, is_data, is_store
from stoker.storage.paths import Paths
from stoker.storage.remote.urls import is_url

_MOST_SIZED = 1 << 14  # files whose size is looked up
_FILE_BYTES = 4 << 20  # the most that is read of one file
_PIECE = 1 << 14  # bytes from each of three places, if a file is too large to read whole


class _Effort(NamedTuple):
    files: int  # whose bytes are looked at
    size: int  # the bytes that are read from those together


_ANYWHERE = _Effort(256, _FILE_BYTES)
_LOCAL = _Effort(4096, 64 << 20)


def mark_files(paths: Sequence[str]) -> dict[str, list[object]]:
    """Return values that change if a file is changed, added, removed or put in another place.

    Those of `"files"` are the same wherever the files are. `"local_files"` are a closer look.
    """
    marks = {"files": _marks(paths, _ANYWHERE)}
    if not any(map(is_url, paths)):
        if len(paths) <= _LOCAL.files:
            paths = [file for path in paths for file in _files_of_store(path)]
        if len(paths) > 1:
            marks["local_files"] = _marks(paths, _LOCAL)
    return marks


def _files_of_store(path: str) -> list[str]:
    files = files_under(path) if is_store(path) else []
    return sorted(file for file in files if is_data(os.path.basename(file))) or [path]


def _marks(paths: Sequence[str], effort: _Effort) -> list[object]:
    read = _spread(paths, effort.files)
    each = min(effort.size // max(len(read), 1), _FILE_BYTES)
    with current_pool() as pool:
        jobs = (partial(_mark_contents, path, each) for path in read)
        marks: list[object] = list(pool.prefetch(jobs, 4 * pool.size))
    if len(read) < len(paths):  # the others are known by name, and by which share a folder
        parts = (path.replace(os.sep, "/").rpartition("/") for path in paths)
        for _, in_folder in groupby(parts, itemgetter(0)):
            marks.append(zlib.crc32(os.fsencode("/".join(name for _, _, name in in_folder))))
        marks.append(small_files.versions(Paths(_spread(paths, _MOST_SIZED)))[:, 0].tolist())
    return marks


def _spread(paths: Sequence[str], most: int) -> Sequence[str]:
    return paths if len(paths) <= most else [paths[n * len(paths) // most] for n in range(most)]


def _mark_contents(path: str, most: int) -> str:
    """Return a file's size and a checksum: beyond `most` bytes, of its start, middle and end."""
    with unless_unreadable():
        file, piece, value = File(path), min(most // 3, _PIECE), 0
        if file.crc is not None:  # the middle of a zip's member may be far to decompress
            return f"{file.size} {file.crc}"
        starts = (0, (file.size - piece) // 2, file.size - piece)
        for start, size in [(0, file.size)] if file.size <= most else [(n, piece) for n in starts]:
            value = zlib.crc32(file.read(start, size).data, value)
        return f"{file.size} {value}"
    return ""  # for a store that is a folder
