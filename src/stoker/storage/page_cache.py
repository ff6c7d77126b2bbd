"""Tells whether files are in the page cache, by whether reading them has touched the disk.

Asking beforehand does not work everywhere. `mincore` calls every page resident in a file that the
user may not write, and a read with `RWF_NOWAIT` fails on tmpfs whatever is cached.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.runtime import machine

_UNCOUNTED = ("fuse", "9p", "virtiofs")  # file systems whose reads Linux charges to no thread


def disk_reads() -> int:
    """A count that grows when this thread reads, or hints at, what is not cached. 0 off Linux."""
    if sys.platform != "linux":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


class ColdDetector:
    """Watches the reads of the files that lie beside `path`. `cold` is assumed for the first."""

    def __init__(self, path: str, cold: bool = True) -> None:
        self._path, self._cold = path, cold
        self._blind: bool | None = None

    @contextmanager
    def reading(self) -> Iterator[bool]:
        """Gives whether the read in the block should begin with hints."""
        if self._blind is None:
            self._blind = any(name in machine.file_system(self._path) for name in _UNCOUNTED)
        before = disk_reads()
        yield self._cold or self._blind
        self._cold = disk_reads() > before
