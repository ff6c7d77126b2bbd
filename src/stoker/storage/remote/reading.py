"""Reads byte ranges of objects: through their mirrors, or where there are none, straight."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Ints, address, ints
from stoker.storage.remote.messages import EXTENT, GetRange, ObjectInfo
from stoker.storage.remote.mirror import Mirror
from stoker.storage.remote.object_group import ObjectGroup
from stoker.storage.remote.store import Reply, results
from stoker.storage.seekable import SeekableStream

_GAP = 1 << 16  # unwanted bytes that are cheaper than another request
_CELLS = (1 << 16, 1 << 19, EXTENT)  # the sizes of the aligned pieces that a stream fetches
_MOST_AHEAD = 1 << 26  # bytes
_KEPT_BYTES = 1 << 24  # of the pieces that a stream has read, for a library that goes back
_ROUND_TRIP_COST = 1 << 23  # bytes that a parallel download gets in the time of one request

Follow = Callable[[memoryview], Iterable[int]]  # finds the offsets that some bytes point to


@dataclass(frozen=True)
class StoredObject:
    """One version of an object."""

    group: ObjectGroup
    key: str

    @property
    def info(self) -> ObjectInfo:
        return self.group.objects[self.key]

    @property
    def mirror(self) -> Mirror | None:
        return self.group.mirror_of(self.key)

    def start_reading(self, start: int, stop: int) -> "PendingBytes":
        if (mirror := self.mirror) is None:
            edges = pairwise([*range(start, stop, EXTENT), stop])
            replies = self.group.store.ask([GetRange(self.key, self.info, *pair) for pair in edges])
            return PendingBytes(replies, lambda: b"".join(results(replies)))
        number = mirror.numbers[self.key]
        wanted = ints([number]), ints([start]), ints([stop - start])
        replies = mirror.request(*wanted, exact=True)

        def finish() -> Any:
            if not mirror.wait_for(replies, *wanted, exact=True) or (data := mirror.data()) is None:
                return self.start_reading(start, stop).result()
            return data[mirror.bases[number] + start :][: stop - start].data

        return PendingBytes(replies, finish)


class PendingBytes:
    """Bytes that are on their way."""

    def __init__(self, replies: list[Reply], finish: Callable[[], Any]) -> None:
        self.replies = replies
        self._finish = finish
        self._data = None

    @property
    def is_late(self) -> bool:
        return not all(reply.future.done() for reply in self.replies)

    def result(self) -> Any:
        if self._data is None:
            self._data = self._finish()
        return self._data


def read_straight(
    objects: list[StoredObject], numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints
) -> None:
    """Copy ranges of objects that have no mirror to addresses. Neighbours share a request."""
    order = np.lexsort((offsets, numbers))
    order = order[sizes[order] > 0]
    numbers, offsets, sizes, targets = (each[order] for each in (numbers, offsets, sizes, targets))
    is_far = offsets[1:] > (offsets + sizes)[:-1] + _GAP
    edges = np.flatnonzero(np.append(len(order) > 0, is_far | (np.diff(numbers) != 0))).tolist()
    runs = [slice(*pair) for pair in pairwise([*edges, len(order)])]
    pending = [
        objects[numbers[run.start]].start_reading(
            int(offsets[run.start]), int((offsets[run] + sizes[run]).max())
        )
        for run in runs
    ]
    results([reply for each in pending for reply in each.replies])
    for run in runs:
        data = np.frombuffer(pending.pop(0).result(), np.uint8)
        sources = address(data) + offsets[run] - offsets[run.start]
        kernels.io.copy.copy_ranges(sources, sizes[run], targets[run])


class ObjectStream(SeekableStream):
    """An object as a file. The longer a run of reads is, the more it prefetches."""

    def __init__(
        self, stored: StoredObject, url: str, follow: Follow | None = None, reads_ahead: bool = True
    ) -> None:
        super().__init__(url, stored.info.size)
        self._stored = stored
        self._reads_ahead = reads_ahead
        self._cells: dict[tuple[int, int], PendingBytes] = {}  # by size and start
        self._run_start = self._run_stop = self._stalls = self._swept = 0
        self._follow = follow

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(self._size - self._at, 0)]
        if not self._reads_ahead and len(out) > _CELLS[0]:
            out[:] = self._stored.start_reading(self._at, self._at + len(out)).result()
        else:
            self._note_run(self._at + len(out))
            done = 0
            while done < len(out):
                data = self._from_cell(self._at + done)[: len(out) - done]
                out[done : done + len(data)] = data
                done += len(data)
        self._at += len(out)
        for offset in self._follow(out) if self._follow else ():
            self._prefetch(offset, offset + 4096, _CELLS[0])
        return len(out)

    def close(self) -> None:
        if self._stored.mirror is None:  # else what is on its way will be kept
            for reply in (reply for cell in self._cells.values() for reply in cell.replies):
                reply.future.cancel()
        self._cells = {}
        super().close()

    def _note_run(self, stop: int) -> None:
        """Prefetch as much again as the run of reads has had. Short skips do not end a run."""
        if not self._run_start <= self._at <= self._run_stop + 4 * _CELLS[0]:
            self._run_start = self._run_stop = self._at
        self._run_stop = max(self._run_stop, stop)
        run = self._run_stop - self._run_start
        ahead = min(2 * run, _MOST_AHEAD) if self._reads_ahead and run > _CELLS[0] else 0
        size = next(size for size in reversed(_CELLS) if size <= max(run, _CELLS[0]))
        self._prefetch(self._at, stop + ahead, size)

    def _prefetch(self, start: int, stop: int, size: int) -> None:
        while start < min(stop, self._size):
            cell = self._cell_at(start) or (size, start - start % size)
            start = min(sum(cell), self._size)
            if cell not in self._cells:
                self._cells[cell] = self._stored.start_reading(cell[1], start)

    def _cell_at(self, offset: int) -> tuple[int, int] | None:
        cells = ((size, offset - offset % size) for size in _CELLS)
        return next((cell for cell in cells if cell in self._cells), None)

    def _from_cell(self, offset: int) -> Any:
        cell = self._cell_at(offset)
        assert cell is not None
        pending, is_mirrored = self._cells[cell], self._stored.mirror is not None
        self._stalls += pending.is_late
        # Scattered reads wait one after another. Once that has taken as long as downloading the
        # whole object would, it is downloaded.
        if is_mirrored and self._stalls == max(self._size // _ROUND_TRIP_COST, 8):
            self._stalls += 1
            for start in range(0, self._size, EXTENT):
                self._stored.start_reading(start, min(start + EXTENT, self._size))
        data = memoryview(pending.result())[offset - cell[1] :]
        if offset // _KEPT_BYTES != self._swept:
            self._swept = offset // _KEPT_BYTES
            near = range(offset - _KEPT_BYTES, self._size)
            self._cells = {c: each for c, each in self._cells.items() if sum(c) - 1 in near}
        return data
