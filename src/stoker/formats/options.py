"""What the user has asked of `stoker.open`, and the rules that several formats apply to it."""

import os
import posixpath
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Literal, TypeVar

from stoker.codecs.foreign import naming_foreign_files
from stoker.errors import DataError, listing, no_such_field
from stoker.formats.splits import refuse_mixed_splits
from stoker.runtime.threads import ThreadPool, parallel_map
from stoker.sources.arrays import Arrays, Part
from stoker.sources.per_file import PerFile
from stoker.sources.source import Source
from stoker.storage.paths import Paths

_OBJECTS_AT_ONCE = 32

Result = TypeVar("Result")
RowsOption = int | Literal["file", "group"]


@dataclass(frozen=True)
class Options:
    """The arguments of `stoker.open` that formats need.

    Fields go by their stored names. `extra` holds the keywords that only some formats take.
    """

    fields: tuple[str, ...] | None = None
    rows: RowsOption | None = None
    group: str | None = None
    ragged: tuple[str, ...] = ()
    extra: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None  # if the source was one
    roots: tuple[str, ...] = ()  # the source's folders and those of its globs, if it names no file

    @property
    def axis(self) -> int | None:
        """The axis along which rows lie, or None if each file or group is one row."""
        return None if isinstance(self.rows, str) else self.rows or 0

    def pick(self, known: Collection[str], path: str | None) -> list[str]:
        """The fields to read: those that were named, or that have a named member."""
        if self.fields is None:
            if not known:
                raise DataError("found no field to read. Check that this is the right file.", path)
            return list(known)
        return list(dict.fromkeys(holder(name, known, path) for name in self.fields))


def holder(name: str, known: Collection[str], path: str | None = None) -> str:
    """Return the stored field that holds `name`: itself, or "a" for a member such as "a/b"."""
    for prefix in prefixes(name):
        if prefix in known:
            return prefix
    raise no_such_field(name, known, path)


def prefixes(name: str) -> Iterable[str]:
    """Yield a path and its parents, longest first: "a/b/c", "a/b" and "a"."""
    parts = str(name).split("/")
    return ("/".join(parts[:count]) for count in range(len(parts), 0, -1))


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


Parse = Callable[[str, Options], list[Part]]


def open_arrays(parse: Parse, paths: Paths, options: Options) -> Source:
    """The source for a format of arrays, given the function that parses one of its files."""
    if options.rows == "file":
        parse_row = partial(_only_part, parse, options)
        return PerFile(paths, parse_row, options.ragged, bool(options.fields))
    found = for_each_file(lambda path: parse(path, options), paths)
    return Arrays([part for parts in found for part in parts], options.axis, options.ragged)


def for_each_file(
    work: Callable[[str], Result], paths: Paths, parallel: bool = False
) -> list[Result]:
    """Parse each file. Objects are parsed many at a time, as each waits for a few round trips."""
    with ThreadPool(None if parallel else 1) as pool:
        pool.spare = _OBJECTS_AT_ONCE if paths.has_urls else 0
        return pool.run(partial(parallel_map, work, list(paths), "Opening"))


def _only_part(parse: Parse, options: Options, path: str) -> Part:
    with naming_foreign_files():
        parts = parse(path, options)
    if len(parts) > 1:
        message = f"{len(parts)} groups match {options.group!r}, but a file is to be one row."
        raise DataError(f"{message} Pass rows='group'.", path)
    return parts[0]
