"""A read-only store for zarr-python, over the files of a `Folder`."""

import math
from typing import Any

from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore

from stoker.errors import DataError
from stoker.storage.folder import Folder


class FolderStore(MemoryStore):  # type: ignore[misc]
    """Only `get` is needed to read an array. All else is inherited, and finds nothing."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(read_only=True)
        self._folder = folder
        self.largest_read = math.inf  # bytes

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        if (file := self._folder.files.get(key)) is None:
            return None
        # A request is for a range, for all from an offset on, or for a suffix.
        start = getattr(byte_range, "start", getattr(byte_range, "offset", 0))
        start = max(file.size - getattr(byte_range, "suffix", file.size), start)
        size = getattr(byte_range, "end", file.size) - start
        if size > self.largest_read:
            message = f"{size:,} bytes are far more than the array's chunks can have."
            raise DataError(f"{message} Restore the store from a good copy.", file.path)
        data = file.read(start, size)
        file.check()
        return (prototype or default_buffer_prototype()).buffer.from_bytes(data.tobytes())
