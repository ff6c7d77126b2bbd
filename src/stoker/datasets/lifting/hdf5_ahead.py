"""Says which HDF5 datasets the pool may read while the loop can do anything to their files.

A read through a memory map would kill the process if the loop truncated the file meanwhile. And
while h5py has a file open for reading, the loop cannot open it for writing. That leaves the chunks
that Stoker decodes itself, which it reads with system calls. Plain rows would take nearly twice as
long in that way as from a map, which is more than reading them ahead could hide.
"""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.arrays import Array, Ints
from stoker.errors import NoFastPath
from stoker.sources.layouts import Decoder, InChunks, Layout
from stoker.storage.files import File
from stoker.storage.remote.reading import Follow


class GuardedFile(File):
    """A file that h5py may not open while it is being read ahead."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._readers: list[None] = []  # a count that threads can change without a lock

    @contextmanager
    def without_h5py(self) -> Iterator[None]:
        self._readers.append(None)
        try:
            yield
        finally:
            self._readers.pop()

    def mapped(self) -> Array | None:
        """On Windows a map would lock the file after the user's code has closed it."""
        return None if sys.platform == "win32" else super().mapped()

    def for_library(self, follow: Follow | None = None, reads_ahead: bool = True) -> Any:
        if self._readers:
            raise NoFastPath("h5py is needed for a file that is being read ahead")
        return super().for_library(follow, reads_ahead)


@dataclass(frozen=True)
class CountingDecoder:
    """Counts what it decodes, which is nothing once all chunks are kept."""

    decoder: Decoder
    chunk_bytes: int
    _counts: list[int] = field(default_factory=list)

    def decode(self, origins: Ints) -> tuple[Ints, object]:
        self._counts.append(len(origins))
        return self.decoder.decode(origins)

    def pop_bytes(self) -> int:
        """Return the bytes that it has made since the last call."""
        return self.chunk_bytes * sum(self._counts.pop() for _ in range(len(self._counts)))


def for_reading_ahead(layout: Layout) -> tuple[Layout, CountingDecoder | None]:
    """Return the layout to read by, and its decoder if it may be read ahead."""
    from stoker.formats.arrays.hdf5.chunks import ChunkDecoder

    if isinstance(layout, InChunks) and isinstance(layout.decoder, ChunkDecoder):
        if layout.chunk_offsets is None:  # or it may be mapped
            size = math.prod(layout.chunk) * layout.dtype.itemsize
            decoder = CountingDecoder(layout.decoder, size)
            return replace(layout, decoder=decoder), decoder
    return layout, None
