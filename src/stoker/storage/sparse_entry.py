"""Entries of the cache folder that start as holes, and are filled while they are in use.

They count against the cap at their full size from the start, so that filling never exceeds it.
"""

import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.runtime.once import PerProcess
from stoker.storage import cache_folder
from stoker.storage.cache_users import Marker
from stoker.storage.locks import locked

_creating = PerProcess(threading.Lock)  # threads would otherwise poll for the file lock


@dataclass(frozen=True)
class SparseEntry:
    """An entry's files, and the `notes` that it was made with. It is in use while this lives."""

    paths: list[str]
    notes: Any
    _marker: Marker


def load(folder: Path) -> SparseEntry | None:
    """Open an entry. Returns None if it is missing or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        body, marker = cache_folder.description(folder), Marker(folder)
        paths, sizes = [folder / name for name in body["sizes"]], list(body["sizes"].values())
        if [path.stat().st_size for path in paths] == sizes:
            cache_folder.note_found(folder, sum(sizes))
            return SparseEntry(list(map(str, paths)), body["notes"], marker)
    return None


def create(folder: Path, about: str, sizes: list[int], notes: Any) -> SparseEntry | None:
    """Make an entry with files of these sizes, or return None if there is no room for it.

    It replaces any that is there, unless that is in use. Then that is returned, with its own notes.
    """
    # The files' names are new each time. A process that outlives `stoker cache clear` then finds
    # none, where it would read the holes of a new copy as zeros.
    first = secrets.randbits(60)
    files = {f"{number}.bin": size for number, size in enumerate(sizes, first)}
    body = {"about": about, "sizes": files, "notes": notes}
    with suppress(OSError), _creating.get(), locked(cache_folder.root() / "mirrors"):
        cache_folder.evict(folder)
        if found := load(folder):
            return found
        if not cache_folder.delete(folder) or not cache_folder.reserve(folder, sum(sizes)):
            return None
        draft = cache_folder.new_draft(f"{folder.name}.{first:032x}.partial")
        try:
            for name, size in files.items():
                with (draft / name).open("wb") as file:
                    file.truncate(size)
            cache_folder.publish(draft, folder, body)
        finally:
            cache_folder.delete(draft)
        return load(folder)
    return None
