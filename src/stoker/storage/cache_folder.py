"""The cache folder: private to the user, and kept under its cap by evicting what is not in use.

Each entry is a folder `<key>.stoker` of numbered binary files and `entry.json`. It is written under
a name that ends in `.partial`.
"""

import json
import os
import re
import shutil
import threading
import time
import zlib
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.runtime import settings
from stoker.runtime.notices import notice
from stoker.runtime.once import PerProcess
from stoker.storage.cache_users import Marker, forget_the_dead, is_in_use

_ENTRY = re.compile(r"[0-9a-f]{32}\.stoker((\.[0-9a-f]{32})?\.partial)?")
_CONTENT = re.compile(r"\d+\.bin|entry\.json|.+\.user")
_DEFAULT_SHARE = 0.25  # of the disk
_FEW_ENTRIES = 16  # which are simply counted every time
_NEW_DRAFT_SECONDS = 60  # in which one may not be marked as in use yet

_drafts: dict[Path, Marker] = {}


@dataclass(frozen=True)
class ListedEntry:
    """An entry or draft found in the cache folder. Its `holes` are bytes that take no disk yet."""

    path: Path
    size: int
    holes: int
    last_used: float

    @property
    def about(self) -> str:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(description(self.path)["about"])
        return "unfinished or damaged"


class CannotWrite(DataError):
    """The cache folder is full, or is not ours to write to."""


def root() -> Path:
    """Return the cache folder. A new one is private, since it holds copies of the user's data."""
    folder = settings.cache_dir()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def new_draft(name: str) -> Path:
    """Create an empty folder for an entry, which is in use until it is published or deleted.

    It has private permissions of its own, since the user may have chosen a public cache folder.
    """
    delete(draft := root() / name)
    draft.mkdir(mode=0o700, exist_ok=True)
    _drafts[draft] = Marker(draft)
    return draft


def publish(draft: Path, folder: Path, body: dict[str, Any]) -> None:
    """Describe a finished draft and rename it, unless another process has been first."""
    (draft / "entry.json").write_text(json.dumps({"body": body, "checksum": _checksum(body)}))
    _drafts.pop(draft, None)
    with suppress(OSError):
        draft.rename(folder)


def description(folder: Path) -> Any:
    """Return what an entry was published with. Raises if that is missing or damaged."""
    saved = json.loads((folder / "entry.json").read_bytes())
    if saved["checksum"] != _checksum(saved["body"]):
        raise ValueError("the description fails its checksum")
    return saved["body"]


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body).encode())


def entries() -> list[ListedEntry]:
    """List the entries and drafts in the cache folder, ignoring everything else there."""
    found = []
    for folder in sorted(settings.cache_dir().glob("*.stoker*")):
        if _ENTRY.fullmatch(folder.name) and not folder.is_symlink():
            with suppress(OSError):  # it is no folder, or another process is removing it
                files = [each.stat() for each in _contents(folder)]
                size, holes = sum(each.st_size for each in files), sum(map(_holes, files))
                found.append(ListedEntry(folder, size, holes, folder.stat().st_mtime))
    return found


def _holes(file: os.stat_result) -> int:
    return max(file.st_size - 512 * getattr(file, "st_blocks", file.st_size), 0)


def cap() -> int:
    chosen = settings.disk()
    return int(shutil.disk_usage(root()).total * _DEFAULT_SHARE) if chosen is None else chosen


