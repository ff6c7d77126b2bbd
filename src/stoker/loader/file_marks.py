"""A checksum of all files of a table or stream, in their order, which moving them leaves alone.

The work is bounded, since the first saved state waits for it, and files may be far away.
"""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby

from stoker.errors import DataError
from stoker.runtime.threads import current_pool
from stoker.storage import small_files
from stoker.storage.files import File
from stoker.storage.paths import Paths

_MOST_SIZED = 1 << 14  # files whose size is looked up
_MOST_READ = 256  # files whose bytes are looked at
_BYTES = 4 << 20  # read from those together


def mark_files(paths: Sequence[str]) -> list[object]:
    """Return values that change if a file is changed, added, removed or put in another place."""
    read = _spread(paths, _MOST_READ)
    with current_pool() as pool:
        jobs = (partial(_mark_contents, path, _BYTES // len(read)) for path in read)
        marks: list[object] = list(pool.prefetch(jobs, 4 * pool.size))
    if len(read) < len(paths):  # the others are known by name, and by which share a folder
        parts = [path.replace(os.sep, "/").rpartition("/") for path in paths]
        marks.append("/".join(name for _, _, name in parts))
        marks.append([len(list(run)) for _, run in groupby(folder for folder, _, _ in parts)])
        marks.append(small_files.versions(Paths(_spread(paths, _MOST_SIZED)))[:, 0].tolist())
    return marks


def _spread(paths: Sequence[str], most: int) -> Sequence[str]:
    return paths if len(paths) <= most else [paths[n * len(paths) // most] for n in range(most)]


def _mark_contents(path: str, most: int) -> str:
    """Return a file's size and a checksum of `most` bytes from its start, middle and end."""
    with suppress(DataError):
        file, piece, value = File(path), most // 3, 0
        starts = (0, (file.size - piece) // 2, file.size - piece)
        for start, size in [(0, file.size)] if file.size <= most else [(n, piece) for n in starts]:
            value = zlib.crc32(file.read(start, size).data, value)
        return f"{file.size} {value}"
    return os.path.basename(path)  # of a store that is a folder
