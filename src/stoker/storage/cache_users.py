"""Tells whether any process is using an entry of the cache folder.

A process id means nothing in another container, and a restarted container has a new host name. So
a process holds a file `<name>.alive` in the cache folder, with a lock that ends with it however it
dies. In each entry that it uses, it puts a marker `<name>-<n>.user`.

The locks of a network mount may reach no other machine. There, and where there are no locks, the
process also touches its file every minute, and counts as alive until it has stopped doing so.
"""

import itertools
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stoker.runtime import machine

if sys.platform != "win32":
    import fcntl

_HEARTBEAT = 60  # seconds
_SILENCE = 15 * 60  # seconds without one, which allows for clocks that differ

_presences: "weakref.WeakValueDictionary[tuple[Path, int], _Presence]"
_presences = weakref.WeakValueDictionary()  # by cache folder and process
_marker_numbers = itertools.count()


class _Presence:
    """This process's locked file, for as long as it has any marker in the cache folder."""

    def __init__(self, root: Path) -> None:
        self.path = root / f"{uuid.uuid4().hex}.alive"
        descriptor, gone = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), threading.Event()
        clean_up_after(self, _leave, self.path, descriptor, gone)
        if not _lock(descriptor) or machine.is_remote(str(root)):
            beat = threading.Thread(target=_beat, args=(self.path, gone), name="heartbeat")
            beat.daemon = True
            beat.start()


def _lock(descriptor: int) -> bool:
    """Return whether the file is now held. On Windows, having it open is enough."""
    with suppress(OSError):
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        return True
    return False


def _beat(path: Path, gone: threading.Event) -> None:
    while not gone.wait(_HEARTBEAT):
        with suppress(OSError):
            os.utime(path)


def _leave(path: Path, descriptor: int, gone: threading.Event) -> None:
    gone.set()
    os.close(descriptor)
    with suppress(OSError):
        path.unlink()


class Marker:
    """Keeps an entry from being evicted while this object lives, and makes it the most recent."""

    removed = 0  # by this process, each of which may have made an entry free to evict

    def __init__(self, folder: Path) -> None:
        with suppress(OSError):  # a cache that we cannot write to can still be read
            presence = _presences.get(key := (folder.parent, os.getpid()))
            if presence is None or not presence.path.exists():
                presence = _presences[key] = _Presence(folder.parent)
            # Creating a file also updates the folder's mtime, by which eviction is ordered.
            (path := folder / f"{presence.path.stem}-{next(_marker_numbers)}.user").touch()
            clean_up_after(self, _unmark, path, presence)


def _unmark(path: Path, _presence: _Presence) -> None:
    Marker.removed += 1
    with suppress(OSError):
        path.unlink()


def is_in_use(folder: Path) -> bool:
    names = {marker.name.rpartition("-")[0] for marker in folder.glob("*.user")}
    return any(_is_alive(folder.with_name(f"{name}.alive")) for name in names)


def forget_the_dead(root: Path) -> None:
    """Remove the files of processes that were killed."""
    dead = set()
    for path in root.glob("?" * 32 + ".alive"):
        with suppress(OSError):
            # A new file is not locked at once.
            if time.time() - path.stat().st_mtime > _HEARTBEAT and not _is_alive(path):
                dead.add(path.stem)
                path.unlink()
    for marker in root.glob("*.stoker/*.user") if dead else ():
        if marker.name.rpartition("-")[0] in dead:
            with suppress(OSError):
                marker.unlink()


def _is_alive(path: Path) -> bool:
    try:
        has_heartbeat = time.time() - path.stat().st_mtime < _SILENCE
        if sys.platform == "win32":
            path.unlink()
        else:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError as error:
        return error.errno not in machine.NO_LOCKS or has_heartbeat
    return has_heartbeat and machine.is_remote(str(path))


def clean_up_after(
    owner: object, remove: Callable[..., object], *what: object
) -> Callable[[], object]:
    """Calls `remove(*what)` once: when `owner` dies, or when the result is called."""
    pid = os.getpid()

    def clean_up() -> None:
        if os.getpid() == pid:  # a forked child has a copy of the finalizer, but the parent goes on
            remove(*what)

    return weakref.finalize(owner, clean_up)
