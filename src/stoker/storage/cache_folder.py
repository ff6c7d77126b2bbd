"""The cache folder: private to the user, and kept under its cap by evicting what is not in use.

Each entry is a folder `<key>.stoker` of numbered binary files and `entry.json`. It is written under
a name that ends in `.partial`. A process that uses one puts a file `<host>-<pid>-<n>.user` in it.
"""

import itertools
import json
import os
import re
import shutil
import socket
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from stoker.errors import DataError
from stoker.runtime import settings
from stoker.runtime.notices import notice

_ENTRY = re.compile(r"[0-9a-f]{32}\.stoker((\.[0-9a-f]{32})?\.partial)?")
_CONTENT = re.compile(r"\d+\.bin|entry\.json|.+\.user")
_USER = re.compile(r"(.*)-(\d+)-\d+\.user")
_DEFAULT_SHARE = 0.25  # of the disk
_LONGEST_USE = 7 * 24 * 3600  # seconds for which a process on another machine is taken to live

_marks = itertools.count()


@dataclass(frozen=True)
class ListedEntry:
    path: Path
    size: int
    last_used: float

    @property
    def about(self) -> str:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads((self.path / "entry.json").read_bytes())["body"]["about"])
        return "unfinished or damaged"


def root() -> Path:
    """The folder, made if need be. A cache holds rows of files that others may not read."""
    folder = settings.cache_dir()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def new_draft(name: str) -> Path:
    """An empty folder. It is private by itself, since the user may have chosen a public root."""
    delete(draft := root() / name)
    draft.mkdir(mode=0o700, exist_ok=True)
    _mark(draft).touch()
    return draft


def mark_used(folder: Path, user: object) -> None:
    """Keeps an entry from being evicted while `user` lives, and makes it the most recent."""
    with suppress(OSError):  # a cache that we cannot write to can still be read
        (mark := _mark(folder)).touch()
        weakref.finalize(user, _unmark, mark, os.getpid())


def entries() -> list[ListedEntry]:
    found = []
    for folder in sorted(settings.cache_dir().glob("*.stoker*")):
        if _ENTRY.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            with suppress(OSError):  # another process is removing it
                size = sum(path.stat().st_size for path in _contents(folder))
                found.append(ListedEntry(folder, size, folder.stat().st_mtime))
    return found


def is_in_use(folder: Path) -> bool:
    for path in folder.glob("*.user"):
        with suppress(OSError):
            if (user := _USER.fullmatch(path.name)) and user[1] == socket.gethostname():
                if psutil.pid_exists(int(user[2])):
                    return True
            elif time.time() - path.stat().st_mtime < _LONGEST_USE:
                return True
    return False


def make_room() -> None:
    """Evicts the least recently used entries that nobody uses, until the rest fit the cap."""
    cap = settings.disk()
    cap = int(shutil.disk_usage(root()).total * _DEFAULT_SHARE) if cap is None else cap
    listed = sorted(entries(), key=lambda entry: entry.last_used)
    total = sum(entry.size for entry in listed)
    for entry in listed:
        if total > cap and not is_in_use(entry.path) and delete(entry.path):
            total -= entry.size
            entry.path.with_name(f"{entry.path.name}.lock").unlink(missing_ok=True)
    if total > cap:
        notice(
            f"What running jobs keep in {settings.cache_dir()} is more than its cap of "
            f"{settings.size_text(cap)}. To allow for that, raise stoker.configure(disk=...)."
        )


def delete(folder: Path) -> bool:
    """Only what an entry is made of. The folder stays if somebody has put more in it.

    False if a file is mapped, on Windows, which refuses to delete it.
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
    """For `stoker cache clear`. False if it is being built, or is in use on Windows."""
    if (entry.path.suffix == ".partial" and is_in_use(entry.path)) or not delete(entry.path):
        return False
    entry.path.with_name(entry.path.name.partition(".")[0] + ".stoker.lock").unlink(missing_ok=True)
    return True


def unmark_all(folder: Path) -> None:
    for path in folder.glob("*.user"):
        path.unlink(missing_ok=True)


def cannot_write(what: str, error: OSError) -> DataError:
    return DataError(
        f"{what} cannot be written to the cache folder ({error.strerror or error}). Make room "
        "there, as with `stoker cache clear`; or choose another folder with "
        "stoker.configure(cache_dir=...) or STOKER_CACHE_DIR; or raise the memory budget.",
        str(settings.cache_dir()),
    )


def _mark(folder: Path) -> Path:
    return folder / f"{socket.gethostname()}-{os.getpid()}-{next(_marks)}.user"


def _unmark(mark: Path, pid: int) -> None:
    if os.getpid() == pid:  # a forked child has a copy of the finalizer, but the parent goes on
        with suppress(OSError):
            mark.unlink()


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _CONTENT.fullmatch(path.name)]
