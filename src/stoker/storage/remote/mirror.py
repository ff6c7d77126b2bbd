"""A sparse copy of some objects in the cache folder, which a machine's processes fill together.

A large object has a mirror of its own. The small objects of a folder share one, end to end. Its key
holds their versions, so a changed object gets a new mirror, and the old one ages out.
"""

import hashlib
import secrets
from pathlib import Path

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, distinct, ints, offsets_of, ranges
from stoker.errors import DataError
from stoker.runtime import settings
from stoker.storage import cache_folder, sparse_entry
from stoker.storage.memory_maps import map_file
from stoker.storage.remote import pages
from stoker.storage.remote.messages import EXTENT, GetRange, ObjectInfo, PagesTarget
from stoker.storage.remote.pages import ALIGNMENT, PAGE
from stoker.storage.remote.store import Reply, Store, results

_VERSION = 2
_EXTENT_PAGES = EXTENT // PAGE
_GAP_PAGES = 4  # unwanted pages that are cheaper than another request
SINGLE = 1 << 17  # bytes from which a range is worth a request of its own
_REQUEST_COST = 1 << 18  # bytes that could be downloaded for the work of one request
_FREE_REQUESTS = 1024  # enough for the first batches


def key_of(store: Store, objects: dict[str, ObjectInfo]) -> str:
    stamp = (_VERSION, store.identity, sorted(objects.items()))
    return hashlib.blake2b(ascii(stamp).encode(), digest_size=16).hexdigest()


