"""The cache folder. An entry appears whole or not at all, and is rebuilt if it is in any doubt.

An entry is a folder `<key>.stoker` of numbered binary files and `entry.json`, which gives their
sizes and checksums. It is written as `<key>.stoker.partial` under the lock `<key>.stoker.lock`.
"""

import json
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, slices
from stoker.errors import DataError
from stoker.runtime import machine, settings
from stoker.runtime.threads import check_stopped
from stoker.storage import scratch
from stoker.storage.files import File, Files
from stoker.storage.spool import Spool

VERSION = 2
_FOLDER = re.compile(r"([0-9a-f]{32})\.stoker((\.[0-9a-f]{32})?\.partial)?")
_CONTENT = re.compile(r"\d+\.bin|entry\.json")

NewSpool = Callable[[], Spool]


@dataclass(frozen=True)
class Entry:
    """`notes` is what the builder returned, and `arrays` are its spools in order."""

    notes: Any
    arrays: list[Array]
    files: list[Files]  # one for each array, if they have names

    @contextmanager
    def reading(self, number: int, extents: Callable[[], tuple[Ints, Ints]]) -> Iterator[None]:
        """Surrounds a read of an array, and has the disk fetch its ranges all at once if need be.

        `extents` gives their offsets and sizes, and is called only if the array may be on disk.
        """
        with self.files[number].cold.reading() if self.files else nullcontext(False) as cold:
            if cold:
                offsets, sizes = extents()
                self.files[number].hint(np.zeros_like(offsets), offsets, sizes)
            yield

    def check(self) -> None:
        """A map outlives its file's removal, but not its truncation."""
        for file in (each.files[0] for each in self.files):
            with suppress(OSError):
                if os.stat(file.path).st_size < file.size:
                    message = "this cache file was cut short while in use. Run again to rebuild it."
                    raise DataError(message, file.path)


@dataclass(frozen=True)
class ListedEntry:
    path: Path
    about: str
    size: int
    modified: float


def get(
    key: str, about: str, build: Callable[[NewSpool], Any], usable: Callable[[Any], bool] = bool
) -> Entry:
    """The entry for a key of 32 hex digits. Of several processes, one builds it for all."""
    folder = settings.cache_dir() / f"{key}.stoker"
    if entry := _load(folder, usable):
        return entry
    with _writing(about), _locked(folder) as alone:
        if entry := _load(folder, usable):
            return entry
        if _delete(folder):
            # Without a lock, each process builds a draft of its own, and the first to finish wins.
            draft = Path(f"{folder}{'' if alone else f'.{uuid.uuid4().hex}'}.partial")
            _build(draft, folder, about, build)
            entry = _load(folder, lambda notes: True)
    return entry or unnamed(about, build)


def unnamed(about: str, build: Callable[[NewSpool], Any]) -> Entry:
    """An entry for this process alone: in memory, or beyond the budget in files without names."""
    spools: list[Spool] = []

    def new_spool() -> Spool:
        spools.append(Spool(about))
        return spools[-1]

    try:
        notes = build(new_spool)
        arrays = [spool.finish() for spool in spools]
    finally:
        for spool in spools:
            spool.discard()
    if spilled := sum(spool.size for spool in spools if spool.on_disk):
        scratch.announce(about, spilled)
    return Entry(notes, arrays, [])


def entries() -> list[ListedEntry]:
    found = []
    for folder in sorted(settings.cache_dir().glob("*.stoker*")):
        if _FOLDER.fullmatch(folder.name) and folder.is_dir() and not folder.is_symlink():
            about = "unfinished or damaged"
            with suppress(OSError, ValueError, LookupError, TypeError):
                about = str(json.loads((folder / "entry.json").read_bytes())["body"]["about"])
            with suppress(OSError):
                size = sum(path.stat().st_size for path in _contents(folder))
                found.append(ListedEntry(folder, about, size, folder.stat().st_mtime))
    return found


def remove(entry: ListedEntry) -> bool:
    """False if it is being built, or is in use on a system that then forbids it."""
    import filelock

    path = entry.path.with_name(entry.path.name.partition(".")[0] + ".stoker.lock")
    try:
        with ExitStack() as stack:
            with suppress(_NoLocks):
                stack.callback(_acquire(path, timeout=0).release)
            removed = _delete(entry.path)
    except filelock.Timeout:
        return False
    path.unlink(missing_ok=True)
    return removed


class _NoLocks(Exception):
    """The file system has no `flock`, as Lustre and NFS may be mounted."""


class _Interrupted(Exception):
    """Carries an `OSError` of the builder's own past the handler for ours."""


@contextmanager
def _writing(about: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise scratch.cannot_write(about, error) from error
    except _Interrupted as carrier:
        raise carrier.args[0] from None


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Gives whether there is a lock. It only saves work, so a build can do without."""
    import filelock

    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = None
    with suppress(_NoLocks):
        while lock is None:
            check_stopped()
            with suppress(filelock.Timeout):
                lock = _acquire(Path(f"{folder}.lock"), timeout=0.2)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            lock.release()


def _acquire(path: Path, timeout: float) -> Any:
    import filelock

    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=timeout)
    except (NotImplementedError, OSError) as error:
        if isinstance(error, NotImplementedError) or error.errno in machine.NO_LOCKS:
            raise _NoLocks from error
        raise
    return lock


def _build(draft: Path, folder: Path, about: str, build: Callable[[NewSpool], Any]) -> None:
    spools: list[Spool] = []

    def new_spool() -> Spool:
        spools.append(Spool(about, draft / f"{len(spools)}.bin"))
        return spools[-1]

    _delete(draft)
    draft.mkdir(exist_ok=True)
    try:
        try:
            notes = build(new_spool)
        except OSError as error:
            raise _Interrupted(error) from error
        for spool in spools:
            spool.finish()
        parts = [[spool.size, spool.checksum] for spool in spools]
        body = {
            "version": VERSION,
            "key": folder.name,
            "about": about,
            "parts": parts,
            "notes": notes,
        }
        (draft / "entry.json").write_text(json.dumps({"body": body, "checksum": _checksum(body)}))
        with suppress(OSError):  # another process has finished first
            draft.rename(folder)
    finally:
        for spool in spools:
            spool.discard()
        _delete(draft)


def _load(folder: Path, usable: Callable[[Any], bool]) -> Entry | None:
    try:
        saved = json.loads((folder / "entry.json").read_bytes())
        body = saved["body"]
        ours = body["version"] == VERSION and body["key"] == folder.name
        if not ours or saved["checksum"] != _checksum(body) or not usable(body["notes"]):
            return None
        files = [File(str(folder / f"{number}.bin")) for number in range(len(body["parts"]))]
        if [file.size for file in files] != [size for size, _ in body["parts"]]:
            return None
        arrays = [_mapped(file) for file in files]
        if [_crc(array) for array in arrays] != [checksum for _, checksum in body["parts"]]:
            return None
    except (OSError, DataError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return Entry(body["notes"], arrays, [Files([file]) for file in files])


def _mapped(file: File) -> Array:
    return np.asarray(np.memmap(file.path, np.uint8, "r")) if file.size else np.empty(0, np.uint8)


def _crc(data: Array) -> int:
    checksum = 0
    for part in slices(len(data), 1 << 24):
        check_stopped()
        checksum = zlib.crc32(data[part].data, checksum)
    return checksum


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body).encode())


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if _CONTENT.fullmatch(path.name)]


def _delete(folder: Path) -> bool:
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