class _Census:
    """The entries' sizes, from one listing and what this process has seen since.

    A listing for each new entry would take quadratic time. So one serves until there have been half
    as many changes as it found entries, or for ten times as long as it took, if that ends sooner.
    """

    def __init__(self) -> None:
        began = time.monotonic()
        forget_the_dead(root())
        kept = (entry for entry in entries() if not _is_abandoned(entry) or not evict(entry.path))
        listed = sorted(kept, key=lambda entry: entry.last_used)
        self.sizes = {entry.path: entry.size for entry in listed}
        self.total = sum(self.sizes.values())
        free = shutil.disk_usage(root()).free
        self.disk_limit = self.total - sum(entry.holes for entry in listed) + free
        self._unchecked = deque(self.sizes)  # oldest first
        self._unused = OrderedDict[Path, int]()  # older still, with their sizes
        self._unused_bytes = 0
        self._changes_left = len(listed) // 2 if len(listed) > _FEW_ENTRIES else 0
        self._markers_removed = Marker.removed
        self._expires = time.monotonic() + max(10 * (time.monotonic() - began), 2)

    def serves_again(self) -> bool:
        """Count a change. So does each entry that this process has let go of."""
        self._changes_left -= 1
        released = Marker.removed - self._markers_removed
        return released <= self._changes_left and time.monotonic() < self._expires

    def note(self, folder: Path, size: int) -> None:
        if folder not in self.sizes:
            self._unchecked.append(folder)
        self.total += max(size - self.sizes.get(folder, 0), 0)
        self.sizes[folder] = max(size, self.sizes.get(folder, 0))

    def could_evict_down_to(self, limit: int) -> bool:
        """Find the least recently used entries that nobody uses. Return whether they suffice."""
        while self.total - self._unused_bytes > limit and self._unchecked:
            if not is_in_use(folder := self._unchecked.popleft()):
                self._unused[folder] = self.sizes.get(folder, 0)
                self._unused_bytes += self._unused[folder]
        return self.total - self._unused_bytes <= limit

    def evict_down_to(self, limit: int) -> bool:
        """Evict such entries, and return whether that has sufficed."""
        while self.total > limit:
            self.could_evict_down_to(limit)
            if not self._unused:
                return False
            folder, size = self._unused.popitem(last=False)
            self._unused_bytes -= size
            evict(folder)
        return True


def _is_abandoned(entry: ListedEntry) -> bool:
    """A killed job leaves its drafts, and on Windows a temporary file outlasts its map."""
    return entry.path.suffix == ".partial" and time.time() - entry.last_used > _NEW_DRAFT_SECONDS


_censuses: dict[Path, _Census] = {}  # by cache folder
_counting = PerProcess(threading.RLock)


def _census() -> _Census:
    census = _censuses.get(folder := settings.cache_dir())
    if census is None or not census.serves_again():
        census = _censuses[folder] = _Census()
    return census


def reserve(folder: Path, size: int) -> bool:
    """Make room for an entry that is not needed, under the cap and on the disk, if there is any."""
    with _counting.get():
        census = _census()
        others = min(cap(), census.disk_limit) - size
        if fits := census.could_evict_down_to(others) and census.evict_down_to(others):
            census.note(folder, size)
        return fits


def note_found(folder: Path, size: int) -> None:
    """Count an entry that another rank may have made since the last listing."""
    with _counting.get():
        if census := _censuses.get(folder.parent):
            census.note(folder, size)


def note_written(folder: Path, size: int) -> None:
    """Hold the cache folder to its cap, or give a notice if running jobs need more."""
    with _counting.get():
        (census := _census()).note(folder, size)
        if not census.evict_down_to(limit := cap()):
            notice(
                f"What running jobs keep in {settings.cache_dir()} is more than its cap of "
                f"{settings.size_text(limit)}. To allow for that, raise stoker.configure(disk=...)."
            )


def evict(folder: Path) -> bool:
    """Delete an entry and its lock file, unless it is in use."""
    return not is_in_use(folder) and _delete_with_lock(folder)


def remove(entry: ListedEntry) -> bool:
    """Delete an entry and its lock file, for `stoker cache clear`.

    Returns False if it is being built, or is in use on Windows.
    """
    return evict(entry.path) if entry.path.suffix == ".partial" else _delete_with_lock(entry.path)


def _delete_with_lock(folder: Path) -> bool:
    if is_gone := delete(folder):
        with suppress(OSError):
            folder.with_name(folder.name.partition(".")[0] + ".stoker.lock").unlink()
    return is_gone


def delete(folder: Path) -> bool:
    """Delete an entry's own files, and its folder unless somebody has put other files in it.

    Returns False if permission is denied, as it is on Windows for a file that is mapped.
    """
    _drafts.pop(folder, None)
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted(each.path for each in _contents(folder)):
                Path(path).unlink(missing_ok=True)
    except PermissionError:
        return False
    with suppress(OSError):
        folder.rmdir()
    if census := _censuses.get(folder.parent):
        census.total -= census.sizes.pop(folder, 0)
    return True


def cannot_write(what: str, error: OSError) -> CannotWrite:
    """Make the error for a failed write to the cache folder."""
    return CannotWrite(
        f"{what} cannot be written to the cache folder ({error.strerror or error}). Make room "
        "there, as with `stoker cache clear`; or choose another folder with "
        "stoker.configure(cache_dir=...) or STOKER_CACHE_DIR; or raise the memory budget.",
        str(settings.cache_dir()),
    )


def _contents(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return [each for each in found if _CONTENT.fullmatch(each.name)]
