"""Entries of the cache folder. One appears whole or not at all, and is rebuilt if in any doubt.

`entry.json` gives the size of each binary file and a checksum for each stripe of it. The bulk of
the data is tested stripe by stripe as it is first read, so that opening a large entry reads little.
"""

import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from stoker.arrays import Array, Ints, distinct, ranges
from stoker.errors import DataError, printable
from stoker.runtime import settings
from stoker.runtime.threads import check_stopped
from stoker.storage import cache_folder
from stoker.storage.cache_users import Marker
from stoker.storage.locks import locked
from stoker.storage.memory_maps import map_file
from stoker.storage.page_cache import ColdDetector
from stoker.storage.paths import Paths
from stoker.storage.ranges import hint
from stoker.storage.spool import STRIPE, Spool

VERSION = 4


class NewSpool(Protocol):
    """Creates the arrays of an entry. A builder calls it once for each."""

    def __call__(self, bulk: bool = False) -> Spool:
        """Start the next array. A `bulk` one may be read only inside `Entry.reading`."""


class DamagedEntry(Exception):
    """An entry has failed a checksum while in use, and has been removed."""


class _MappedArray:
    """One binary file of an entry, and which of its stripes have passed their checksums."""

    def __init__(self, path: Path, size: int, checksums: list[int]) -> None:
        self.path, self.cold = path, ColdDetector(str(path))
        self.array = map_file(path)
        self._checksums = checksums
        self._verified = np.zeros(len(checksums), bool)
        self.intact = len(self.array) == size and len(checksums) == -(-size // STRIPE)
        self.all_verified = not checksums

    def test(self, offsets: Ints, sizes: Ints) -> None:
        """Verify the stripes under some ranges. Two threads may harmlessly verify the same one."""
        first = offsets // STRIPE
        stripes = ranges(first, -(-(offsets + sizes) // STRIPE) - first)
        for stripe in distinct(stripes[~self._verified[stripes]]).tolist():
            check_stopped()
            data = self.array[stripe * STRIPE : (stripe + 1) * STRIPE]
            self._verified[stripe] = zlib.crc32(data.data) == self._checksums[stripe]
            self.intact = self.intact and bool(self._verified[stripe])
        self.all_verified = bool(self._verified.all())


class Entry:
    """A finished cache entry: the `notes` that its builder returned, and its `arrays` in order."""

    def __init__(
        self,
        notes: Any,
        arrays: list[Array],
        all_mapped: Sequence[_MappedArray] = (),
        marker: Marker | None = None,
    ) -> None:
        self.notes = notes
        self.arrays = arrays
        self._mapped = all_mapped
        self._marker = marker

    @contextmanager
    def reading(self, number: int, extents: Callable[[], tuple[Ints, Ints]]) -> Iterator[None]:
        """Verify ranges of bulk array `number`, which are then read inside `with`.

        `extents` returns the byte offsets and sizes to be read, and is called only if they are
        needed. Raises `DamagedEntry` if the file is truncated or fails a checksum.
        """
        if not self._mapped:
            yield
            return
        mapped = self._mapped[number]
        with suppress(OSError):  # a map outlives its file's removal, but not its truncation
            mapped.intact = mapped.intact and mapped.path.stat().st_size >= len(mapped.array)
        with mapped.cold.reading() as cold:
            if mapped.intact and (cold or not mapped.all_verified):
                offsets, sizes = extents()
                if cold:
                    hint(Paths([str(mapped.path)]), np.zeros_like(offsets), offsets, sizes)
                mapped.test(offsets, sizes)
            if not mapped.intact:
                cache_folder.delete(mapped.path.parent)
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
            if entry := _load(folder, lambda notes: True):
                cache_folder.note_written(folder, sum(map(len, entry.arrays)))
    return entry or unnamed(about, build)


def unnamed(about: str, build: Callable[[NewSpool], Any]) -> Entry:
    """Build an entry for this process alone, in memory or, beyond the budget, in unlinked files."""
    spools: list[Spool] = []
    with ExitStack() as stack:

        def new_spool(bulk: bool = False) -> Spool:
            spools.append(stack.enter_context(Spool(about)))
            return spools[-1]

        return Entry(build(new_spool), [spool.finish() for spool in spools])


class _BuilderFailed(Exception):
    """Wraps a builder's own `OSError`, so that it is not blamed on the cache folder."""


@contextmanager
def _reporting_write_errors(about: str) -> Iterator[None]:
    """Turn an `OSError` inside `with` into an error about the cache folder."""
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
        files = [[spool.size, spool.checksums, bulk] for spool, bulk in spools]
        body = {
            "version": VERSION,
            "key": folder.name,
            "about": printable(about),
            "parts": files,
            "notes": notes,
        }
        cache_folder.publish(draft, folder, body)
    finally:
        cache_folder.delete(draft)


def _load(folder: Path, usable: Callable[[Any], bool]) -> Entry | None:
    """Open an entry. Returns None if it is missing, out of date or damaged."""
    try:
        body, all_mapped = cache_folder.description(folder), []
        ours = body["version"] == VERSION and body["key"] == folder.name
        if not ours or not usable(body["notes"]):
            return None
        for number, (size, checksums, bulk) in enumerate(body["parts"]):
            all_mapped.append(mapped := _MappedArray(folder / f"{number}.bin", size, checksums))
            if mapped.intact and (not bulk or size <= STRIPE):
                mapped.test(np.array([0]), np.array([size]))
            if not mapped.intact:
                return None
    except (OSError, DataError, ValueError, LookupError, TypeError, RecursionError):
        return None
    arrays = [mapped.array for mapped in all_mapped]
    return Entry(body["notes"], arrays, all_mapped, Marker(folder))
