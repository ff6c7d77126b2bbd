"""Finds the files that a path, a folder or a glob stands for, in natural order."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from stoker.errors import DataError
from stoker.storage import ranges
from stoker.storage.remote import browsing
from stoker.storage.remote.catalog import Catalog
from stoker.storage.remote.messages import StoreFailure
from stoker.storage.remote.store import error_for
from stoker.storage.remote.urls import is_url, is_web

_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success"}
STORE_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class Listing:
    """The absolute paths found under `root`. For a glob, `pattern` is the part after the root."""

    kind: Literal["file", "folder", "glob"]
    files: list[str]
    root: str = ""
    pattern: str | None = None


def list_files(source: Any) -> Listing:
    """List the files of a path, folder or glob, except hidden files and system files."""
    path = os.path.expanduser(os.fsdecode(source))
    if is_url(path):
        return _list_objects(path)
    if os.path.isfile(path) or is_store(path):
        return Listing("file", [os.path.abspath(path)])
    if os.path.isdir(path):
        root = os.path.abspath(path)
        return Listing("folder", _walk(root, frozenset()), root)
    if not re.search(r"[*?[]", path):
        problem = "this is not a regular file" if os.path.exists(path) else "no such file or folder"
        raise DataError(f"{problem}. Check the path; the working folder is {os.getcwd()}.", path)
    root = _existing_folder(path)  # brackets in folders that exist are not patterns
    matches = glob.glob(glob.escape(root) + (pattern := path[len(root) :]), recursive=True)
    named = (os.path.abspath(match) for match in matches if is_data(os.path.basename(match)))
    files = _files_among(named, pattern, os.path.isfile, os.path.isdir)
    return Listing("glob", files, os.path.abspath(root), pattern)


def _files_among(
    matches: Iterable[str],
    pattern: str,
    is_file: Callable[[str], bool],
    is_folder: Callable[[str], bool],
) -> list[str]:
    """Spark and Dask write "a.parquet" as a folder of parts, and "*.parquet" must not lose it."""
    files, extension = set[str](), os.path.splitext(pattern)[1]
    for match in matches:
        if is_file(match) or is_store(match):
            files.add(match)
        elif extension and match.endswith(extension) and is_folder(match):
            files.update(path for path in _walk(match, frozenset()) if path.endswith(extension))
    return sorted(files, key=natural)


def _list_objects(url: str) -> Listing:
    root, pattern = browsing.past_existing_names(*browsing.split_pattern(url))
    if pattern:
        matches = (m for m in browsing.matches(root, pattern) if is_data(m.rpartition("/")[2]))
        files = _files_among(matches, pattern, browsing.is_object, browsing.is_folder)
        return Listing("glob", files, root, f"/{pattern}")
    if not browsing.is_folder_name(url) and browsing.is_object(root):
        return Listing("file", [root])
    if (is_web(url) and not browsing.is_folder_name(url)) or not browsing.entries(
        root, whole_tree=True
    ):
        raise error_for(StoreFailure("missing"), root)
    if is_store(root):
        return Listing("file", [root])
    return Listing("folder", _walk(root, frozenset()), root)


def prepare(sources: Iterable[Any], catalog: Catalog) -> list[str]:
    """Expand braces, and enter the URLs among some paths in a catalog."""
    names = (name for source in sources for name in _expand_braces(os.fsdecode(source), catalog))
    paths = [catalog.claim(name) if is_url(name) else name for name in names]
    browsing.look_up_named(filter(is_url, paths))
    return paths


def absolute(path: str | os.PathLike[str]) -> str:
    """Return the full form of a path or a URL."""
    text = os.path.expanduser(path)
    return browsing.normalized(text) if is_url(text) else os.path.abspath(text)


def common_folder(folders: set[str]) -> str:
    """As `os.path.commonpath`, which would spoil the two slashes of a URL."""
    if not all(map(is_url, folders)):
        return os.path.commonpath(folders) if not any(map(is_url, folders)) else ""
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def parent_of(folder: str) -> str | None:
    parent = os.path.dirname(folder)
    return None if parent == folder or is_url(parent) != is_url(folder) else parent


def _expand_braces(source: str, catalog: Catalog) -> list[str]:
    """Expand a pattern such as "shard-{000..127}.tar". A name that exists is no pattern."""
    path = os.path.expanduser(source)
    if "{" not in path or (
        browsing.exists(catalog.claim(path)) if is_url(path) else os.path.exists(path)
    ):
        return [source]
    import braceexpand

    root = "" if is_url(path) else _existing_folder(path)
    try:
        return [root + rest for rest in braceexpand.braceexpand(path[len(root) :], escape=False)]
    except ValueError:  # the braces are unbalanced
        return [source]


def is_store(path: str) -> bool:
    """Whether a path is a Zarr store: a folder that counts as one file, and is not searched."""
    if is_url(path):
        is_folder = not browsing.is_object(path) and browsing.is_folder(path)
        return is_folder and not browsing.entries(path).keys().isdisjoint(STORE_MARKERS)
    return any(os.path.isfile(os.path.join(path, name)) for name in STORE_MARKERS)


def files_under(folder: str) -> list[str]:
    """List all files of a folder at any depth, in no order, with the hidden ones."""
    files = []
    entries = browsing.entries(folder, whole_tree=True) if is_url(folder) else list_folder(folder)
    for name, is_folder in entries.items():
        path = os.path.join(folder, name)
        files += files_under(path) if is_folder else [path]
    return files


def list_folder(folder: str) -> dict[str, bool]:
    """Each name in one folder, and whether it is a folder itself."""
    if is_url(folder):
        return browsing.entries(folder)
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.is_dir() for entry in entries}
    except OSError as error:
        raise ranges.unreadable(folder, error) from error


def has_folder(folder: str, name: str) -> bool:
    """Whether `folder` has this subfolder. It is not listed, as it may be huge or unreadable."""
    return (browsing.is_folder if is_url(folder) else os.path.isdir)(os.path.join(folder, name))


def natural(name: str) -> tuple[str, str]:
    """A key under which "part2" comes before "part10"."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(24), name), name


def is_data(name: str) -> bool:
    """Whether a name may be data: it is neither hidden nor a system file such as Thumbs.db."""
    return not name.startswith(".") and name.lower() not in _SYSTEM_NAMES


def _existing_folder(path: str) -> str:
    """Return the longest start of a path that names a folder."""
    root = os.path.dirname(path)
    while root and not os.path.isdir(root) and root != os.path.dirname(root):
        root = os.path.dirname(root)
    return root


def _walk(folder: str, above: frozenset[str]) -> list[str]:
    """List files recursively. `above` has the real paths of the folders that lead here."""
    if (
        real := folder if is_url(folder) else os.path.realpath(folder)
    ) in above:  # a circle of links
        return []
    found = list_folder(folder)
    if not found.keys().isdisjoint(STORE_MARKERS):
        return [folder]
    prefix, names = os.path.join(folder, ""), list(filter(is_data, found))
    # Names that differ only in their digits are in natural order when in plain order.
    patterns = set(os.fsencode("\0".join(names)).translate(_DIGITS_TO_ZERO).split(b"\0"))
    files = []
    for name in sorted(names, key=natural if len(patterns) > 1 else None):
        if found[name]:
            files += _walk(prefix + name, above | {real})
        else:
            files.append(prefix + name)
    return files
