"""Any number of paths, held in two arrays so that a million cost no Python objects."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from stoker.arrays import Array, Ints, offsets_of, ranges

# Where a path may lead into an archive.
ARCHIVE_END = re.compile(rf"\.(?i:zip|tar)[/{re.escape(os.sep)}]")

_ARCHIVE_END = re.compile(ARCHIVE_END.pattern.encode())
_PATHS_PER_CALL = 4096  # paths that are encoded or decoded in one call


def is_archive_name(path: str) -> bool:
    return path.lower().endswith((".zip", ".tar"))


class Paths:
    """A compact list of paths, encoded end to end and NUL-terminated so that C can open them."""

    def __init__(self, paths: Iterable[str]) -> None:
        text, rest = bytearray(), iter(paths)
        while some := list(islice(rest, _PATHS_PER_CALL)):
            text += os.fsencode("\0".join(map(os.fspath, some)) + "\0")
        self.text = np.frombuffer(text, np.uint8)
        self.starts = offsets_of(np.diff(np.flatnonzero(self.text == 0), prepend=-1))

    @classmethod
    def over(cls, text: Array, starts: Ints) -> "Paths":
        """Wrap paths that are encoded already."""
        paths = cls(())
        paths.text, paths.starts = text, starts
        return paths

    @cached_property
    def has_urls(self) -> bool:
        return b"://" in self.text.tobytes()

    @cached_property
    def may_have_members(self) -> bool:
        """Whether any may be a member of an archive."""
        return _ARCHIVE_END.search(self.text.tobytes()) is not None

    @property
    def are_on_disk(self) -> bool:
        """Whether C can open them all."""
        return not self.has_urls and not self.may_have_members

    def take(self, numbers: Ints) -> "Paths":
        starts, lengths = self.starts[numbers], self.starts[numbers + 1] - self.starts[numbers]
        return Paths.over(self.text[ranges(starts, lengths)], offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(self.text[self.starts[number] : self.starts[number + 1] - 1].tobytes())

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _PATHS_PER_CALL):
            start, stop = self.starts[[first, min(first + _PATHS_PER_CALL, len(self))]]
            yield from os.fsdecode(self.text[start : stop - 1].tobytes()).split("\0")
