"""One encoded item, which is read only as far as a medium asks."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, TypeVar

import numpy as np

from stoker.arrays import Array, Ints, address
from stoker.batch import buffers
from stoker.batch.values import size_of_object
from stoker.errors import REPLACE_IT, BadItem
from stoker.storage.file_sets import Files
from stoker.storage.files import File

Parsed = TypeVar("Parsed")

_MOST_REMEMBERED = 32 << 20  # bytes, of headers and indexes
_ENTRY_BYTES = 1024
_MOST_GROWTH, _ALWAYS_FINE = 2000, 10**9  # gzip shrinks an empty mask 1,030 times


class _Remembered:
    """What has been parsed lately, by the items' keys. It starts anew when it is full."""

    def __init__(self) -> None:
        self._found: dict[object, Any] = {}
        self._size = 0

    def get(self, key: object, parse: Callable[[], Parsed]) -> Parsed:
        if (found := self._found.get(key)) is None:
            found = parse()
            self._size += _ENTRY_BYTES + size_of_object(found)
            if self._size > _MOST_REMEMBERED:
                self._found, self._size = {}, 0
            self._found[key] = found
        return found


_remembered = _Remembered()


@dataclass(frozen=True, eq=False)
class Item:
    """A file, or bytes in memory, or both. `key` changes when its content does."""

    key: bytes
    size: int
    path: str | None = None
    data: Array | None = None

    @staticmethod
    def of_file(file: File) -> "Item":
        return Item(ascii(file.identity).encode(), file.size, file.path)

    @cached_property
    def file(self) -> File:
        assert self.path is not None
        return File(self.path)

    def parsed(self, parse: Callable[["Item"], Parsed]) -> Parsed:
        """Return `parse(self)`, which is remembered, since a crop asks for a header twice."""
        return _remembered.get((self.key, parse), lambda: parse(self))

    def read(self, start: int = 0, size: int | None = None) -> Array:
        """Return some bytes, not to be written to. At the end there may be fewer than `size`."""
        start = min(max(start, 0), self.size)
        size = self.size - start if size is None else min(size, self.size - start)
        return self.file.read(start, size) if self.data is None else self.data[start:][:size]

    def read_runs(self, starts: Ints, size: int) -> Array:
        """Return a row of `size` bytes from each start. All must lie within the item."""
        if self.data is not None:
            return np.lib.stride_tricks.sliding_window_view(self.data, size)[starts]
        out = buffers.scratch(len(starts) * size)
        targets = address(out) + size * np.arange(len(starts))
        Files([self.file]).read(np.zeros_like(starts), starts, np.full_like(starts, size), targets)
        return out.reshape(len(starts), size)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.file.open() if self.data is None else io.BytesIO(self.data.data) as stream:
            yield stream

    @contextmanager
    def for_library(self, as_stream: bool = False) -> Iterator["str | LibraryStream"]:
        """Give a path if it is on a disk, which a library reads without the GIL, else a stream."""
        if self.path is not None and not as_stream and self.file.has_path:
            yield self.file.path
        else:
            with self.open() as stream, LibraryStream(stream) as guarded:
                yield guarded

    def check_growth(self, decoded: int, remedy: str) -> None:
        """Refuse to decode an absurd number of bytes, before they fill the memory."""
        if decoded > max(_MOST_GROWTH * self.size, _ALWAYS_FINE):
            raise BadItem(
                f"it would decode to {decoded:,} bytes, over the limit, which is both "
                f"{_MOST_GROWTH:,} times its size and 1 GB. If that is right, {remedy}."
            )


class LibraryStream:
    """A stream for a library in C, which would take a failed read for the end of the file.

    The error is raised when `with` ends, in place of whatever the library has made of it.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._error: BaseException | None = None

    def __enter__(self) -> "LibraryStream":
        return self

    def __exit__(self, *_: object) -> None:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback would form a cycle with this stream

    def read(self, size: int) -> bytes:
        try:
            return b"" if self._error else self._stream.read(size)
        except BaseException as error:
            self._error = error
            return b""

    def seek(self, offset: int, whence: int = 0) -> int:
        try:  # a damaged file points anywhere
            return -1 if abs(offset) >> 60 else self._stream.seek(offset, whence)
        except (OSError, ValueError):
            return -1

    def tell(self) -> int:
        return self._stream.tell()


def damaged(reason: object) -> BadItem:
    return BadItem(f"it is truncated or damaged ({reason}). {REPLACE_IT}")
