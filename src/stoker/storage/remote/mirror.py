"""A sparse copy of some objects in the cache folder, which a machine's processes fill together.

A mirror is never needed. If its disk fills up or its files go, the store is read instead.
"""

import weakref
from pathlib import Path

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, distinct, ints, offsets_of, ranges
from stoker.errors import DataError
from stoker.runtime import settings
from stoker.runtime.notices import notice
from stoker.storage import ranges as file_ranges
from stoker.storage import sparse_entry
from stoker.storage.memory_maps import map_file
from stoker.storage.paths import Paths
from stoker.storage.remote import pages
from stoker.storage.remote.messages import EXTENT, GetRange, ObjectInfo, PagesTarget
from stoker.storage.remote.pages import ALIGNMENT, PAGE, WORD
from stoker.storage.remote.store import Reply, Store, results

WITHOUT_MIRROR = (
    "The rest is downloaded again in every epoch, and a true shuffle takes a request for each row "
    'of it. shuffle="block" fetches each block once an epoch.'
)
_EXTENT_PAGES = EXTENT // PAGE
_GAP_PAGES = 4  # unwanted pages that are cheaper than another request
SINGLE = 1 << 17  # bytes from which a range is worth a request of its own
_REQUEST_COST = 1 << 18  # bytes that could be downloaded for the work of one request
_FREE_REQUESTS = 1024  # enough for the first batches
_MOST_MAPS = 4096  # of the 65,000 that a process gets. Further mirrors are read with system calls.

_mapped: "weakref.WeakSet[Mirror]" = weakref.WeakSet()


