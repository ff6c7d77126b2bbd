"""The cache folder: private to the user, and kept under its cap by evicting what is not in use.

Each entry is a folder `<key>.stoker` of numbered binary files and `entry.json`. It is written under
a name that ends in `.partial`. A process that uses one puts a file `<host>-<pid>-<n>.user` in it.
"""

import itertools
import json
import math
import os
import re
import shutil
import socket
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from stoker.errors import DataError
from stoker.runtime import settings
from stoker.runtime.notices import notice

_ENTRY = re.compile(r"[0-9a-f]{32}\.stoker((\.[0-9a-f]{32})?\.partial)?")
_CONTENT = re.compile(r"\d+\.bin|entry\.json|.+\.user")
_MARKER = re.compile(r"(.*)-(\d+)-\d+\.user")
_DEFAULT_SHARE = 0.25  # of the disk
_MARKER_LIFETIME = 7 * 24 * 3600  # seconds for which a process on another machine is taken to live

_marker_numbers = itertools.count()
_unchecked_bytes: dict[Path, float] = {}


@dataclass(frozen=True)
class ListedEntry:
    """An entry or draft found in the cache folder, with its size in bytes."""

    path: Path
    size: int
    last_used: float

    @property
    def about(self) -> str:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads((self.path / "entry.json").read_bytes())["body"]["about"])
        return "unfinished or damaged"


def root() -> Path:
    """Return the cache folder. A new one is private, since it holds copies of the user's data."""
    folder = settings.cache_dir()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def new_draft(name: str) -> Path:
    """Create an empty folder for an entry, marked as in use.

    It has private permissions of its own, since the user may have chosen a public cache folder.
    """
    delete(draft := root() / name)
    draft.mkdir(mode=0o700, exist_ok=True)
    _new_marker(draft).touch()
    return draft


def mark_used(folder: Path, user: object) -> None:
    """Keeps an entry from being evicted while `user` lives, and makes it the most recent."""
    with suppress(OSError):  # a cache that we cannot write to can still be read
        # Creating a file also updates the folder's mtime, by which eviction is ordered.
        (mark := _new_marker(folder)).touch()
        clean_up_after(user, _remove_marker, mark)


def clean_up_after(
    owner: object, remove: Callable[[Path], object], path: Path
) -> Callable[[], object]:
    """Calls `remove(path)` once: when `owner` dies, or when the result is called."""
    pid = os.getpid()

    def clean_up() -> None:
        if os.getpid() == pid:  # a forked child has a copy of the finalizer, but the parent goes on
            remove(path)

    return weakref.finalize(owner, clean_up)


def entries() -> list[ListedEntry]:
    """List the entries and drafts in the cache folder, ignoring everything else there."""
    found = []
    for folder in sorted(settings.cache_dir().glob("*.stoker*")):
        if _ENTRY.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with suppress(OSError):  # another process is removing it
                size = sum(path.stat().st_size for path in _contents(folder))
                found.append(ListedEntry(folder, size, folder.stat().st_mtime))
    return found


def is_in_use(folder: Path) -> bool:
    """Whether a live process has marked an entry as in use.

    A process on another machine cannot be looked up, so its marker counts until it is a week old.
    """
    for path in folder.glob("*.user"):
        with suppress(OSError):
            if (user := _MARKER.fullmatch(path.name)) and user[1] == socket.gethostname():
                if psutil.pid_exists(int(user[2])):
                    return True
            elif time.time() - path.stat().st_mtime < _MARKER_LIFETIME:
                return True
    return False


def cap() -> int:
    chosen = settings.disk()
    return int(shutil.disk_usage(root()).total * _DEFAULT_SHARE) if chosen is None else chosen


def evict_down_to(size: int) -> int:
    """Evicts the least recently used entries that nobody uses, and returns the bytes left."""
    listed = sorted(entries(), key=lambda entry: entry.last_used)
    total = sum(entry.size for entry in listed)
    for entry in listed:
        if total > size and not is_in_use(entry.path) and delete(entry.path):
            total -= entry.size
            entry.path.with_name(f"{entry.path.name}.lock").unlink(missing_ok=True)
    return total


def make_room() -> None:
    """Holds the cache folder to its cap, or gives a notice if running jobs need more."""
    if evict_down_to(limit := cap()) > limit:
        notice(
            f"What running jobs keep in {settings.cache_dir()} is more than its cap of "
            f"{settings.size_text(limit)}. To allow for that, raise stoker.configure(disk=...)."
        )


def note_added(size: int) -> None:
    """Makes room at a process's first entry, and then for each thousandth of the cap.

    That lists the whole folder, so with a small entry for each of many files it would be quadratic.
    """
    unchecked = _unchecked_bytes.get(folder := settings.cache_dir(), math.inf) + size
    if unchecked > cap() / 1000:
        unchecked = 0
        make_room()
    _unchecked_bytes[folder] = unchecked


def delete(folder: Path) -> bool:
    """Delete an entry's own files, and its folder unless somebody has put other files in it.

    Returns False if permission is denied, as it is on Windows for a file that is mapped.
    """
    try:
        for path in sorted(_contents(folder)):
            path.unlink(missing_ok=True)
    except PermissionError:
        return False
    with suppress(OSError):
        folder.rmdir()
    return True


def remove(entry: ListedEntry) -> bool:
    """Delete an entry and its lock file, for `stoker cache clear`.

    Returns False if it is being built, or is in use on Windows.
    """
    if (entry.path.suffix == ".partial" and is_in_use(entry.path)) or not delete(entry.path):
        return False
    entry.path.with_name(entry.path.name.partition(".")[0] + ".stoker.lock").unlink(missing_ok=True)
    return True


def unmark_all(folder: Path) -> None:
    """Remove the in-use markers of all processes from a folder."""
    for path in folder.glob("*.user"):
        path.unlink(missing_ok=True)


def cannot_write(what: str, error: OSError) -> DataError:
    """Make the error for a failed write to the cache folder."""
    return DataError(
        f"{what} cannot be written to the cache folder ({error.strerror or error}). Make room "
        "there, as with `stoker cache clear`; or choose another folder with "
        "stoker.configure(cache_dir=...) or STOKER_CACHE_DIR; or raise the memory budget.",
        str(settings.cache_dir()),
    )


def _new_marker(folder: Path) -> Path:
    """Return a new path for a file that marks `folder` as in use by this process."""
    return folder / f"{socket.gethostname()}-{os.getpid()}-{next(_marker_numbers)}.user"


def _remove_marker(mark: Path) -> None:
    with suppress(OSError):
        mark.unlink()


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _CONTENT.fullmatch(path.name)]
