"""Any number of paths, held in two arrays so that a million cost no Python objects."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from stoker.arrays import offsets_of

_BULK = 4096  # paths that are encoded or decoded in one call


class Paths:
    """Encoded paths end to end, each with the NUL that C wants."""

    def __init__(self, paths: Iterable[str]) -> None:
        text, rest = bytearray(), iter(paths)
        while some := list(islice(rest, _BULK)):
            text += os.fsencode("\0".join(map(os.fspath, some)) + "\0")
        self.text = np.frombuffer(text, np.uint8)
        self.starts = offsets_of(np.diff(np.flatnonzero(self.text == 0), prepend=-1))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(self.text[self.starts[number] : self.starts[number + 1] - 1].tobytes())

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), _BULK):
            start, stop = self.starts[[first, min(first + _BULK, len(self))]]
            yield from os.fsdecode(self.text[start : stop - 1].tobytes()).split("\0")
