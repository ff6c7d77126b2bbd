"""Bytes whose total is not known beforehand: in memory while the budget allows, else on disk."""

import mmap
import tempfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from stoker.arrays import Array
from stoker.runtime import budget, settings
from stoker.storage import scratch

_STEP = 1 << 20  # the budget is asked for at least this much at a time


class _Memory(bytearray):
    """Unlike a bytearray, it can be referred to weakly."""


class Spool:
    """Append with `write`, then `finish`. With a `path`, the bytes go to that file."""

    def __init__(self, what: str, path: Path | None = None) -> None:
        self.size = self.checksum = self._admitted = 0
        self._what, self._path = what, path
        self._memory = _Memory()
        self._file: IO[bytes] | None = None

    @property
    def on_disk(self) -> bool:
        return self._file is not None

    def write(self, data: bytes | Array) -> None:
        view = data if isinstance(data, bytes) else data.ravel().view(np.uint8).data
        self.size += len(view)
        try:
            if self._file is None and (self._path or not self._make_room()):
                self._open()
            if self._file is None:
                self._memory += view
            else:
                self._file.write(view)
                self.checksum = zlib.crc32(view, self.checksum) if self._path else 0
        except OSError as error:
            self.discard()
            raise scratch.cannot_write(self._what, error) from error

    def finish(self) -> Array:
        self.write(b"")
        if self._file is None:
            return np.frombuffer(self._memory, np.uint8)
        try:
            with self._file as file:
                file.flush()
                if not self.size:
                    return np.empty(0, np.uint8)
                block = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise scratch.cannot_write(self._what, error) from error
        return np.frombuffer(block, np.uint8)

    def discard(self) -> None:
        if self._file is not None:
            getattr(self._file, "raw", self._file).close()  # without trying to flush again

    def _make_room(self) -> bool:
        lacking = self.size - self._admitted
        if lacking <= 0:
            return True
        for size in (max(lacking, min(_STEP, self.size)), lacking):
            if budget.admit(self._memory, size):
                self._admitted += size
                return True
        return False

    def _open(self) -> None:
        folder = settings.cache_dir()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("w+b") if self._path else tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.write(self._memory)
        self._memory = _Memory()