class Mirror:
    """Holds `objects`, by their keys. `need` must be called for any bytes before they are read."""

    def __init__(self, objects: dict[str, ObjectInfo], folder: Path, number: int) -> None:
        self._objects = sorted(objects.items())
        self.numbers = {key: n for n, (key, _) in enumerate(self._objects)}
        self._sizes = ints([info.size for _, info in self._objects])
        self.bases, self._first_pages = _layout(self._sizes)
        self.path, self._table_path = (str(folder / f"{number + n}.bin") for n in (0, 1))
        self.data = map_file(Path(self.path))
        self._table = map_file(Path(self._table_path)).view(np.uint64)
        self._is_sound = np.zeros(len(self._table), bool)  # pages that this process has verified
        self.is_whole = not len(self._table)
        self._small_requests = self._small_pages = 0
        cache_folder.mark_used(folder, self)

    @staticmethod
    def open(key: str, objects: dict[str, ObjectInfo], about: str) -> "Mirror | None":
        """Open or create a mirror. Returns None if the cache folder has no room for all of it."""
        bases, first_pages = _layout(ints([info.size for _, info in sorted(objects.items())]))
        sizes = [int(bases[-1]), 8 * int(first_pages[-1])]
        folder = settings.cache_dir() / f"{key}.stoker"
        # The files' names are new each time. A process that outlives `stoker cache clear` then
        # fails, where it would read the holes of a new copy as zeros.
        try:
            number = sparse_entry.open_or_create(folder, about, sizes, secrets.randbits(60))
            return None if number is None else Mirror(objects, folder, number)
        except OSError:  # without a cache folder, the data is read straight from the store
            return None

    def need(
        self, store: Store, numbers: Ints, offsets: Ints, sizes: Ints, exact: bool = False
    ) -> None:
        """Return when these ranges of the objects `numbers` are there, and verified."""
        for _ in range(3):
            if not (replies := self.request(store, numbers, offsets, sizes, exact)):
                return
            results(replies)
        message = "the mirror does not keep what is written to it. Choose another cache folder."
        raise DataError(message, self.path)

    def request(
        self, store: Store, numbers: Ints, offsets: Ints, sizes: Ints, exact: bool = False
    ) -> list[Reply]:
        """Ask for what is missing of some ranges, or, unless `exact`, for what is cheapest."""
        if self.is_whole:
            return []
        first = self._first_pages[numbers] + offsets // PAGE
        counts = ((offsets + sizes - 1) // PAGE - offsets // PAGE + 1) * (sizes > 0)
        if not len(missing := self._missing(_covered(first, counts))):
            return []
        key, info = self._objects[0]
        if info.comes_whole:  # a web server's objects have a mirror each
            target = PagesTarget(self.path, 0, self._table_path, 0)
            return store.ask([GetRange(key, info, 0, info.size, target)])
        if not exact and sizes.mean() < SINGLE and self._prefers_extents(missing):
            missing = self._missing(self._whole_extents(missing))
            return store.ask(self._queries(missing, _EXTENT_PAGES))
        return store.ask(self._queries(missing, _GAP_PAGES))

    def _prefers_extents(self, missing: Ints) -> bool:
        """Small ranges are fetched singly until that has cost a tenth of downloading it all.

        So the first batch comes soon, and a rank that reads few rows of a vast object gets no more.
        Their pages come again with the extents, so they may also cover no more than a quarter of
        the mirror, counting the gaps that a request spans.
        """
        steps = np.diff(missing)
        self._small_requests += len(missing)
        self._small_pages += len(missing) + int((steps[steps <= _GAP_PAGES] - 1).sum())
        return (
            len(self.data) <= EXTENT
            or self._small_requests > max(len(self.data) // (10 * _REQUEST_COST), _FREE_REQUESTS)
            or self._small_pages > len(self._table) // 4
        )

    def _locate(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Return the object that each page is of, and the page's number in it."""
        owners = np.searchsorted(self._first_pages, numbers, "right") - 1
        return owners, numbers - self._first_pages[owners]

    def _whole_extents(self, numbers: Ints) -> Ints:
        starts = distinct(numbers - self._locate(numbers)[1] % _EXTENT_PAGES)
        ends = self._first_pages[self._locate(starts)[0] + 1]
        return ranges(starts, np.minimum(ends - starts, _EXTENT_PAGES))

    def _queries(self, missing: Ints, gap: int) -> list[GetRange]:
        """Join pages into requests, across small gaps and within one extent."""
        if not len(missing):
            return []
        owners, inside = self._locate(missing)
        extents = missing - inside % _EXTENT_PAGES
        starts = np.flatnonzero(np.append(True, (np.diff(extents) != 0) | (np.diff(missing) > gap)))
        lasts = inside[np.append(starts[1:], len(missing)) - 1]
        if gap == _EXTENT_PAGES:  # exactly the extent, as other threads and ranks ask for it
            missing, inside, lasts = extents, inside - inside % gap, lasts | (gap - 1)
        queries = []
        columns = (owners[starts], missing[starts], inside[starts] * PAGE, (lasts + 1) * PAGE)
        for owner, page, start, stop in zip(*(column.tolist() for column in columns), strict=True):
            key, info = self._objects[owner]
            target = PagesTarget(self.path, int(self.bases[owner]) + start, self._table_path, page)
            queries.append(GetRange(key, info, start, min(stop, info.size), target))
        return queries

    def _missing(self, numbers: Ints) -> Ints:
        """Return those of some ascending pages that are not there, after verifying the others."""
        numbers = numbers[~self._is_sound[numbers]]
        # The table is read before the data, as it is written after it.
        expected = self._table[numbers]
        if len(written := numbers[expected != 0]):
            is_sound = self._checksums(written) == expected[expected != 0]
            self._is_sound[written[is_sound]] = True
            if not is_sound.all():
                pages.forget(self._table_path, written[~is_sound].tolist())
            self.is_whole = bool(self._is_sound.all())
        return numbers[~self._is_sound[numbers]]

    def _checksums(self, numbers: Ints) -> Array:
        owners, inside = self._locate(numbers)
        starts = self.bases[owners] + inside * PAGE
        stops = np.minimum(starts + PAGE, self.bases[owners + 1])
        out = np.empty(len(numbers), np.uint64)
        kernels.io.checksums.sum_words(self.data.view(np.uint64), starts // 8, stops // 8, out)
        return out


def _layout(sizes: Ints) -> tuple[Ints, Ints]:
    """Return where each object starts in the copy, and its first page. Both end with the total."""
    return offsets_of(-(-sizes // ALIGNMENT) * ALIGNMENT), offsets_of(-(-sizes // PAGE))


def _covered(starts: Ints, counts: Ints) -> Ints:
    """Return the numbers in any of some ranges, ascending, without listing overlaps many times."""
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate((starts + counts)[order])
    starts[1:] = np.maximum(starts[1:], stops[:-1])
    return ranges(starts, stops - starts)
