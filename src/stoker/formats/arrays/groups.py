"""Finds the groups of an HDF5 file or a Zarr store that `group=` matches."""

import os
import posixpath
from collections.abc import Callable
from fnmatch import fnmatchcase

from stoker.errors import DataError, listing
from stoker.formats.folders.splits import refuse_mixed_splits
from stoker.formats.options import Options


def matching_groups(
    options: Options, subgroups: Callable[[str], list[str]], path: str
) -> list[str] | None:
    """Return the groups of a file that `group=` matches, or None if it is not read by groups.

    `subgroups` gives the paths of the groups in a group, of which the root has the path "".
    """
    pattern = "*" if options.group is None and options.rows == "group" else options.group
    if pattern is None:
        return None
    names = [""]
    for step in filter(None, pattern.split("/")):
        near = {each: posixpath.basename(each) for name in names for each in subgroups(name)}
        names = [name for name, last in near.items() if last == step or fnmatchcase(last, step)]
        if not names:
            message = f"no group matches {pattern!r}. The groups there are: {listing(near)}."
            raise DataError(f"{message} Correct group=.", path)
    refuse_mixed_splits(
        [os.path.join(path, name) for name in names], path, "Name one of them in group=."
    )
    return names
