"""`Folder`: the files of a store, such as a Zarr array's chunks, held to one version."""

import os
import time

from stoker.errors import DataError, unless_unreadable
from stoker.runtime import machine
from stoker.runtime.once import Once
from stoker.storage.files import File
from stoker.storage.listing import STORE_MARKERS, files_under, joined, list_folder
from stoker.storage.remote.urls import is_url


class Folder:
    """A folder whose files hold one array, as they were when it was opened, or else an error.

    A local one is listed at the first read, since it may hold millions of chunks.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._opened = time.time_ns()
        self._files: Once[dict[str, File]] = Once()
        if is_url(path):
            list_folder(path, whole_tree=True)  # a listing fixes the objects' versions
        self._metadata = {} if is_url(path) else self._read_metadata()

    @property
    def files(self) -> dict[str, File]:
        """The files at any depth, by their relative paths with "/" between the names."""
        return self._files.get(self._list)

    @property
    def identity(self) -> str:
        return " ".join(sorted(file.identity for file in self.files.values()))

    def _read_metadata(self) -> dict[str, bytes]:
        """Return the files by which the others are decoded. A copy may keep their times."""
        found = {}
        for name in STORE_MARKERS:
            with unless_unreadable():
                found[name] = (file := File(joined(self.path, name))).head(file.size)
        return found

    def _list(self) -> dict[str, File]:
        start = len(joined(self.path, ""))
        files = {path[start:].replace(os.sep, "/"): File(path) for path in files_under(self.path)}
        if is_url(self.path):
            return files
        # A file server's clock may be ahead of this machine's. A chmod alters only `changed`.
        now = self._opened if machine.is_remote(self.path) else time.time_ns()
        is_newer = (self._opened < min(f.modified, f.changed) <= now for f in files.values())
        if self._read_metadata() != self._metadata or any(is_newer):
            raise DataError(
                "the store has changed since it was opened. Let its writer finish, then call "
                "stoker.open again.",
                self.path,
            )
        return files
