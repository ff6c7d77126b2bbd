"""Finds the objects that a URL with or without wildcards stands for."""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from stoker.errors import unless_unreadable
from stoker.storage.remote import catalog, urls
from stoker.storage.remote.bucket import Bucket, stat_unknown

_WORTH_A_LISTING = 256  # named objects, above which their folders are listed
_WILDCARD = re.compile(r"[*?[]")


def normalized(url: str) -> str:
    """Return the one spelling of a URL, which has no secret."""
    bucket, key = catalog.locate(url)
    return urls.join(bucket.store.root, key)


def look_up_named(patterns: Iterable[str]) -> None:
    """Ask at once for all of these URLs that may be single objects."""
    plain = [url for url in patterns if not split_pattern(url)[1] and not is_folder_name(url)]
    if len(plain) > _WORTH_A_LISTING:
        look_up(plain)
    stat_unknown(map(catalog.locate, plain))


def is_folder_name(url: str) -> bool:
    """Whether a URL ends in a slash, and not in a query that was taken out."""
    return url.endswith("/") and not catalog.locate(url)[0].store.connection.secret_part.query


def look_up(paths: Iterable[str]) -> None:
    """Learn of many objects: by listing their folders, or where that is refused, one by one."""
    objects, by_bucket = list(map(catalog.locate, paths)), dict[Bucket, list[str]]()
    for bucket, key in objects:
        by_bucket.setdefault(bucket, []).append(key)
    for bucket, keys in by_bucket.items():
        if bucket.can_list:
            with unless_unreadable():
                bucket.list(key.rpartition("/")[0] for key in keys)
                continue
            bucket.can_list = False
    stat_unknown(objects)


def split_pattern(url: str) -> tuple[str, str]:
    """Return the folder before the first wildcard and the pattern after it, or the URL and ""."""
    root, key = urls.split(url := normalized(url))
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
    with unless_unreadable():  # the names that it expands to will meet the same refusal
        if not urls.is_web(url) and not split_pattern(url)[1]:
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
    with unless_unreadable():  # it may not be ours to list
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
    return [urls.join(bucket.store.root, key) for key in dict.fromkeys(keys)]


def _children(bucket: Bucket, key: str, pattern: str, only_folders: bool) -> list[str]:
    bucket.list([key])
    return [
        posixpath.join(key, name)
        for name, info in bucket.folders[key].items()
        if (info is None or not only_folders)
        and (name == pattern or (fnmatchcase(name, pattern) and name[0] != "."))
    ]
