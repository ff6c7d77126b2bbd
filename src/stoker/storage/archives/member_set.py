"""Reads batches of byte ranges from members: in place, or decompressed on all cores."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from isal import isal_zlib

from stoker.arrays import Array, Ints, address, distinct, ints, offsets_of, slices
from stoker.runtime.threads import parallel_map
from stoker.storage import ranges
from stoker.storage.archives import zips
from stoker.storage.archives.members import (
    CRC,
    DEFLATE,
    HEADER,
    METHOD,
    SIZE,
    START,
    STORED,
    STORED_SIZE,
    UNKNOWN,
    Member,
    damaged,
)
from stoker.storage.archives.streams import MemberStream, check_crc

_BYTES_PER_TASK = 1 << 20


class Archives(Protocol):
    sizes: Ints

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None: ...


@dataclass(frozen=True)
class MemberSet:
    """Members that ranges refer to by their row in `table`. `homes` numbers each one's archive."""

    table: Ints
    archives: Archives
    homes: Ints
    path_of: Callable[[int], str]

    def starts(self, numbers: Ints) -> Ints:
        """Return where the members' data starts."""
        if len(unknown := distinct(numbers[self.table[numbers, START] == UNKNOWN])):
            homes, at = ints(self.homes[unknown]), ints(self.table[unknown, HEADER])
            headers, size = np.empty(len(at), zips.LOCAL_HEADER), zips.LOCAL_HEADER.itemsize
            targets = address(headers) + size * np.arange(len(at))
            self.archives.read(homes, at, np.full_like(at, size), targets)
            starts = zips.starts_after(at, headers)
            is_inside = starts + self.table[unknown, STORED_SIZE] <= self.archives.sizes[homes]
            for bad in unknown[~is_inside | (starts < 0)].tolist():
                raise damaged(self.path_of(bad), "this member has a bad header")
            self.table[unknown, START] = starts
        return ints(self.table[numbers, START])

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        """Copy each range to its target. A member that is read whole must pass its checksum."""
        whole_sizes, methods, crcs = self.table[numbers][:, [SIZE, METHOD, CRC]].T
        for bad in np.flatnonzero(offsets + sizes > whole_sizes).tolist():
            end = int(offsets[bad] + sizes[bad])
            raise ranges.truncated(self.path_of(numbers[bad]), end, int(whole_sizes[bad]))
        starts = self.starts(numbers)
        if len(stored := np.flatnonzero(methods == STORED)):
            homes = ints(self.homes[numbers[stored]])
            self.archives.read(homes, (starts + offsets)[stored], sizes[stored], targets[stored])
            for each in stored[((sizes == whole_sizes) & (crcs != UNKNOWN))[stored]].tolist():
                if (found := _crc_at(targets[each], sizes[each])) != crcs[each]:
                    check_crc(found, crcs[each], self.path_of(numbers[each]))
        if len(packed := np.flatnonzero((methods != STORED) & (sizes > 0))):
            self._read_compressed(*(each[packed] for each in (numbers, offsets, sizes, targets)))

    def _read_compressed(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        table = self.table[numbers]
        starts, stored = ints(table[:, START]), ints(table[:, STORED_SIZE])
        edges, members = offsets_of(stored), list(map(Member._make, table.tolist()))
        data = np.empty(edges[-1], np.uint8)
        self.archives.read(ints(self.homes[numbers]), starts, stored, address(data) + edges[:-1])

        def decompress(some: slice) -> None:
            for each in range(some.start, some.stop):
                member, is_whole = members[each], sizes[each] == members[each].size
                target = ranges.memory_at(targets[each], sizes[each])
                out = target if is_whole else np.empty(member.size, np.uint8)
                self._decompress(data[edges[each] : edges[each + 1]], numbers[each], member, out)
                if not is_whole:
                    target[:] = out[offsets[each] :][: len(target)]

        per_task = _BYTES_PER_TASK * len(numbers) // int(table[:, SIZE].sum())
        parallel_map(decompress, slices(len(numbers), per_task))

    def _decompress(self, data: Array, number: int, member: Member, out: Array) -> None:
        import imagecodecs

        if member.method == DEFLATE:  # libdeflate is quickest, and the stream can say what is wrong
            try:
                size = len(imagecodecs.deflate_decode(data, raw=True, out=out))
                if size == member.size and isal_zlib.crc32(out.data) == member.crc:
                    return
            except imagecodecs.DeflateError:
                pass
        alone = member._replace(start=0)
        MemberStream(io.BytesIO(data.data), alone, self.path_of(number), None).readinto(out.data)


def _crc_at(start: int, size: int) -> int:
    return int(isal_zlib.crc32(ranges.memory_at(start, size).data)) if size else 0
