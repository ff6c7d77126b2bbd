"""Entries of the cache folder. One appears whole or not at all, and is rebuilt if in any doubt.

`entry.json` gives the size of each binary file and a checksum for each block of it. The bulk of the
data is tested block by block as it is first read, so that opening a large entry reads little.
"""

import hashlib
import json
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from stoker.arrays import Array, Ints, distinct, ranges
from stoker.errors import DataError, printable
from stoker.runtime import settings
from stoker.runtime.threads import check_stopped
from stoker.storage import cache_folder
from stoker.storage.files import File, Files, RemoteFile
from stoker.storage.locks import locked
from stoker.storage.memory_maps import map_file
from stoker.storage.spool import CHECKED_BLOCK, Spool

VERSION = 4


class NewSpool(Protocol):
    """Creates the arrays of an entry. A builder calls it once for each."""

    def __call__(self, bulk: bool = False) -> Spool:
        """Start the next array. A `bulk` one may be read only inside `Entry.reading`."""


class DamagedEntry(Exception):
    """An entry has failed a checksum while in use, and has been removed."""


class _MappedPart:
    """One binary file of an entry, and which of its blocks have passed their checksums."""

    def __init__(self, path: Path, size: int, checksums: list[int]) -> None:
        self.files, self.array = Files([File(str(path))]), map_file(path)
        self._checksums, self._verified = checksums, np.zeros(len(checksums), bool)
        self.intact = len(self.array) == size and len(checksums) == -(-size // CHECKED_BLOCK)
        self.all_verified = not checksums

    def test(self, offsets: Ints, sizes: Ints) -> None:
        """Verify the blocks under some ranges. Two threads may harmlessly verify the same one."""
        first = offsets // CHECKED_BLOCK
        blocks = ranges(first, -(-(offsets + sizes) // CHECKED_BLOCK) - first)
        for block in distinct(blocks[~self._verified[blocks]]).tolist():
            check_stopped()
            data = self.array[block * CHECKED_BLOCK : (block + 1) * CHECKED_BLOCK]
            self._verified[block] = zlib.crc32(data.data) == self._checksums[block]
            self.intact = self.intact and bool(self._verified[block])
        self.all_verified = bool(self._verified.all())


class Entry:
    """A finished cache entry: the `notes` that its builder returned, and its `arrays` in order."""

    def __init__(self, notes: Any, arrays: list[Array], parts: list[_MappedPart]) -> None:
        self.notes, self.arrays, self._parts = notes, arrays, parts

    @contextmanager
    def reading(self, number: int, extents: Callable[[], tuple[Ints, Ints]]) -> Iterator[None]:
        """Verify part of bulk array `number` before the `with` block reads it.

        `extents` returns the byte offsets and sizes to be read, and is called only if they are
        needed. Raises `DamagedEntry` if the file is truncated or fails a checksum.
        """
        if not self._parts:
            yield
            return
        part = self._parts[number]
        file = part.files.files[0]
        with suppress(DataError):  # a map outlives its file's removal, but not its truncation
            part.intact = part.intact and File(file.path).size >= file.size
        with part.files.cold.reading() as cold:
            if part.intact and (cold or not part.all_verified):
                offsets, sizes = extents()
                if cold:
                    part.files.hint(np.zeros_like(offsets), offsets, sizes)
                part.test(offsets, sizes)
            if not part.intact:
                cache_folder.delete(Path(file.path).parent)
                raise DamagedEntry
            yield


def get(
    key: str, about: str, build: Callable[[NewSpool], Any], usable: Callable[[Any], bool] = bool
) -> Entry:
    """Load the entry for a key of 32 hex digits, or build it. One process builds it for all.

    `about` describes it in messages. `build` writes the arrays and returns notes that JSON can
    store. An existing entry is rebuilt unless `usable` accepts its notes.
    """
    folder = settings.cache_dir() / f"{key}.stoker"
    if entry := _load(folder, usable):
        return entry
    with _reporting_write_errors(about), locked(cache_folder.root() / folder.name) as alone:
        if entry := _load(folder, usable):
            return entry
        if cache_folder.delete(folder):
            # Without a lock, each process builds a draft of its own, and the first to finish wins.
            name = f"{folder.name}{'' if alone else f'.{uuid.uuid4().hex}'}.partial"
            _build(cache_folder.new_draft(name), folder, about, build)
            entry = _load(folder, lambda notes: True)
            cache_folder.make_room()
    return entry or unnamed(about, build)


def kept_if_remote(file: File, what: str, make: Callable[[], list[Array]]) -> list[Array]:
    """Return the arrays that `make` finds in a file. An object's are kept by its version."""
    if not isinstance(file, RemoteFile):
        return make()
    made: list[Array] = []
    making = False

    def build(new_spool: NewSpool) -> Any:
        nonlocal making
        making = True
        made[:] = made or make()  # if the entry is evicted at once, this is called again
        making = False
        for array in made:
            new_spool().write(array)
        return [(array.dtype.str, array.shape) for array in made]

    key = hashlib.blake2b(ascii((what, file.identity)).encode(), digest_size=16).hexdigest()
    try:
        entry = get(key, f"{what} in {file.path}", build)
    except DataError:
        if making:  # the fault is the file's, and not the cache folder's
            raise
        return made or make()
    pairs = zip(entry.arrays, entry.notes, strict=True)
    return made or [data.view(dtype).reshape(shape).copy() for data, (dtype, shape) in pairs]


def unnamed(about: str, build: Callable[[NewSpool], Any]) -> Entry:
    """Build an entry for this process alone, in memory or, beyond the budget, in unlinked files."""
    spools: list[Spool] = []
    with ExitStack() as stack:

        def new_spool(bulk: bool = False) -> Spool:
            spools.append(stack.enter_context(Spool(about)))
            return spools[-1]

        return Entry(build(new_spool), [spool.finish() for spool in spools], [])


class _BuilderFailed(Exception):
    """Wraps a builder's own `OSError`, so that it is not blamed on the cache folder."""


@contextmanager
def _reporting_write_errors(about: str) -> Iterator[None]:
    """Turn an `OSError` in the block into an error about the cache folder."""
    try:
        yield
    except OSError as error:
        raise cache_folder.cannot_write(about, error) from error
    except _BuilderFailed as carrier:
        raise carrier.args[0] from None


def _build(draft: Path, folder: Path, about: str, build: Callable[[NewSpool], Any]) -> None:
    """Build an entry in `draft` and rename it to `folder`, so that none is seen half written."""
    spools: list[tuple[Spool, bool]] = []

    def new_spool(bulk: bool = False) -> Spool:
        (path := draft / f"{len(spools)}.bin").touch()
        spools.append((Spool(about, path), bulk))
        return spools[-1][0]

    try:
        try:
            notes = build(new_spool)
        except OSError as error:
            raise _BuilderFailed(error) from error
        parts = [[spool.size, spool.checksums, bulk] for spool, bulk in spools]
        body = {
            "version": VERSION,
            "key": folder.name,
            "about": printable(about),
            "parts": parts,
            "notes": notes,
        }
        (draft / "entry.json").write_text(json.dumps({"body": body, "checksum": _checksum(body)}))
        cache_folder.unmark_all(draft)
        with suppress(OSError):  # another process has finished first
            draft.rename(folder)
    finally:
        cache_folder.delete(draft)


def _load(folder: Path, usable: Callable[[Any], bool]) -> Entry | None:
    """Open an entry. Returns None if it is missing, out of date or damaged."""
    try:
        saved = json.loads((folder / "entry.json").read_bytes())
        body, parts = saved["body"], []
        ours = body["version"] == VERSION and body["key"] == folder.name
        if not ours or saved["checksum"] != _checksum(body) or not usable(body["notes"]):
            return None
        for number, (size, checksums, bulk) in enumerate(body["parts"]):
            parts.append(part := _MappedPart(folder / f"{number}.bin", size, checksums))
            if part.intact and (not bulk or size <= CHECKED_BLOCK):
                part.test(np.array([0]), np.array([size]))
            if not part.intact:
                return None
    except (OSError, DataError, ValueError, LookupError, TypeError, RecursionError):
        return None
    entry = Entry(body["notes"], [part.array for part in parts], parts)
    cache_folder.mark_used(folder, entry)
    return entry


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body).encode())
