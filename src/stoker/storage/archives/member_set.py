"""Reads batches of byte ranges from members: in place, or decompressed on all cores."""

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from isal import isal_zlib

from stoker import kernels
from stoker.arrays import Array, Ints, address, distinct, ints, offsets_of, slices
from stoker.runtime import libraries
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
from stoker.storage.archives.streams import BAD_CHECKSUM, MemberStream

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
            whole = stored[((sizes == whole_sizes) & (crcs != UNKNOWN))[stored]]
            for bad in whole[_checksums(targets[whole], sizes[whole]) != crcs[whole]].tolist():
                raise damaged(self.path_of(numbers[bad]), BAD_CHECKSUM)
        packed = np.flatnonzero((methods != STORED) & (sizes > 0))
        per_task = _BYTES_PER_TASK * len(packed) // max(int(whole_sizes[packed].sum()), 1)
        wanted = [each[packed] for each in (numbers, offsets, sizes, targets)]
        data, sources = self._read_compressed(wanted[0])  # noqa: RUF059 (it owns the sources)
        parallel_map(
            lambda some: self._decompress(sources[some], *(each[some] for each in wanted)),
            slices(len(packed), per_task),
        )

    def _read_compressed(self, numbers: Ints) -> tuple[Array, Ints]:
        """Return members as they are stored, and the address of each in that."""
        starts, stored = ints(self.table[numbers][:, [START, STORED_SIZE]].T)
        data = np.empty((edges := offsets_of(stored))[-1], np.uint8)
        sources = address(data) + edges[:-1]
        if len(numbers):
            self.archives.read(ints(self.homes[numbers]), starts, stored, sources)
        return data, sources

    def _decompress(
        self, sources: Ints, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints
    ) -> None:
        """Whole members go straight to their targets, and others through a buffer."""
        stored, whole_sizes, methods, crcs = ints(self.table[numbers, STORED_SIZE : CRC + 1].T)
        is_part = sizes != whole_sizes
        buffer = np.empty((edges := offsets_of(whole_sizes * is_part))[-1], np.uint8)
        outs = np.where(is_part, address(buffer) + edges[:-1], targets)
        done = np.zeros_like(sizes)
        if (functions := _libdeflate()) is not None and (methods == DEFLATE).all():
            done[:] = whole_sizes
            kernels.io.archives.inflate(functions, sources, stored, outs, done)
        # A stream takes any method, and can say what is wrong.
        for each in np.flatnonzero((done == 0) | (_checksums(outs, done) != crcs)).tolist():
            data = io.BytesIO(ranges.memory_at(sources[each], stored[each]).data)
            member = Member._make(self.table[numbers[each]].tolist())._replace(start=0)
            stream = MemberStream(data, member, self.path_of(numbers[each]), None)
            stream.readinto(ranges.memory_at(outs[each], member.size).data)
        kernels.io.copy.copy_ranges((outs + offsets)[is_part], sizes[is_part], targets[is_part])


@functools.cache
def _libdeflate() -> Ints | None:
    """Return its functions, if they are exported. The archive's checksums test each result."""
    names = ("crc32", "deflate_decompress", "alloc_decompressor", "free_decompressor")
    return libraries.exported("deflate._deflate", *(f"libdeflate_{name}" for name in names))


def _checksums(sources: Ints, sizes: Ints) -> Ints:
    found = np.zeros_like(sizes)
    if (functions := _libdeflate()) is not None:
        kernels.io.archives.checksum(functions, sources, sizes, found)
        return found
    for each in np.flatnonzero(sizes).tolist():
        found[each] = isal_zlib.crc32(ranges.memory_at(sources[each], sizes[each]).data)
    return found
