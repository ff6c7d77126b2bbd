"""What the user has asked of `stoker.open`, and the rules that several formats apply to it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

from stoker.errors import DataError, no_such_field
from stoker.runtime.threads import ThreadPool, parallel_map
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
    format: str = ""  # its name, once that is known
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


def check_same_columns(
    names: Iterable[str], path: str, first_names: Iterable[str], first_path: str
) -> None:
    """Raise if a file's columns differ from those of the first file."""
    if odd := set(names) ^ set(first_names):
        message = f"only one of this file and {first_path} has this column."
        raise DataError(f"{message} Choose shared ones with fields=.", path, min(odd))


def holder(name: str, known: Collection[str], path: str | None = None) -> str:
    """Return the stored field that holds `name`: itself, or "a" for a member such as "a/b"."""
    for prefix in prefixes(name):
        if prefix in known:
            return prefix
    raise no_such_field(name, known, path)


def prefixes(name: str) -> Iterable[str]:
    """Yield a path and its parents, longest first: "a/b/c", "a/b" and "a"."""
    names = str(name).split("/")
    return ("/".join(names[:count]) for count in range(len(names), 0, -1))


def for_each_file(
    work: Callable[[str], Result], paths: Paths, parallel: bool = False
) -> list[Result]:
    """Parse each file. Objects are parsed many at a time, as each waits for a few round trips."""
    with ThreadPool(None if parallel else 1) as pool:
        pool.spare = _OBJECTS_AT_ONCE if paths.has_urls else 0
        return pool.run(partial(parallel_map, work, list(paths), "Opening"))
