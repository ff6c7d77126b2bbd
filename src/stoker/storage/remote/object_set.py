"""Reads batches of byte ranges from the objects of one column."""

from collections.abc import Iterator

import numpy as np

from stoker import kernels
from stoker.arrays import Ints, address, groups, ints
from stoker.storage.remote.bucket import ObjectGroup
from stoker.storage.remote.mirror import Mirror
from stoker.storage.remote.reading import StoredObject, read_straight
from stoker.storage.remote.store import results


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
        self._places = ints([mirror.numbers[each.key] if mirror else 0 for mirror, each in pairs])
        starts = {mirror: address(mirror.data) for mirror in set(mirrors) if mirror}
        places = zip(mirrors, self._places.tolist(), strict=True)
        self.addresses = ints([starts[m] + m.bases[place] if m else 0 for m, place in places])
        self.all_mirrored = bool(self._is_mirrored.all())

    def need(self, numbers: Ints, offsets: Ints, sizes: Ints) -> None:
        """Return when these ranges of mirrored objects can be read at `addresses`."""
        shares = list(self._incomplete(numbers))
        wanted = [(self._places[numbers[own]], offsets[own], sizes[own]) for _, _, own in shares]
        pairs = list(zip(shares, wanted, strict=True))
        # All mirrors are asked before any is waited for.
        results([r for (group, mirror, _), w in pairs for r in mirror.request(group.store, *w)])
        for (group, mirror, _), ranges in pairs:
            mirror.need(group.store, *ranges)

    def prefetch(self, numbers: Ints, offsets: Ints, sizes: Ints) -> None:
        for group, mirror, own in self._incomplete(numbers):
            mirror.request(group.store, self._places[numbers[own]], offsets[own], sizes[own])

    def read(self, numbers: Ints, offsets: Ints, sizes: Ints, targets: Ints) -> None:
        """Copy each range to its target. It must lie within its object."""
        if not self.all_mirrored:
            kept, ranges = self._is_mirrored[numbers], (numbers, offsets, sizes, targets)
            read_straight(self._objects, *(each[~kept] for each in ranges))
            numbers, offsets, sizes, targets = (each[kept] for each in ranges)
        self.need(numbers, offsets, sizes)
        kernels.io.copy.copy_ranges(self.addresses[numbers] + offsets, ints(sizes), ints(targets))

    def _incomplete(self, numbers: Ints) -> Iterator[tuple[ObjectGroup, Mirror, Ints]]:
        if len(self._groups) > 8 or not all(g.mirror and g.mirror.is_whole for g in self._groups):
            for number, own in groups(self._group_numbers[numbers]):
                group = self._groups[number]
                if group.mirror is not None and not group.mirror.is_whole:
                    yield group, group.mirror, own
