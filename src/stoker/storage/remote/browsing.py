"""Finds the objects that a URL with or without wildcards stands for."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from stoker.errors import DataError
from stoker.storage.remote import catalog, urls
from stoker.storage.remote.catalog import Bucket

_WORTH_A_LISTING = 256  # named objects, above which their folders are listed
_WILDCARD = re.compile(r"[*?[]")


def public(url: str) -> str:
    """Return the one spelling of a URL that is shown and stored, which has no secret."""
    bucket, key = catalog.locate(url)
    return urls.join(bucket.store.connection.root, key)


def refresh(patterns: Iterable[str]) -> None:
    """Forget what these URLs held, and ask at once for all that may be single objects."""
    roots, plain = defaultdict[Bucket, set[str]](set), defaultdict[Bucket, list[str]](list)
    for pattern in patterns:
        root, rest = split_pattern(pattern)
        bucket, key = catalog.locate(root)
        roots[bucket].add(key)
        plain[bucket] += [key] if not rest and not pattern.endswith("/") else []
    for bucket, keys in plain.items():
        bucket.forget(roots[bucket])
        if len(keys) > _WORTH_A_LISTING:
            look_up(urls.join(bucket.store.connection.root, key) for key in keys)
        bucket.look_up(keys)


def forget_bucket(url: str) -> None:
    """Forget all that this URL's bucket held."""
    catalog.locate(url)[0].forget({""})


def look_up(paths: Iterable[str]) -> None:
    """Learn of many objects: by listing their folders, or where that is refused, one by one."""
    by_bucket: dict[Bucket, list[str]] = {}
    for bucket, key in map(catalog.locate, paths):
        by_bucket.setdefault(bucket, []).append(key)
    for bucket, keys in by_bucket.items():
        if bucket.can_list:
            try:
                bucket.list(key.rpartition("/")[0] for key in keys)
            except DataError:
                bucket.can_list = False
        bucket.look_up(keys)


def split_pattern(url: str) -> tuple[str, str]:
    """Return the folder before the first wildcard and the pattern after it, or the URL and ""."""
    root, key = urls.split(url := public(url))
    if urls.is_web(url) or not (wildcard := _WILDCARD.search(key)):
        return url, ""
    start = key.rfind("/", 0, wildcard.start()) + 1
    return urls.join(root, key[:start].rstrip("/")), key[start:]


def past_existing_names(folder: str, pattern: str) -> tuple[str, str]:
    """Move a pattern's first steps to its folder while they exist: "scan[1].npy" may be a name."""
    while pattern and (steps := pattern.partition("/"))[0] in entries(folder):
        folder, pattern = f"{folder}/{steps[0]}", steps[2]
    return folder, pattern


def exists(url: str) -> bool:
    """Ask whether a name with braces in it is an object or a folder as it stands."""
    with suppress(DataError):  # the names that it expands to will meet the same refusal
        if not urls.is_web(url) and not split_pattern(url)[1]:
            refresh([url])
            return is_object(url) or is_folder(url)
    return False


def is_object(url: str) -> bool:
    bucket, key = catalog.locate(url)
    return bucket.info(key) is not None


def entries(url: str, whole_tree: bool = False) -> dict[str, bool]:
    """Each name in a folder, and whether it is a folder itself. A missing folder is empty."""
    bucket, key = catalog.locate(url)
    bucket.list_tree(key) if whole_tree else bucket.list([key])
    return {name: info is None for name, info in bucket.folders[key].items()}


def is_folder(url: str) -> bool:
    bucket, key = catalog.locate(url)
    parent, _, name = key.rpartition("/")
    if key and parent in bucket.folders:
        return bucket.folders[parent].get(name, False) is None
    with suppress(DataError):  # it may not be ours to list
        return bool(entries(url))
    return False


def matches(folder: str, pattern: str) -> list[str]:
    """Return the objects and folders that match, as `glob` would. Each level is listed at once."""
    bucket, top = catalog.locate(folder)
    keys, steps = [top], pattern.split("/")
    for number, step in enumerate(steps, 1):
        if step == "**":
            for key in keys:
                bucket.list_tree(key)
            for key in keys:  # which grows
                keys += _children(bucket, key, "*", only_folders=True)
            if number < len(steps):
                continue
        bucket.list(keys)
        keys = [
            child for key in keys for child in _children(bucket, key, step, number < len(steps))
        ]
    return [urls.join(bucket.store.connection.root, key) for key in dict.fromkeys(keys)]


def _children(bucket: Bucket, key: str, pattern: str, only_folders: bool) -> list[str]:
    bucket.list([key])
    return [
        posixpath.join(key, name)
        for name, info in bucket.folders[key].items()
        if (info is None or not only_folders)
        and (name == pattern or (fnmatchcase(name, pattern) and name[0] != "."))
    ]
