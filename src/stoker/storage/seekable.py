"""The position of a raw stream over bytes that are no file of the system's."""

import io


class SeekableStream(io.RawIOBase):
    """A subclass's `readinto` reads from `_at`, and advances it.

    Its `repr` is its path or URL, which h5py then gives as the file's name.
    """

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size = path, size
        self._at = 0

    def __repr__(self) -> str:
        return self._path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, self._size)[whence]) < 0:
            raise OSError("cannot seek before the start")
        self._at = at
        return at
