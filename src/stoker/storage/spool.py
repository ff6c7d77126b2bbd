"""An append-only buffer that stays in memory while the budget allows, and then spills to disk."""

import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np

from stoker.arrays import Array
from stoker.runtime import budget, settings
from stoker.runtime.notices import notice
from stoker.storage import cache_folder
from stoker.storage.cache_users import clean_up_after
from stoker.storage.memory_maps import map_file

STRIPE = 1 << 18  # bytes that have a checksum of their own
_EVICTION_INTERVAL = 1 << 26  # bytes after which the cache folder is held to its cap again


class _ReservedBytes(bytearray):
    """A bytearray that holds its share of the memory budget while any array refers to it."""

    def __init__(self) -> None:
        self.reservation = budget.Reservation()


class Spool:
    """Collects bytes of unknown total size: append with `write`, then call `finish`.

    `what` describes them in messages. With a `path`, they go straight to that file and get
    checksums. The file is opened for each write, so that many spools do not use up descriptors.
    """

    def __init__(self, what: str, path: Path | None = None) -> None:
        self.size = 0
        self.checksums: list[int] = []
        self._what = what
        self._path = path
        self._persistent = path is not None
        self._memory = _ReservedBytes()
        self._remove_file: Callable[[], object] = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._remove_file()

    def write(self, data: bytes | Array) -> None:
        view = memoryview(data) if isinstance(data, bytes) else data.ravel().view(np.uint8).data
        if self._persistent:
            self._add_to_checksums(view)
        self.size += len(view)
        if self._path is None and self._memory.reservation.grow(len(view)):
            self._memory += view
            return
        try:
            with open(self._path or self._spill(), "ab") as file:
                file.write(self._memory)
                file.write(view)
            if (
                len(self._memory)
                or self.size // _EVICTION_INTERVAL > (self.size - len(view)) // _EVICTION_INTERVAL
            ):
                self._memory = _ReservedBytes()
                self._note_size()
        except OSError as error:
            self._remove_file()
            raise cache_folder.cannot_write(self._what, error) from error

    def finish(self) -> Array:
        """Return all the bytes. If they are in a temporary file, it is mapped and then unlinked."""
        if self._path is None:
            return np.frombuffer(self._memory, np.uint8)
        try:
            self._note_size()
            return map_file(self._path)
        except OSError as error:
            raise cache_folder.cannot_write(self._what, error) from error
        finally:
            self._remove_file()

    def _note_size(self) -> None:
        assert self._path is not None
        cache_folder.note_written(self._path.parent, self.size)

    def _spill(self) -> Path:
        """Choose a temporary file in the cache folder, and return its path."""
        folder = cache_folder.new_draft(f"{uuid.uuid4().hex}.stoker.partial")
        self._path = folder / "0.bin"
        self._remove_file = clean_up_after(self, cache_folder.delete, folder)
        notice(
            f"{self._what} takes more than the memory budget has room for, so it is kept in "
            f"{settings.cache_dir()}."
        )
        return self._path

    def _add_to_checksums(self, view: memoryview) -> None:
        at = self.size
        while len(view):
            room = STRIPE - at % STRIPE
            so_far = self.checksums.pop() if room < STRIPE else 0
            self.checksums.append(zlib.crc32(view[:room], so_far))
            view, at = view[room:], at + room
