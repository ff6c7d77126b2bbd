"""Tells whether files are in the page cache, by whether reading them has touched the disk.

Asking beforehand does not work everywhere. `mincore` calls every page resident in a file that the
user may not write, and a read with `RWF_NOWAIT` fails on tmpfs whatever is cached.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.runtime import machine

_UNCOUNTED = ("fuse", "9p", "virtiofs")  # file systems whose reads Linux charges to no thread
_SECTORS_PER_PAGE = 8
_HINTS_PER_MISS = 512  # this many hints take about as long as waiting for one page from the disk


def disk_reads() -> int:
    """The sectors of 512 bytes that this thread has had the disk read so far. 0 off Linux."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


class ColdDetector:
    """Predicts that a read will miss the page cache if the previous one did.

    `path` is any file on the file system in question, and `cold` is the guess for the first read.
    """

    def __init__(self, path: str, cold: bool = True) -> None:
        self._path = path
        self._cold = cold
        self._uncounted: bool | None = None

    @contextmanager
    def reading(self, ranges: int = 1) -> Iterator[bool]:
        """Watch the read inside `with`. Yields whether it should prefetch its `ranges` first.

        A few misses among many ranges do not count: a hint for each range would cost more.
        """
        if self._uncounted is None:
            self._uncounted = any(name in machine.file_system(self._path) for name in _UNCOUNTED)
        before = disk_reads()
        yield self._cold or self._uncounted
        self._cold = (disk_reads() - before) / _SECTORS_PER_PAGE > ranges / _HINTS_PER_MISS
