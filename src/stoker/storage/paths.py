"""Any number of paths, held in two arrays so that a million cost no Python objects."""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from stoker.arrays import offsets_of


class Paths:
    """Encoded paths end to end, each with the NUL that C wants."""

    def __init__(self, paths: Iterable[str]) -> None:
        text = bytearray()
        for path in paths:
            text += os.fsencode(path) + b"\0"
        self.text = np.frombuffer(text, np.uint8)
        self.starts = offsets_of(np.diff(np.flatnonzero(self.text == 0), prepend=-1))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(self.text[self.starts[number] : self.starts[number + 1] - 1].tobytes())

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))
