"""The members of an archive by name, in arrays, so that a million cost no Python objects."""

import os
import posixpath
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import IO, Protocol

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, ints
from stoker.runtime.garbage import without_collections
from stoker.runtime.once import Once
from stoker.storage import file_indexes
from stoker.storage.archives import tars, zips
from stoker.storage.archives.members import BROKEN_LINK, Link, Member, damaged
from stoker.storage.file_indexes import FileIndex, IndexedFile
from stoker.storage.paths import Paths

_WORTH_SAVING = 16 << 20  # bytes of an archive, from which its index goes to the cache folder
_MOST_REMEMBERED = 1 << 30  # bytes of indexes, which is some ten million members
_MOST_HOPS, _MOST_COPIES = 8, 32  # from one link to the next; of the members, through links


class ArchiveFile(IndexedFile, Protocol):
    size: int

    def open(self) -> AbstractContextManager[IO[bytes]]: ...


class ArchiveIndex:
    """`table` has a row of `Member`'s fields for each of the sorted `names`.

    Names have slashes on any system, and an empty folder's ends in one.
    """

    def __init__(self, arrays: list[Array]) -> None:
        text, starts, self.table = arrays
        self.names = Paths.over(text, starts)
        self.nbytes = sum(array.nbytes for array in arrays)

    def find(self, names: Iterable[str]) -> Ints:
        """Return the number of each member, or -1 if there is none."""
        return self.find_after("", Paths(map(_plain, names)))

    def find_after(self, prefix: str, paths: Paths) -> Ints:
        """As `find`, for paths that are just `prefix` and a member's name. Any other gets -1."""
        numbers, start = np.empty(len(paths), np.int64), Paths([prefix]).text[:-1]
        names = self.names.text, self.names.starts
        kernels.io.archives.find(*names, start, paths.text, ints(paths.starts), numbers)
        return numbers

    def rows(self, numbers: Ints) -> Ints:
        """Return rows of the table, with one that cannot be read for each -1."""
        rows = np.full((len(numbers), self.table.shape[1]), BROKEN_LINK)
        rows[numbers >= 0] = self.table[numbers[numbers >= 0]]
        return rows

    def has_folder(self, folder: str) -> bool:
        return not _plain(folder) or bool(_numbers_under(self.names, _plain(folder)))

    def entries(self, folder: str) -> dict[str, bool]:
        """Each name in a folder, and whether it is a folder itself."""
        numbers = _numbers_under(self.names, folder := _plain(folder))
        inside = Paths.over(self.names.text, self.names.starts[numbers.start : numbers.stop + 1])
        split = (name[len(folder) + bool(folder) :].partition("/") for name in inside)
        return {name: bool(slash) for name, slash, _ in split if name}

    def matches(self, folder: str, pattern: str) -> dict[str, bool]:
        """Return the names under a folder that `glob` would give, and which of them are folders."""
        found = {folder: True}
        steps = pattern.split("/")
        for number, step in enumerate(steps, 1):
            folders = [name for name, is_folder in found.items() if is_folder]
            if step == "**":
                for each in folders:  # which grows
                    folders += [name for name, kind in self._children(each, "*").items() if kind]
            if step == "**" and number < len(steps):
                found = dict.fromkeys(folders, True)
            else:
                found = dict(chain.from_iterable(self._children(f, step).items() for f in folders))
        return found

    def _children(self, folder: str, pattern: str) -> dict[str, bool]:
        return {
            posixpath.join(folder, name): is_folder
            for name, is_folder in self.entries(folder).items()
            if name == pattern or (fnmatchcase(name, pattern) and name[0] != ".")
        }


_remembered: dict[str, Once[ArchiveIndex]] = {}  # by the archive's identity, the oldest first


def index_of(file: ArchiveFile) -> ArchiveIndex:
    """Return an archive's index. It is remembered, since tables hold only their members' paths."""
    return _remembered.setdefault(file.identity, Once()).get(partial(_load, file))


def _load(file: ArchiveFile) -> ArchiveIndex:
    held = 0
    for identity, once in reversed(_remembered.copy().items()):
        if index := once.peek():
            if (held := held + index.nbytes) > _MOST_REMEMBERED:
                _remembered.pop(identity, None)
    if not file.is_remote and file.size < _WORTH_SAVING:
        return ArchiveIndex(_scan(file).arrays)
    return ArchiveIndex(file_indexes.saved(file, "The directory", partial(_scan, file)).arrays)


@without_collections()
def _scan(file: ArchiveFile) -> FileIndex:
    entries = zips.entries if file.path.lower().endswith(".zip") else tars.entries
    with file.open() as stream:
        # Of two with one name the later counts, as when the archive is extracted.
        found = {
            plain + "/" * name.endswith("/"): member
            for name, member in entries(stream, file.path, file.size)
            if (plain := _plain(name))
        }
    members = _without_links(found, file.path)
    names = sorted(members, key=os.fsencode)
    table = np.fromiter(chain.from_iterable(map(members.__getitem__, names)), np.int64)
    paths = Paths(names)
    return FileIndex([paths.text, paths.starts, table.reshape(len(names), len(Member._fields))])


def _without_links(found: dict[str, Member | Link], path: str) -> dict[str, Member]:
    """Put the file or the files that each link stands for in its place."""
    members = {name: each for name, each in found.items() if isinstance(each, Member)}
    # A target outside of the archive keeps its "..", and so is no member's name.
    links = {n: posixpath.normpath(x.target) for n, x in found.items() if isinstance(x, Link)}
    for _ in range(_MOST_HOPS):
        for name in [name for name, target in links.items() if target in members]:
            members[name] = members[links.pop(name)]
    for hop in range(_MOST_HOPS if links else 0):
        names, waiting = sorted(members, key=os.fsencode), sorted(links, key=os.fsencode)
        for name, target in list(links.items()):
            # Links inside the folder go first, unless they have had their turns.
            if hop < _MOST_HOPS - 1 and _numbers_under(waiting, target):
                continue
            for old in map(names.__getitem__, _numbers_under(names, target)):
                members[name + old[len(target) :]] = members[old]
                links.pop(name, None)
            if len(members) > _MOST_COPIES * len(found):
                raise damaged(path, f"its links name its files over {_MOST_COPIES} times")
    return members | dict.fromkeys(links, Member(0, 0, 0, BROKEN_LINK))


def _plain(name: str) -> str:
    """Return a name without "." and "..", and with no slash at either end."""
    is_plain = "/." not in f"/{name}" and "//" not in f"/{name}/"
    return name if is_plain else posixpath.normpath("/" + name.lstrip("/"))[1:]


def _numbers_under(names: Paths | list[str], folder: str) -> range:
    if not folder:
        return range(len(names))
    ends = (os.fsencode(folder + each) for each in "/0")  # which follow each other in ASCII
    return range(*(bisect_left(names, end, key=os.fsencode) for end in ends))
