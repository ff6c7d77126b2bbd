"""Decodes bzip2 with `indexed_bzip2`, which takes a fifth of the time of libbz2 or less.

Its serial reader is used, although that holds the GIL while it decodes. The parallel one silently
skips a later stream whose first marker is damaged, and has threads that a fork would lose.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from stoker.errors import NoFastPath
from stoker.runtime.threads import check_stopped


def pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the decoded bytes, or raise `NoFastPath` unless the file is whole streams to its end.

    The reader gives out a bzip2 block's bytes before it has compared their checksum. So pieces are
    held back until it has moved on to the next block.
    """
    import indexed_bzip2

    compressed = _CompressedInput(file)
    unchecked: list[bytes] = []
    position = 0
    try:
        with indexed_bzip2.open(compressed, parallelization=1) as reader:
            while piece := reader.read(size):
                check_stopped()
                if reader.tell_compressed() != position:
                    position = reader.tell_compressed()
                    yield from unchecked
                    unchecked.clear()
                unchecked.append(piece)
            last_bit = max(reader.block_offsets())
    except (RuntimeError, ValueError) as error:
        if str(error).startswith("Python call failed"):
            raise compressed.failure from None
        raise NoFastPath(str(error)) from error
    if last_bit != 8 * file.seek(0, io.SEEK_END):  # the reader drops whatever starts no stream
        raise NoFastPath("other bytes follow a stream")
    yield from unchecked


class _CompressedInput(io.RawIOBase):
    """A file without its descriptor, which the reader would wait on while it holds the GIL.

    The reader turns whatever a call raises into a `ValueError`, so `failure` keeps the original.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.failure: BaseException = KeyboardInterrupt()  # only a signal escapes `_noting_failure`

    def read(self, size: int = -1) -> bytes:
        with self._noting_failure():
            return self._file.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._noting_failure():
            return self._file.seek(offset, whence)

    def seekable(self) -> bool:
        return True

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failure = error
            raise
