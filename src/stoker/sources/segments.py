"""Which segment each row lies in, and the hidden fields that say so."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from stoker.arrays import Ints, offsets_of
from stoker.batch.field import INDEX, TEXT
from stoker.batch.values import Values, objects
from stoker.errors import DataError, shown
from stoker.storage.paths import Paths

HIDDEN = {"_index": INDEX, "_row": INDEX, "_segment": TEXT, "_file": TEXT, "_stem": TEXT}


class Names(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int, /) -> str: ...

    def __iter__(self) -> Iterator[str]: ...


@dataclass(frozen=True, eq=False)
class Segments:
    """Divides a source's rows into segments: files, or groups within files.

    `offsets` has the first row of each segment, and the end. Data in memory has the path "".
    """

    paths: Names
    offsets: Ints
    groups: Names | None = None

    @staticmethod
    def of(paths: Names, lengths: Sequence[int] | Ints, groups: Names | None = None) -> "Segments":
        return Segments(paths, offsets_of(lengths), groups)

    @property
    def length(self) -> int:
        return int(self.offsets[-1])

    def locate(self, rows: Ints) -> tuple[Ints, Ints]:
        """Each row's segment, and its number in it."""
        if len(self.offsets) == 2:
            return np.zeros(len(rows), np.int64), rows
        segments = np.searchsorted(self.offsets, rows, "right") - 1
        return segments, rows - self.offsets[segments]

    def name(self, segment: int) -> str:
        """A file's path, or a group's, which follows its file's if there are several files."""
        path = shown(self.paths[segment])
        if self.groups is None:
            return path
        several = self.paths[0] != self.paths[len(self.paths) - 1]
        return f"{path}:{self.groups[segment]}" if several else self.groups[segment]

    def error(self, message: str, segment: int, field: str | None, row: int | None) -> DataError:
        """Make an error that names a segment, and a row that counts from its start."""
        inside = "" if self.groups is None else f"in group {self.groups[segment]!r}, "
        return DataError(inside + message, self.paths[segment] or None, field, row)

    def error_at(self, message: str, row: int, field: str | None) -> DataError:
        """Make an error that names the segment of a row of the source."""
        segments, rows = self.locate(np.array([row]))
        return self.error(message, int(segments[0]), field, int(rows[0]))

    def hidden(self, name: str, rows: Ints) -> Values:
        """Compute one of the `HIDDEN` fields for some rows."""
        if name == "_index":
            return rows.copy()
        segments, inside = self.locate(rows)
        if name == "_row":
            return inside.copy()
        numbers, positions = np.unique(segments, return_inverse=True)
        names: Iterable[str]
        if name == "_segment":
            names = map(self.name, numbers.tolist())
        elif len(numbers) == len(self.paths):
            names = self.paths  # which are decoded in bulk
        else:
            names = map(self.paths.__getitem__, numbers.tolist())
        if name == "_file" and self._may_be_tagged:
            names = map(shown, names)
        return objects(map(stem, names) if name == "_stem" else names)[positions]

    @cached_property
    def _may_be_tagged(self) -> bool:
        return not isinstance(self.paths, Paths) or self.paths.has_urls


def stem(path: str) -> str:
    """A file's name without its extension, and without that of its compression."""
    whole = path.replace(os.sep, "/").rpartition("/")[2]
    name, _, extension = whole.rpartition(".")
    return stem(name) if name and extension in ("gz", "bz2", "zst", "xz") else name or whole
