"""Finds which of a batch of paths lead into archives, and where those members lie."""

import os

import numpy as np

from stoker.arrays import Ints, ints
from stoker.storage.archives.member_set import MemberSet
from stoker.storage.archives.members import Member, are_readable
from stoker.storage.file_sets import Files
from stoker.storage.files import Archive, RemoteFile, locate_member
from stoker.storage.page_cache import ColdDetector
from stoker.storage.paths import Paths
from stoker.storage.remote.object_set import ObjectSet

_NO_MEMBERS = np.empty((0, len(Member._fields)), np.int64)


class Members:
    """The members at `positions` among some paths. `homes` numbers the archive of each."""

    def __init__(self, paths: Paths, found: list[tuple[Archive, Ints, Ints]]) -> None:
        self._paths = paths
        self.archives = [archive.file for archive, _, _ in found]
        self.positions = np.concatenate([ints([]), *(positions for _, positions, _ in found)])
        self.homes = np.repeat(np.arange(len(found)), [len(each) for _, _, each in found])
        self.table = np.concatenate([_NO_MEMBERS, *(x.index.rows(each) for x, _, each in found)])
        self.are_readable = are_readable(self.table)
        self.are_objects = all(isinstance(each, RemoteFile) for each in self.archives)

    def as_set(self, cold: ColdDetector | None = None) -> MemberSet:
        return MemberSet(self.table, Files(self.archives, cold), self.homes, self._path_of)

    def _path_of(self, number: int) -> str:
        return self._paths[int(self.positions[number])]

    def objects(self) -> ObjectSet:
        return ObjectSet([each.stored for each in self.archives if isinstance(each, RemoteFile)])


def find_members(paths: Paths) -> tuple[Members, Ints]:
    """Return the members among some paths, and the positions of all the other paths."""
    if not paths.may_have_members:
        return Members(paths, []), np.arange(len(paths))
    found, is_left, others = [], np.ones(len(paths), bool), []
    slashed = paths if os.sep == "/" else Paths(path.replace(os.sep, "/") for path in paths)
    while is_left.any():
        first = int(is_left.argmax())
        is_left[first] = False
        if (located := locate_member(paths[first])) is None:
            others.append(first)
            continue
        archive, name = located
        numbers = archive.index.find_after(archive.file.path.replace(os.sep, "/") + "/", slashed)
        positions = np.flatnonzero(is_left & (numbers >= 0))
        is_left[positions] = False
        own = numbers[[first]] if numbers[first] >= 0 else archive.index.find([name])
        found.append((archive, np.append(first, positions), np.append(own, numbers[positions])))
    return Members(paths, found), ints(others)
