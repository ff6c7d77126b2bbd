"""Reads batches of byte ranges from the objects of one column."""

from collections.abc import Iterator

import numpy as np

from stoker import kernels
from stoker.arrays import Ints, address, groups, ints
from stoker.storage.remote.mirror import Mirror
from stoker.storage.remote.reading import StoredObject, read_straight
from stoker.storage.remote.store import Store, results


class ObjectSet:
    """Objects that ranges refer to by number. Their mirrors are opened when it is made."""

    def __init__(self, objects: list[StoredObject]) -> None:
        self._objects = objects
        mirrors = [each.group.mirror for each in objects]
        self._groups = list(dict.fromkeys(each.group for each in objects))
        numbers = {group: number for number, group in enumerate(self._groups)}
        self._group_numbers = ints([numbers[each.group] for each in objects])
        self._is_mirrored = np.array([mirror is not None for mirror in mirrors])
        pairs = list(zip(mirrors, objects, strict=True))
        self._in_mirror = ints(
            [mirror.numbers[each.key] if mirror else 0 for mirror, each in pairs]
        )
        starts = {mirror: address(mirror.data) for mirror in set(mirrors) if mirror}
        numbered = zip(mirrors, self._in_mirror.tolist(), strict=True)
        self.addresses = ints([starts[m] + m.bases[number] if m else 0 for m, number in numbered])
        self.all_mirrored = bool(self._is_mirrored.all())

    def need(self, numbers: Ints, offsets: Ints, sizes: Ints) -> None:
        """Return when these ranges of mirrored objects can be read at `addresses`."""
        lacking = list(self._lacking(numbers, offsets, sizes))
        # All mirrors are asked before any is waited for.
        replies = []
        for store, mirror, ranges in lacking:
            replies += mirror.request(store, *ranges)
        results(replies)
        for store, mirror, ranges in lacking:
            mirror.need(store, *ranges)

    def prefetch(self, numbers: Ints, offsets: Ints, sizes: Ints) -> None:
        for store, mirror, ranges in self._lacking(numbers, offsets, sizes):
            mirror.request(store, *ranges)

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        """Copy each range to its target. It must lie within its object."""
        if not self.all_mirrored:
            kept, ranges = self._is_mirrored[numbers], (numbers, offsets, sizes, targets)
            read_straight(self._objects, *(each[~kept] for each in ranges))
            numbers, offsets, sizes, targets = (each[kept] for each in ranges)
        self.need(numbers, offsets, sizes)
        kernels.io.copy.copy_ranges(self.addresses[numbers] + offsets, ints(sizes), ints(targets))

    def _lacking(
        self, numbers: Ints, offsets: Ints, sizes: Ints
    ) -> Iterator[tuple[Store, Mirror, tuple[Ints, Ints, Ints]]]:
        """Yield each mirror that is not yet whole, with those of the ranges that lie in it."""
        if len(self._groups) > 8 or not all(g.mirror and g.mirror.is_whole for g in self._groups):
            for number, positions in groups(self._group_numbers[numbers]):
                group = self._groups[number]
                if group.mirror is not None and not group.mirror.is_whole:
                    in_mirror = self._in_mirror[numbers[positions]]
                    yield (
                        group.store,
                        group.mirror,
                        (in_mirror, offsets[positions], sizes[positions]),
                    )
