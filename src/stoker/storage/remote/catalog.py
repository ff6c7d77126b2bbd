"""What this process knows of each bucket: its options, and what its folders hold.

Formats pass URLs around as plain strings, so this is where a URL gets its credentials. A listing
also fixes each object's version, until the folder is opened again.
"""

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import DataError
from stoker.runtime import settings
from stoker.runtime.notices import notice
from stoker.runtime.once import Once
from stoker.storage.remote import mirror, urls
from stoker.storage.remote.messages import ListFolder, ObjectInfo, Stat, StoreFailure
from stoker.storage.remote.mirror import BLOCK, Mirror
from stoker.storage.remote.store import MissingObject, Store, error_for, results

Entries = dict[str, ObjectInfo | None]  # by name, with None for a folder


@dataclass(eq=False)
class ObjectGroup:
    """Objects that share a mirror, which is made when the first of them is read."""

    store: Store
    url: str
    objects: dict[str, ObjectInfo]
    _mirror: Once[Mirror | None] = field(default_factory=Once)

    @property
    def mirror(self) -> Mirror | None:
        """None if the cache folder has no room for it."""
        return self._mirror.get(self._open_mirror)

    def _open_mirror(self) -> Mirror | None:
        key = mirror.key_of(self.store, self.objects)
        if (found := Mirror.open(key, self.objects, f"The mirror of {self.url}")) is None:
            cap = "" if settings.disk() is None else f" under its cap of {_cap_text()}"
            notice(
                f"The cache folder has no room{cap} for all that is read from "
                f"{self.store.connection.root}. The rest is downloaded again in every epoch, and a "
                'true shuffle takes a request for each row of it. shuffle="block" fetches each '
                "block once an epoch. Or raise stoker.configure(disk=...)."
            )
        return found


def _cap_text() -> str:
    return settings.size_text(settings.disk() or 0)


@dataclass(eq=False)
class Bucket:
    """The known folders and objects of one store. Keys have no slash at either end."""

    store: Store
    folders: dict[str, Entries] = field(default_factory=dict)
    can_list: bool = True
    _objects: dict[str, ObjectInfo | None] = field(default_factory=dict)  # asked for one by one
    _groups: dict[str, ObjectGroup] = field(default_factory=dict)  # by folder, or by large object
    _signed: dict[str, Store] = field(default_factory=dict)  # for web addresses with a secret

    def sign(self, key: str, secret_part: tuple[str, str]) -> None:
        connection = self.store.connection._replace(secret_part=secret_part)
        if any(secret_part) and self.store_for(key).connection != connection:
            self._signed[key] = Store(connection)
            self._groups.pop(key, None)

    def store_for(self, key: str) -> Store:
        return self._signed.get(key, self.store)

    def forget(self, keys: set[str]) -> None:
        """Drop what is known of some objects, or folders and all below them."""
        known: dict[str, Any]
        for known in (self.folders, self._objects, self._groups):
            for name in [name for name in known if not keys.isdisjoint(_lineage(name))]:
                known.pop(name, None)
        # Their parents' listings are out of date as well, and so are those folders' shared mirrors.
        for parent in set(map(posixpath.dirname, keys)):
            self.folders.pop(parent, None)
            self._groups.pop(f"{parent}/", None)

    def list(self, keys: Iterable[str], recursive: bool = False) -> None:
        """List the folders that are not known yet, all at once. One that is missing is empty."""
        if urls.is_web(self.store.connection.root):
            message = "a web server cannot be listed. Name its files, as in 'part-{00..31}.tar'."
            raise DataError(message, urls.join(self.store.connection.root, next(iter(keys), "")))
        keys = [key for key in dict.fromkeys(keys) if key not in self.folders]
        replies = self.store.ask([ListFolder(key, recursive) for key in keys])
        for key, reply in zip(keys, replies, strict=True):
            found: dict[str, Entries] = {key: {}}
            with suppress(MissingObject):
                for path, info in results([reply])[0].items():
                    if path:  # consoles make an empty object with the folder's own name
                        _enter(found, posixpath.join(key, path), info, key)
            self.folders |= found

    def list_tree(self, key: str) -> None:
        """List all below a folder, with a run of requests for each of its subfolders."""
        self.list([key])
        inner = [name for name, info in self.folders[key].items() if info is None]
        self.list((posixpath.join(key, name) for name in inner), recursive=True)

    def look_up(self, keys: Iterable[str]) -> None:
        """Ask for the objects that no known folder tells of, all at once."""
        keys = [key for key in dict.fromkeys(keys) if key and self._is_unknown(key)]
        replies = [self.store_for(key).ask([Stat(key)])[0] for key in keys]
        for key, reply in zip(keys, replies, strict=True):
            try:
                self._objects[key] = results([reply])[0]
            except MissingObject:
                self._objects[key] = None

    def info(self, key: str) -> ObjectInfo | None:
        """Return None if there is no such object."""
        folder, _, name = key.rpartition("/")
        if (entries := self.folders.get(folder)) is not None:
            return entries.get(name)
        self.look_up([key])
        return self._objects.get(key)

    def group_of(self, key: str) -> ObjectGroup:
        root, folder = self.store.connection.root, key.rpartition("/")[0]
        if (info := self.info(key)) is None:
            raise error_for(StoreFailure("missing"), urls.join(root, key))
        is_shared = info.size <= BLOCK and folder in self.folders
        name = f"{folder}/" if is_shared else key
        group = self._groups.get(name)
        if group is None or group.objects.get(key) != info:
            entries = self.folders[folder].items() if is_shared else ()
            small = {posixpath.join(folder, n): i for n, i in entries if i and i.size <= BLOCK}
            group = ObjectGroup(self.store_for(key), urls.join(root, name), small or {key: info})
            self._groups[name] = group
        return group

    def _is_unknown(self, key: str) -> bool:
        return key not in self._objects and key.rpartition("/")[0] not in self.folders


