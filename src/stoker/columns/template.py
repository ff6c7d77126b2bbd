"""Learns the layout of one small file, and reads all files that are provably laid out like it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, offsets_of, slices
from stoker.batch import buffers
from stoker.columns.layouts import InFile, c_strides
from stoker.storage import libraries, ranges
from stoker.storage.files import File
from stoker.storage.paths import Paths

_MOST_CHECKED = 1 << 16
_SMALL = 1 << 16  # bytes that the disk gives about as quickly as one
_CACHED = 1 << 20  # bytes that stay in the CPU's cache
_SLACK = 1024  # bytes by which files that are alike may differ, for their names
_KINDS = ("plain", "zip", "zip with folder")  # in the order of the constants in `kernels.members`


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


class Spot(NamedTuple):
    """Bytes in a member, which is given by its number."""

    member: int
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Template:
    sketch: Sketch
    spots: dict[str, Spot]
    checks: dict[Spot, bytes]

    @staticmethod
    def of(sketch: Sketch) -> "Template | None":
        found = {name: _spot_of(array, sketch) for name, array in sketch.arrays.items()}
        spots = {name: spot for name, spot in found.items() if spot is not None}
        gaps = _gaps(sketch.members, sorted(spots.values()))
        if not 0 < sum(gap.size for gap in gaps) <= _MOST_CHECKED:
            return None
        checks = {
            gap: sketch.file.read(sketch.members[gap.member].start + gap.offset, gap.size).tobytes()
            for gap in gaps
        }
        sketch.file.check()
        return Template(sketch, spots, checks)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """None for a field that it cannot read."""
        if name in self.spots:
            return self.sketch.arrays[name].shape
        return () if name in self.sketch.constants else None

    def equals(self, other: "Template") -> bool:
        sizes = [[member.size for member in each.sketch.members] for each in (self, other)]
        return self.checks == other.checks and sizes[0] == sizes[1]

    def hint(self, paths: Paths, files: Ints, names: Iterable[str]) -> None:
        """Have the disk fetch the files all at once, unless most of each is not wanted."""
        if self._is_mostly(names):
            sizes = np.full(len(files), self.sketch.file.size + _SLACK)
            ranges.hint(paths, files, np.zeros_like(files), sizes)

    def read(self, paths: Paths, files: Ints, out: dict[str, Array]) -> Array:
        """Fill the arrays in `out`, a row from each file. Returns which of the files were alike."""
        if libraries.libc() is None and not self._is_mostly(out):
            return np.zeros(len(files), bool)
        found = {spot: np.empty(len(files), f"V{spot.size}") for spot in self.checks}
        pieces = [(*spot, address(array)) for spot, array in found.items()]
        stored = dict(out)
        for name, array in out.items():
            if name not in self.spots:
                array[:] = self.sketch.constants[name]
                continue
            if (dtype := self.sketch.arrays[name].dtype) != array.dtype:
                stored[name] = np.empty(array.shape, dtype)
            pieces.append((*self.spots[name], address(stored[name])))
        alike = self._read_pieces(paths, files, ints(sorted(pieces)))
        for spot, expected in self.checks.items():
            if found[spot].tobytes() != expected * len(files):
                alike &= found[spot] == np.void(expected)
        for name, array in out.items():
            if stored[name] is not array:
                array[alike] = stored[name][alike]
        return alike

    def _is_mostly(self, names: Iterable[str]) -> bool:
        """Whether reading a whole file costs little more than reading these fields of it."""
        wanted = sum(self.spots[name].size for name in names if name in self.spots)
        return self.sketch.file.size <= 2 * wanted + _SMALL

    def _read_pieces(self, paths: Paths, files: Ints, pieces: Ints) -> Array:
        layout = _KINDS.index(self.sketch.kind), *self._directory
        if (libc := libraries.libc()) is not None:
            return kernels.members.read(libc, paths.text, paths.starts[files], *layout, pieces)
        # Windows has no such C functions. Python reads a few files at a time, whole, and the
        # kernel takes them apart while they are still in the CPU's cache.
        room = self.sketch.file.size + _SLACK
        parts = slices(len(files), _CACHED // room)
        memory, alike = buffers.empty((parts[0].stop, room), np.dtype(np.uint8)), []
        for part in parts:
            sizes = ranges.read_whole(map(paths.__getitem__, files[part].tolist()), memory)
            loaded = np.stack([address(memory) + room * np.arange(len(sizes)), sizes], 1)
            alike.append(kernels.members.extract(loaded, *layout, pieces))
            pieces[:, 3] += len(sizes) * pieces[:, 2]
        return np.concatenate(alike)

    @cached_property
    def _directory(self) -> tuple[Array, Ints]:
        """The names of the members, and for each the start and length of its name, and its size."""
        names = [member.name.encode() for member in self.sketch.members]
        lengths, sizes = list(map(len, names)), [member.size for member in self.sketch.members]
        table = np.stack([offsets_of(lengths)[:-1], lengths, sizes], 1)
        return np.frombuffer(bytearray().join(names), np.uint8), ints(table)


def _spot_of(array: InFile, sketch: Sketch) -> Spot | None:
    """None unless the array lies in one member of the file, in C order."""
    packed = c_strides(array.shape, array.dtype.itemsize)
    axes = zip(array.shape, array.strides, packed, strict=True)
    if array.file is not sketch.file or any(n != 1 and ours != c for n, ours, c in axes):
        return None
    size = math.prod(array.shape) * array.dtype.itemsize
    for number, member in enumerate(sketch.members):
        if member.start <= array.offset <= member.start + member.size - size:
            return Spot(number, array.offset - member.start, size)
    return None


def _gaps(members: list[Member], spots: list[Spot]) -> list[Spot]:
    """What the sorted spots leave of the members that are checked."""
    gaps = []
    for number, member in enumerate(members):
        if member.checked:
            at, inside = 0, [spot for spot in spots if spot.member == number]
            for spot in [*inside, Spot(number, member.size, 0)]:
                gaps.append(Spot(number, at, spot.offset - at))
                at = max(at, spot.offset + spot.size)
    return [gap for gap in gaps if gap.size > 0]
