"""Finds the mirror of each object, or makes one.

A large object has a mirror of its own, and the small objects of a folder share one. Folders change,
if only by a log beside the data. So the mirrors that a folder has go on serving the objects that
are as they were, and the others get a further one.
"""

import hashlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from stoker.errors import shown
from stoker.runtime import settings
from stoker.runtime.notices import notice
from stoker.runtime.once import PerProcess
from stoker.storage.remote import urls
from stoker.storage.remote.messages import ObjectInfo
from stoker.storage.remote.mirror import WITHOUT_MIRROR, Mirror
from stoker.storage.remote.store import Store

_VERSION = 3
_LONGEST_GAP = 4  # that eviction may leave in the numbers of a group's mirrors


@dataclass(eq=False)
class ObjectGroup:
    """Objects that may share a mirror. `name` is their folder and a slash, or the key of one."""

    store: Store
    name: str
    objects: dict[str, ObjectInfo]
    _mirrors: dict[str, Mirror | None] = field(default_factory=dict)  # by key
    _lock: PerProcess[threading.Lock] = field(default_factory=lambda: PerProcess(threading.Lock))

    def __reduce__(self) -> tuple[object, ...]:
        return ObjectGroup, (self.store, self.name, self.objects)

    def mirror_of(self, key: str) -> Mirror | None:
        """Return None if the cache folder has no room for one."""
        if key not in self._mirrors:
            with self._lock.get():
                if key not in self._mirrors:
                    self._assign(key)
        found = self._mirrors[key]
        return None if found is None or found.is_lost else found

    def _assign(self, key: str) -> None:
        useful, gap = set(), 0
        for folder in self._folders():
            if self._adopt(Mirror.load(folder, self.store)):
                useful.add(folder)
            gap = 0 if folder in useful or folder.exists() else gap + 1
            if key in self._mirrors or gap == _LONGEST_GAP:
                break
        about = f"The mirror of {shown(urls.join(self.store.root, self.name))}"
        spare = (folder for folder in self._folders() if folder not in useful)
        while key not in self._mirrors:
            rest = {name: info for name, info in self.objects.items() if name not in self._mirrors}
            # It may be another job's, which holds other versions.
            if made := Mirror.create(next(spare), self.store, rest, about):
                self._adopt(made)
            else:
                self._mirrors |= dict.fromkeys(rest)
                self._tell_of_no_room()

    def _adopt(self, mirror: Mirror | None) -> bool:
        """Use a mirror for the objects that it holds, and return whether there are any."""
        held = (
            [key for key, info in mirror.objects if self.objects.get(key) == info] if mirror else []
        )
        for key in held:
            self._mirrors.setdefault(key, mirror)
        return bool(held)

    def _folders(self) -> Iterator[Path]:
        root = settings.cache_dir()
        for number in count():
            stamp = ascii((_VERSION, self.store.identity, self.name, number)).encode()
            yield root / f"{hashlib.blake2b(stamp, digest_size=16).hexdigest()}.stoker"

    def _tell_of_no_room(self) -> None:
        disk = settings.disk()
        cap = "" if disk is None else f" under its cap of {settings.size_text(disk)}"
        notice(
            f"The cache folder has no room{cap} for all that is read from {self.store.root}. "
            f"{WITHOUT_MIRROR} Or raise stoker.configure(disk=...)."
        )
