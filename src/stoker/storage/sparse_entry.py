"""Entries of the cache folder that start as holes, and are filled while they are in use.

They count against the cap at their full size from the start, so that filling never exceeds it.
"""

import json
import shutil
import time
from contextlib import suppress
from pathlib import Path

from stoker.storage import cache_folder
from stoker.storage.locks import locked

_RECOUNT_SECONDS = 2.0

# For a cache folder and its cap: the room that was left, and when that was counted.
_room: dict[tuple[Path, int], tuple[int, float]] = {}


def open_or_create(folder: Path, about: str, sizes: list[int], number: int) -> int | None:
    """Return the number of an entry's first file, or None if there is no room for a new entry.

    Its files have consecutive numbers and these `sizes`. Those of a new one start at `number`.
    """
    if (found := _existing(folder, sizes)) is not None:
        return found
    with locked(cache_folder.root() / "mirrors"):
        if (found := _existing(folder, sizes)) is not None:
            return found
        if not _reserve(sum(sizes)) or not cache_folder.delete(folder):
            return None
        draft = cache_folder.new_draft(f"{folder.name}.{number:032x}.partial")
        try:
            for each, size in enumerate(sizes, number):
                with (draft / f"{each}.bin").open("wb") as file:
                    file.truncate(size)
            (draft / "entry.json").write_text(
                json.dumps({"body": {"about": about, "first": number}})
            )
            cache_folder.unmark_all(draft)
            with suppress(OSError):  # without locks, another process may have been first
                draft.rename(folder)
        finally:
            cache_folder.delete(draft)
    return _existing(folder, sizes)


def _existing(folder: Path, sizes: list[int]) -> int | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        first = int(json.loads((folder / "entry.json").read_bytes())["body"]["first"])
        if [(folder / f"{first + n}.bin").stat().st_size for n in range(len(sizes))] == sizes:
            return first
    return None


def _reserve(size: int) -> bool:
    """Make room for an entry. The folder is counted only now and then, as it may have thousands."""
    root, cap = cache_folder.root(), cache_folder.cap()
    room, counted = _room.get((root, cap), (0, -_RECOUNT_SECONDS))
    if size <= cap and (time.monotonic() - counted >= _RECOUNT_SECONDS or size > room):
        room = min(cap - cache_folder.evict_down_to(cap - size), shutil.disk_usage(root).free)
        counted = time.monotonic()
    _room[root, cap] = room - size * (size <= room), counted
    return size <= room
