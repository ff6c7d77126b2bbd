"""The folders and objects of one store, each at the version that it had when first seen."""

import posixpath
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import DataError, unless_unreadable
from stoker.storage.remote import urls
from stoker.storage.remote.messages import EXTENT, ListFolder, ObjectInfo, Stat, StoreFailure
from stoker.storage.remote.object_group import ObjectGroup
from stoker.storage.remote.store import MissingObject, Store, error_for, results

Entries = dict[str, ObjectInfo | None]  # by name, with None for a folder


@dataclass(eq=False)
class Bucket:
    """The known folders and objects of one store. Keys have no slash at either end."""

    store: Store
    folders: dict[str, Entries] = field(default_factory=dict)
    can_list: bool = True
    _objects: dict[str, ObjectInfo | None] = field(default_factory=dict)  # asked for one by one
    _groups: dict[str, ObjectGroup] = field(default_factory=dict)  # by folder, or by large object

    def __getstate__(self) -> dict[str, Any]:
        """Other threads may be adding to the dicts. Groups are made again where they are needed."""
        known = {"folders": dict(self.folders), "_objects": dict(self._objects), "_groups": {}}
        return vars(self) | known

    def list(self, keys: Iterable[str], recursive: bool = False) -> None:
        """List the folders that are not known yet, all at once. One that is missing is empty."""
        if urls.is_web(self.store.root):
            message = "a web server cannot be listed. Name its files, as in 'part-{00..31}.tar'."
            raise DataError(message, urls.join(self.store.root, next(iter(keys), "")))
        keys = [key for key in dict.fromkeys(keys) if key not in self.folders]
        replies = self.store.ask([ListFolder(key, recursive) for key in keys])
        for key, reply in zip(keys, replies, strict=True):
            found: dict[str, Entries] = {key: {}}
            with suppress(MissingObject):
                for path, info in results([reply])[0].items():
                    if path:  # consoles make an empty object with the folder's own name
                        _enter(found, posixpath.join(key, path), info, key)
            for folder, entries in found.items():
                self.folders.setdefault(folder, entries)

    def list_tree(self, key: str) -> None:
        """List all below a folder, with a run of requests for each of its subfolders."""
        self.list([key])
        inner = [name for name, info in self.folders[key].items() if info is None]
        self.list((posixpath.join(key, name) for name in inner), recursive=True)

    def info(self, key: str) -> ObjectInfo | None:
        """Return None if there is no such object."""
        if self._is_unknown(key):
            stat_unknown([(self, key)])
        if key in self._objects:  # which was asked for before any listing told of it
            return self._objects[key]
        folder, _, name = key.rpartition("/")
        return self.folders.get(folder, {}).get(name)

    def group_of(self, key: str) -> ObjectGroup:
        root, folder = self.store.root, key.rpartition("/")[0]
        if (info := self.info(key)) is None:
            raise error_for(StoreFailure("missing"), urls.join(root, key))
        listed = self.folders.get(folder, {}).get(key.rpartition("/")[2])
        is_shared = info.size <= EXTENT and listed == info
        name = f"{folder}/" if is_shared else key
        if (group := self._groups.get(name)) is None:
            entries = self.folders[folder].items() if is_shared else ()
            small = {posixpath.join(folder, n): i for n, i in entries if i and i.size <= EXTENT}
            group = ObjectGroup(self.store, name, small or {key: info})
            group = self._groups.setdefault(name, group)
        return group

    def _is_unknown(self, key: str) -> bool:
        if key in self._objects or key.rpartition("/")[0] in self.folders:
            return False
        return bool(key) or urls.is_web(self.store.root)

    def _is_folder_marker(self, key: str, info: ObjectInfo) -> bool:
        """Some tools leave an empty object under a folder's own name."""
        if not info.size:
            with unless_unreadable():  # it may not be ours to list
                self.list([key])
                return bool(self.folders[key])
        return False


def stat_unknown(objects: Iterable[tuple[Bucket, str]]) -> None:
    """Ask for the objects that no known folder tells of, all at once."""
    unknown = [(bucket, key) for bucket, key in dict.fromkeys(objects) if bucket._is_unknown(key)]
    replies = [bucket.store.ask([Stat(key)])[0] for bucket, key in unknown]
    for (bucket, key), reply in zip(unknown, replies, strict=True):
        info = None
        with suppress(MissingObject):
            [info] = results([reply])
        is_marker = info is not None and bucket._is_folder_marker(key, info)
        bucket._objects.setdefault(key, None if is_marker else info)


def _enter(folders: dict[str, Entries], path: str, info: ObjectInfo | None, top: str) -> None:
    """Add an object or a folder to its parent, and each new parent to its own, up to `top`."""
    while path != top:
        path, _, name = path.rpartition("/")
        is_known = path in folders
        entries = folders.setdefault(path, {})
        # A folder wins over an object of its name, which is a console's marker for it.
        entries[name] = info if entries.get(name, info) is not None else None
        if is_known:
            return
        info = None