def _lineage(key: str) -> Iterator[str]:
    """Yield a key and the folders above it, up to the bucket's own, which is ""."""
    while key:
        yield key
        key = key.rpartition("/")[0]
    yield ""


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


_buckets: dict[str, Bucket] = {}  # by root
_default_options: dict[str, Any] = {}  # those given with local files, whose rows may name URLs


def locate(url: str) -> tuple[Bucket, str]:
    """Return a URL's bucket and its key there. A secret in the URL is noted."""
    public, secret_part = urls.without_secrets(url)
    root, key = urls.split(public)
    if root not in _buckets:
        _buckets.setdefault(root, Bucket(Store.at(root, dict(_default_options))))
    if any(secret_part):
        _buckets[root].sign(key, secret_part)
    return _buckets[root], key


def use_options(paths: Iterable[str], options: Mapping[str, Any] | None) -> None:
    """Have the buckets of these paths use the options, or, if none is a URL, any other bucket."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}")
    roots = {urls.split(urls.without_secrets(path)[0])[0] for path in paths if urls.is_url(path)}
    if options is not None and not roots:
        _default_options.clear()
        _default_options.update(options)
    for root in roots:
        store, known = Store.at(root, dict(options or {})), _buckets.get(root)
        if known and known.store.endpoint != store.endpoint:
            notice(
                f"{root} now stands for a bucket at another endpoint. Streams, and tables with a "
                "file a row, that were opened before will read from there too."
            )
        if not known or known.store.connection != store.connection:
            _buckets[root] = Bucket(store)


class Credentials:
    """Pickles as the catalog, for a spawned worker that will read URLs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (dict(_buckets), _default_options)


def _adopt(buckets: dict[str, Bucket], default_options: dict[str, Any]) -> Credentials:
    for root, bucket in buckets.items():
        _buckets.setdefault(root, bucket)
    _default_options.update(default_options | _default_options)
    return Credentials()
