"""Saves what a pass over a file has found, such as its lines or chunks, in the cache folder."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from stoker.arrays import Array
from stoker.errors import shown
from stoker.storage import cache
from stoker.storage.cache_folder import CannotWrite


class IndexedFile(Protocol):
    """A `File`, whose own module needs this one for the indexes of archives."""

    path: str
    is_remote: bool

    @property
    def identity(self) -> str: ...


class FileIndex(NamedTuple):
    """Some arrays, and `notes` that JSON can store."""

    arrays: list[Array]
    notes: Any = None


def saved(
    file: IndexedFile, what: str, scan: Callable[[], FileIndex], recipe: object = None
) -> FileIndex:
    """Load the index of this version of a file, or `scan` the file and save the result.

    `what` names the index in messages. `recipe` is whatever else it depends on.
    """
    scanned: FileIndex | None = None

    def build(new_spool: cache.NewSpool) -> dict[str, Any]:
        nonlocal scanned
        scanned = scanned or scan()  # if the entry is evicted at once, this is called again
        for array in scanned.arrays:
            new_spool().write(array)
        forms = [(array.dtype.str, array.shape) for array in scanned.arrays]
        return {"file": file.identity, "forms": forms, "notes": scanned.notes}

    # The key leaves out the file's version, so that a new index replaces the old one.
    key = hashlib.blake2b(ascii((what, shown(file.path), recipe)).encode(), digest_size=16)
    about = f"{what} of {file.path}"
    try:
        entry = cache.get(key.hexdigest(), about, build, lambda old: old["file"] == file.identity)
    except CannotWrite:
        return scanned or scan()
    if scanned:
        return scanned
    pairs = zip(entry.arrays, entry.notes["forms"], strict=True)
    arrays = [data.view(dtype).reshape(shape).copy() for data, (dtype, shape) in pairs]
    return FileIndex(arrays, entry.notes["notes"])


def saved_if_remote(file: IndexedFile, what: str, scan: Callable[[], list[Array]]) -> list[Array]:
    """Return an index that is quick to make from a disk, and takes many requests from a bucket."""
    if not file.is_remote:
        return scan()
    return saved(file, what, lambda: FileIndex(scan())).arrays