class Mirror:
    """Holds `objects` end to end. Bytes may be read once `wait_for` has vouched for them."""

    def __init__(self, entry: sparse_entry.SparseEntry, store: Store) -> None:
        self._entry, self._store = entry, store
        keys, sizes, *others = entry.notes
        self.objects = list(zip(keys, map(ObjectInfo, sizes, *others), strict=True))
        self.numbers = {key: number for number, key in enumerate(keys)}
        self.bases, self._first_pages = _layout(ints(sizes))
        self.path, self._table_path = entry.paths
        self._is_sound = np.zeros(self._first_pages[-1], bool)  # verified by this process
        self.is_whole, self.is_lost = not len(self._is_sound), False
        self._small_requests = self._small_pages = 0
        self.map: Array | None = None
        if len(_mapped) < _MOST_MAPS:
            self.map = self.data()
            _mapped.add(self)

    @staticmethod
    def load(folder: Path, store: Store) -> "Mirror | None":
        entry = sparse_entry.load(folder)
        return None if entry is None else Mirror(entry, store)

    @staticmethod
    def create(
        folder: Path, store: Store, objects: dict[str, ObjectInfo], about: str
    ) -> "Mirror | None":
        """Return None if the cache folder has no room for all of it."""
        keys = sorted(objects)
        sizes, *others = zip(*map(objects.__getitem__, keys), strict=True)
        bases, first_pages = _layout(ints(sizes))
        file_sizes = [int(bases[-1]), WORD * int(first_pages[-1])]
        entry = sparse_entry.create(folder, about, file_sizes, [keys, sizes, *others])
        return None if entry is None else Mirror(entry, store)

    def data(self) -> Array | None:
        """Return its map, or a new one that ends with the array. None if its file is gone."""
        try:
            return map_file(Path(self.path)) if self.map is None else self.map
        except OSError as error:
            self.give_up(error.strerror or "it cannot be mapped")
            return None

    def give_up(self, reason: str) -> None:
        self.is_lost = True
        notice(
            f"A mirror of {self._store.root} in {settings.cache_dir()} is of no more use "
            f"({reason}). {WITHOUT_MIRROR}"
        )

    def request(
        self, numbers: Ints, offsets: Ints, sizes: Ints, exact: bool = False
    ) -> list[Reply]:
        """Ask for what is missing of some ranges, or, unless `exact`, for what is cheapest.

        The ranges are of the objects `numbers`.
        """
        if self.is_whole or self.is_lost:
            return []
        first = self._first_pages[numbers] + offsets // PAGE
        counts = ((offsets + sizes - 1) // PAGE - offsets // PAGE + 1) * (sizes > 0)
        if not len(missing := self._missing(_covered(first, counts))) or self.is_lost:
            return []
        key, info = self.objects[0]
        if info.comes_whole:  # a web server's objects have a mirror each
            target = PagesTarget(self.path, 0, self._table_path, 0)
            return self._store.ask([GetRange(key, info, 0, info.size, target)])
        if not exact and sizes.mean() < SINGLE and self._prefers_extents(missing):
            missing = self._missing(self._whole_extents(missing))
            return self._store.ask(self._queries(missing, _EXTENT_PAGES))
        return self._store.ask(self._queries(missing, _GAP_PAGES))

    def wait_for(
        self, replies: list[Reply], numbers: Ints, offsets: Ints, sizes: Ints, exact: bool = False
    ) -> bool:
        """Wait for what `request` has asked for. Return whether the ranges are there, verified."""
        for _ in range(4):
            if not replies:
                return not self.is_lost
            if reason := next(filter(None, results(replies)), None):
                self.give_up(reason)
            replies = self.request(numbers, offsets, sizes, exact)
        self.give_up("it does not keep what is written to it")
        return False

    def _prefers_extents(self, missing: Ints) -> bool:
        """Small ranges are fetched singly until that has cost a tenth of downloading it all.

        So the first batch comes soon, and a rank that reads few rows of a vast object gets no more.
        Their pages come again with the extents, so they may also cover no more than a quarter of
        the mirror, counting the gaps that a request spans.
        """
        steps, size = np.diff(missing), int(self.bases[-1])
        self._small_requests += len(missing)
        self._small_pages += len(missing) + int((steps[steps <= _GAP_PAGES] - 1).sum())
        return (
            size <= EXTENT
            or self._small_requests > max(size // (10 * _REQUEST_COST), _FREE_REQUESTS)
            or self._small_pages > len(self._is_sound) // 4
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
            key, info = self.objects[owner]
            target = PagesTarget(self.path, int(self.bases[owner]) + start, self._table_path, page)
            queries.append(GetRange(key, info, start, min(stop, info.size), target))
        return queries

    def _missing(self, numbers: Ints) -> Ints:
        """Return those of some ascending pages that are not there, after verifying the others."""
        if len(numbers := numbers[~self._is_sound[numbers]]):
            try:
                self._verify(numbers)
            except (DataError, OSError):
                self.give_up("it has been removed")
        return numbers[~self._is_sound[numbers]]

    def _verify(self, numbers: Ints) -> None:
        # The table is read before the data, as it is written after it. It is not mapped, since
        # reading a hole through a map kills the process if a tmpfs is full.
        expected = np.empty(len(numbers), np.uint64)
        targets = address(expected) + WORD * np.arange(len(numbers))
        words = np.zeros_like(numbers), WORD * numbers, np.full_like(numbers, WORD)
        file_ranges.read(Paths([self._table_path]), *words, targets)
        if len(written := numbers[expected != 0]) and (data := self.data()) is not None:
            is_sound = self._checksums(data, written) == expected[expected != 0]
            self._is_sound[written[is_sound]] = True
            if not is_sound.all():
                pages.forget(self._table_path, written[~is_sound].tolist())
            self.is_whole = bool(self._is_sound.all())

    def _checksums(self, data: Array, numbers: Ints) -> Array:
        owners, inside = self._locate(numbers)
        starts = self.bases[owners] + inside * PAGE
        stops = np.minimum(starts + PAGE, self.bases[owners + 1])
        out = np.empty(len(numbers), np.uint64)
        kernels.io.checksums.sum_words(data.view(np.uint64), starts // 8, stops // 8, out)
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
