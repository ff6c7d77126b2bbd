"""Reads batches of byte ranges from the objects of one column."""

from contextlib import suppress

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, groups, ints
from stoker.errors import DataError
from stoker.storage import ranges
from stoker.storage.paths import Paths
from stoker.storage.remote.reading import StoredObject, read_straight
from stoker.storage.remote.store import results


class ObjectSet:
    """Objects that ranges refer to by number. Their mirrors are opened when it is made.

    `addresses` tells where each lies in memory. It is None unless all have mirrors that are mapped.
    """

    def __init__(self, objects: list[StoredObject]) -> None:
        self._objects = objects
        mirrors = [each.mirror for each in objects]
        pairs = list(zip(mirrors, objects, strict=True))
        self._mirrors = [mirror for mirror in dict.fromkeys(mirrors) if mirror]
        numbers = {mirror: number for number, mirror in enumerate(self._mirrors)}
        self._homes = ints([numbers[mirror] if mirror else -1 for mirror in mirrors])
        in_mirror = [mirror.numbers[each.key] if mirror else 0 for mirror, each in pairs]
        self._in_mirror = ints(in_mirror)
        self._starts = ints(
            [m.bases[n] if m else 0 for m, n in zip(mirrors, in_mirror, strict=True)]
        )
        self._paths = Paths(mirror.path for mirror in self._mirrors)
        self._is_whole = np.zeros(len(self._mirrors) + 1, bool)  # the last stands for no mirror
        self.all_mirrored = None not in mirrors
        maps = [address(mirror.map) for mirror in self._mirrors if mirror.map is not None]
        are_mapped = self.all_mirrored and len(maps) == len(self._mirrors)
        self.addresses = ints(maps)[self._homes] + self._starts if are_mapped else None

    def need(self, numbers: Ints, offsets: Ints, sizes: Ints) -> Array:
        """Have the mirrors fetch some ranges, and return which of those they now hold."""
        homes = self._homes[numbers]
        is_held = homes >= 0
        asked, lacking = [], np.flatnonzero(is_held & ~self._is_whole[homes])
        # All mirrors are asked before any is waited for.
        for home, picks in groups(homes[lacking]):
            mirror, picks = self._mirrors[home], lacking[picks]
            wanted = self._in_mirror[numbers[picks]], offsets[picks], sizes[picks]
            asked.append((home, picks, wanted, mirror.request(*wanted)))
        results([reply for *_, replies in asked for reply in replies])
        for home, picks, wanted, replies in asked:
            mirror = self._mirrors[home]
            if not mirror.wait_for(replies, *wanted):
                is_held[picks] = self.all_mirrored = False
            self._is_whole[home] = mirror.is_whole and not mirror.is_lost
        return is_held

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        """Copy each range to its target. It must lie within its object."""
        wanted = numbers, offsets, sizes, targets
        is_held = self.need(numbers, offsets, sizes)
        if not self._copy(*(each[is_held] for each in wanted)):
            is_held[:] = False
        if not is_held.all():
            read_straight(self._objects, *(each[~is_held] for each in wanted))

    def _copy(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> bool:
        """Read from the mirrors. Returns False if one has been removed."""
        if self.addresses is not None:
            kernels.io.copy.copy_ranges(
                self.addresses[numbers] + offsets, ints(sizes), ints(targets)
            )
            return True
        order = np.argsort(homes := self._homes[numbers], kind="stable")
        wanted = homes, self._starts[numbers] + offsets, sizes, targets
        with suppress(DataError):
            ranges.read(self._paths, *(ints(each[order]) for each in wanted))
            return True
        for home in set(homes.tolist()):
            self._mirrors[home].give_up("it has been removed")
            self._is_whole[home] = self.all_mirrored = False
        return False
