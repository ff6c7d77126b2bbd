"""Finds the groups of an HDF5 file or a Zarr store that `group=` matches."""

import posixpath
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Protocol, Self, TypeVar

from stoker.errors import DataError, listing
from stoker.formats.folders.splits import refuse_mixed_splits
from stoker.formats.options import Options
from stoker.storage.listing import joined


class HasSubgroups(Protocol):
    @property
    def path(self) -> str:
        """The file or store."""

    def subgroups(self) -> Mapping[str, Self]:
        """The groups in this one, in the natural order of their names."""


Group = TypeVar("Group", bound=HasSubgroups)


def matching_groups(root: Group, options: Options) -> dict[str | None, Group]:
    """Return the groups that `group=` matches by their paths, or else `root` under None."""
    pattern = "*" if options.group is None and options.rows == "group" else options.group
    if pattern is None:
        return {None: root}
    matches = {"": root}
    for step in filter(None, pattern.split("/")):
        near = {
            posixpath.join(name, key): subgroup
            for name, group in matches.items()
            for key, subgroup in group.subgroups().items()
        }
        matches = {name: group for name, group in near.items() if _matches(name, step)}
        if not matches:
            message = f"no group matches {pattern!r}. The groups there are: {listing(near)}."
            raise DataError(f"{message} Correct group=.", root.path)
    paths = [joined(root.path, name) for name in matches]
    refuse_mixed_splits(paths, root.path, "Name one of them in group=.")
    return {name or "/": group for name, group in matches.items()}


def _matches(name: str, pattern: str) -> bool:
    last = posixpath.basename(name)
    return last == pattern or fnmatchcase(last, pattern)
