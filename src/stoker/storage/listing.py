"""Finds the files that a path, a folder or a glob stands for, in natural order."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from stoker.errors import DataError
from stoker.storage import ranges
from stoker.storage.files import Archive, is_file, locate_member
from stoker.storage.paths import ARCHIVE_END
from stoker.storage.remote import browsing
from stoker.storage.remote.catalog import Catalog
from stoker.storage.remote.messages import StoreFailure
from stoker.storage.remote.store import error_for
from stoker.storage.remote.urls import is_url, is_web

_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "_success", "meta-inf"}
STORE_MARKERS = ("zarr.json", ".zgroup", ".zarray")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_WILDCARD = re.compile(r"[*?[]")
_COMPRESSED_TAR = re.compile(r"(?i).*?\.(tgz|tar\.(gz|bz2|xz|zst))(?=[/\\])")
_DIGITS = re.compile(r"\d+")


@dataclass(frozen=True)
class Listing:
    """The absolute paths found under `root`. For a glob, `pattern` is the part after the root.

    A glob that goes on inside archives has the listing of each among its `parts`.
    """

    kind: Literal["file", "folder", "glob"]
    files: list[str]
    root: str = ""
    pattern: str | None = None
    parts: "tuple[Listing, ...]" = field(default=(), kw_only=True)


def list_files(source: Any) -> Listing:
    """List the files of a path, folder or glob, except hidden files and system files."""
    path = os.path.expanduser(os.fsdecode(source))
    if located := locate_member(path):
        return _list_members(*located)
    found = _list_objects(path) if is_url(path) else _list_on_disk(path)
    if found.kind == "glob" and not found.files and (end := ARCHIVE_END.search(path)):
        inside = path[end.end() :].replace(os.sep, "/")
        return _list_in_each(list_files(path[: end.end() - 1]), inside, found)
    return found


def _list_on_disk(path: str) -> Listing:
    if os.path.isfile(path) or is_store(path):
        return Listing("file", [os.path.abspath(path)])
    if os.path.isdir(path):
        root = os.path.abspath(path)
        return Listing("folder", _walk(root, frozenset()), root)
    _refuse_compressed_tar(path)
    if not _WILDCARD.search(path):
        problem = "this is not a regular file" if os.path.exists(path) else "no such file or folder"
        raise DataError(f"{problem}. Check the path; the working folder is {os.getcwd()}.", path)
    root = _existing_folder(path)  # brackets in folders that exist are not patterns
    matches = glob.glob(glob.escape(root) + (pattern := path[len(root) :]), recursive=True)
    named = (os.path.abspath(match) for match in matches if is_data(os.path.basename(match)))
    files = _files_among(named, pattern, os.path.isfile, os.path.isdir)
    return Listing("glob", files, os.path.abspath(root), pattern)


def _list_members(archive: Archive, name: str) -> Listing:
    """List what a path or a glob names inside an archive."""
    index, steps = archive.index, name.strip("/").split("/")
    if index.has_folder(name):
        root = archive.join(posixpath.normpath(f"/{name}"))
        files = _walk(root, frozenset())
        return Listing("file" if files == [root] else "folder", files, root)
    if (number := int(index.find([name])[0])) >= 0:
        return Listing("file", [archive.path_of(number)])
    if not _WILDCARD.search(name):
        raise archive.missing(name)
    fixed = max(n for n in range(len(steps)) if index.has_folder("/".join(steps[:n])))
    folder, pattern = "/".join(steps[:fixed]), "/".join(steps[fixed:])
    found = {archive.join(each): kind for each, kind in index.matches(folder, pattern).items()}
    named = (match for match in found if is_data(os.path.basename(match)) and name[-1] != "/")
    files = _files_among(named, pattern, lambda match: not found[match], found.__getitem__)
    listed = Listing("glob", files, archive.join(folder), f"/{pattern}")
    if not files and (end := ARCHIVE_END.search(name)):
        outer = _list_members(archive, name[: end.end() - 1])
        return _list_in_each(outer, name[end.end() :], listed)
    return listed


def _list_in_each(archives: Listing, rest: str, whole: Listing) -> Listing:
    """List a glob such as "*.zip/train", which goes on inside the archives that it matches."""
    parts: list[Listing] = []
    for archive, _ in filter(None, (locate_member(f"{each}/") for each in archives.files)):
        if archive.index.has_folder(rest) or _WILDCARD.search(rest) or is_file(archive.join(rest)):
            found = _list_members(archive, rest)
            parts += found.parts or [found] * bool(found.files)
    return replace(whole, files=[path for each in parts for path in each.files], parts=tuple(parts))


def _refuse_compressed_tar(path: str) -> None:
    if (match := _COMPRESSED_TAR.match(path)) and is_file(match[0]):
        message = "a compressed tar can only be read in order, and so is no folder. Decompress it."
        raise DataError(f"{message} For shards, use stoker.stream(path).cache().", match[0])


def _files_among(
    matches: Iterable[str],
    pattern: str,
    names_file: Callable[[str], bool],
    names_folder: Callable[[str], bool],
) -> list[str]:
    """Spark and Dask write "a.parquet" as a folder of parts, and "*.parquet" must not lose it."""
    files, extension = set[str](), os.path.splitext(pattern)[1]
    for match in matches:
        if names_file(match) or is_store(match):
            files.add(match)
        elif extension and match.endswith(extension) and names_folder(match):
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
        _refuse_compressed_tar(url)
        raise error_for(StoreFailure("missing"), root)
    if is_store(root):
        return Listing("file", [root])
    return Listing("folder", _walk(root, frozenset()), root)


def prepare(sources: Iterable[Any], catalog: Catalog) -> list[str]:
    """Expand braces, and enter the URLs among some paths in a catalog."""
    names = (name for source in sources for name in _expand_braces(os.fsdecode(source), catalog))
    paths = [catalog.claim(name) if is_url(name) else name for name in names]
    browsing.look_up_named(each for each in paths if is_url(each) and not ARCHIVE_END.search(each))
    return paths


def absolute(path: str | os.PathLike[str]) -> str:
    """Return the full form of a path or a URL."""
    text = os.path.expanduser(path)
    if is_url(text) and (located := locate_member(text)):  # a member's name may hold a "?"
        return located[0].join(located[1])
    return browsing.normalized(text) if is_url(text) else os.path.abspath(text)


def common_folder(folders: set[str]) -> str:
    """As `os.path.commonpath`, which would spoil the two slashes of a URL. "" if there is none."""
    if not any(map(is_url, folders)):
        with suppress(ValueError):  # they are on several drives
            return os.path.commonpath(folders)
    if not all(map(is_url, folders)):
        return ""
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def joined(folder: str, *names: str) -> str:
    """As `os.path.join`, which on Windows would put backslashes into a URL."""
    if is_url(folder):
        return posixpath.join(folder, *(name.replace(os.sep, "/") for name in names))
    return os.path.join(folder, *names)


def parent_of(folder: str) -> str | None:
    parent = os.path.dirname(folder)
    return None if parent == folder or is_url(parent) != is_url(folder) else parent


def _expand_braces(source: str, catalog: Catalog) -> list[str]:
    """Expand a pattern such as "shard-{000..127}.tar". A name that exists is no pattern."""
    path = os.path.expanduser(source)
    if "{" not in path or _exists(catalog.claim(path) if is_url(path) else path):
        return [source]
    import braceexpand

    root = "" if is_url(path) else _existing_folder(path)
    try:
        return [root + rest for rest in braceexpand.braceexpand(path[len(root) :], escape=False)]
    except ValueError:  # the braces are unbalanced
        return [source]


def _exists(path: str) -> bool:
    if located := locate_member(path):
        return is_file(path) or located[0].index.has_folder(located[1])
    return browsing.exists(path) if is_url(path) else os.path.exists(path)


def is_store(path: str) -> bool:
    """Whether a path is a Zarr store: a folder that counts as one file, and is not searched."""
    # A tar is looked into only if the path leads into it, since shards would all be scanned.
    if ARCHIVE_END.search(path) or path.lower().endswith(".zarr.zip"):
        if located := locate_member(path if path.endswith(".tar") else f"{path}/"):
            archive, name = located
            return bool((archive.index.find(f"{name}/{each}" for each in STORE_MARKERS) >= 0).any())
    if is_url(path):
        is_folder = not browsing.is_object(path) and browsing.is_folder(path)
        return is_folder and not browsing.entries(path).keys().isdisjoint(STORE_MARKERS)
    return any(os.path.isfile(os.path.join(path, name)) for name in STORE_MARKERS)


def files_under(folder: str) -> list[str]:
    """List all files of a folder at any depth, in no order, with the hidden ones."""
    files = []
    for name, is_folder in list_folder(folder, whole_tree=True).items():
        path = joined(folder, name)
        files += files_under(path) if is_folder else [path]
    return files


def list_folder(folder: str, whole_tree: bool = False) -> dict[str, bool]:
    """Each name in one folder or archive, and whether it is a folder itself.

    With `whole_tree`, a store is asked for all that lies below too, to save requests.
    """
    if located := locate_member(f"{folder}/"):
        return located[0].index.entries(located[1])
    if is_url(folder):
        return browsing.entries(folder, whole_tree)
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.is_dir() for entry in entries}
    except OSError as error:
        raise ranges.unreadable(folder, error) from error


def has_folder(folder: str, name: str) -> bool:
    """Whether `folder` has this subfolder. It is not listed, as it may be huge or unreadable."""
    if located := locate_member(f"{folder}/"):
        return located[0].index.has_folder(f"{located[1]}/{name}")
    return (browsing.is_folder if is_url(folder) else os.path.isdir)(joined(folder, name))


def can_be_listed(folder: str) -> bool:
    """A web server's folders cannot, but those of an archive on it can."""
    return not is_web(folder) or locate_member(f"{folder}/") is not None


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
    prefix, names = joined(folder, ""), list(filter(is_data, found))
    # Names that differ only in their digits are in natural order when in plain order.
    patterns = set(os.fsencode("\0".join(names)).translate(_DIGITS_TO_ZERO).split(b"\0"))
    files = []
    for name in sorted(names, key=natural if len(patterns) > 1 else None):
        if found[name]:
            files += _walk(prefix + name, above | {real})
        else:
            files.append(prefix + name)
    return files
