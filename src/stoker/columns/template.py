"""Learns the layout of one small file, and reads all files that are provably laid out like it."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, offsets_of
from stoker.columns.layouts import InFile, c_strides
from stoker.storage import libraries
from stoker.storage.files import File
from stoker.storage.paths import Paths

_MOST_CHECKED = 1 << 16


@dataclass(frozen=True)
class Member:
    """A stretch of a file. With `checked`, its bytes outside arrays say what the arrays are."""

    name: str
    start: int
    size: int
    checked: bool = True


@dataclass(frozen=True)
class Sketch:
    """What a format knows of a file: its members, and the arrays that lie in them."""

    file: File
    kind: Literal["plain", "zip", "zip with folder"]
    members: list[Member]
    arrays: dict[str, InFile]
    constants: dict[str, Array] = field(default_factory=dict)  # values that the checked bytes fix


@dataclass(frozen=True, eq=False)
class Template:
    sketch: Sketch
    spots: dict[str, tuple[int, int, int]]  # member, offset in it, size
    checks: list[tuple[int, int, Array]]  # member, offset in it, expected bytes

    @staticmethod
    def of(sketch: Sketch) -> "Template | None":
        spots, checks = {}, []
        for name, array in sketch.arrays.items():
            size = math.prod(array.shape) * array.dtype.itemsize
            steps = zip(
                array.shape,
                array.strides,
                c_strides(array.shape, array.dtype.itemsize),
                strict=True,
            )
            if array.file is sketch.file and all(n == 1 or a == b for n, a, b in steps):
                for number, member in enumerate(sketch.members):
                    if member.start <= array.offset <= member.start + member.size - size:
                        spots[name] = (number, array.offset - member.start, size)
        gaps = []
        for number, member in enumerate(sketch.members):
            inside = sorted(spot[1:] for spot in spots.values() if spot[0] == number)
            at = 0
            for offset, size in [*inside, (member.size, 0)] if member.checked else []:
                gaps += [(number, at, offset - at)] * (offset > at)
                at = max(at, offset + size)
        if sum(size for _, _, size in gaps) > _MOST_CHECKED or libraries.libc() is None:
            return None
        for number, at, size in gaps:
            checks.append((number, at, sketch.file.read(sketch.members[number].start + at, size)))
        sketch.file.check()
        return Template(sketch, spots, checks)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """None for a field that it cannot read."""
        if name in self.spots:
            return self.sketch.arrays[name].shape
        return () if name in self.sketch.constants else None

    def equals(self, other: "Template") -> bool:
        mine, theirs = ([check[2].tobytes() for check in t.checks] for t in (self, other))
        sizes = [[member.size for member in t.sketch.members] for t in (self, other)]
        return mine == theirs and sizes[0] == sizes[1]

    def read(self, paths: Paths, files: Ints, out: dict[str, Array]) -> Array:
        """Fill the arrays in `out`, a row from each file. Returns which of the files were alike."""
        count, members = len(files), self.sketch.members
        found = [np.empty((count, len(expected)), np.uint8) for _, _, expected in self.checks]
        pieces = [
            (member, offset, len(expected), address(array))
            for (member, offset, expected), array in zip(self.checks, found, strict=True)
        ]
        stored = dict(out)
        for name, array in out.items():
            if name not in self.spots:
                array[:] = self.sketch.constants[name]
                continue
            if (dtype := self.sketch.arrays[name].dtype) != array.dtype:
                stored[name] = np.empty((count, *array.shape[1:]), dtype)
            pieces.append((*self.spots[name], address(stored[name])))
        names = [member.name.encode() for member in members]
        lengths = [len(name) for name in names]
        table = np.stack([offsets_of(lengths)[:-1], lengths, [m.size for m in members]], 1)
        kind = ("plain", "zip", "zip with folder").index(self.sketch.kind)
        libc, alike = libraries.libc(), np.zeros(len(files), bool)
        if libc is None:
            return alike
        text = np.frombuffer(bytearray().join(names), np.uint8)
        kernels.members.read(
            *(libc, paths.text, paths.starts[files], kind, text, ints(table)),
            *(ints(sorted(pieces)).reshape(-1, 4), alike),
        )
        for (_, _, expected), array in zip(self.checks, found, strict=True):
            alike &= (array == expected).all(axis=1)
        for name, array in out.items():
            if stored[name] is not array:
                array[alike] = stored[name][alike]
        return alike
