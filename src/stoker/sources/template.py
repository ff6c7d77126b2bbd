"""Learns the layout of one small file, and reads all files that are provably laid out like it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from stoker.arrays import Array, Ints, address, ints, offsets_of
from stoker.sources.layouts import InFile, Layout, c_strides
from stoker.storage import small_files
from stoker.storage.files import File
from stoker.storage.paths import Paths

_MOST_CHECKED = 1 << 16
_SMALL = 1 << 16  # bytes that the disk gives about as quickly as one
_SLACK = 1024  # bytes by which files that are alike may differ, for their names
# In the order of the constants in `kernels.io.members`.
_KINDS = ("plain", "zip", "zip with folder")


@dataclass(frozen=True)
class Member:
    """A byte range of a file, such as a member of a zip archive.

    With `checked`, its bytes outside arrays describe the arrays, and must match the template's.
    """

    name: str
    start: int
    size: int
    checked: bool = True


@dataclass(frozen=True)
class FileStructure:
    """What a format knows of a file: its members, and the arrays that lie in them."""

    file: File
    kind: Literal["plain", "zip", "zip with folder"]
    members: list[Member]
    arrays: dict[str, InFile]
    constants: dict[str, Array] = field(default_factory=dict)  # values that the checked bytes fix

    @staticmethod
    def of_plain_file(file: File, layouts: Mapping[str, Layout]) -> "FileStructure":
        """Describe a file that is no archive, with those of the arrays that lie in it."""
        arrays = {name: layout for name, layout in layouts.items() if isinstance(layout, InFile)}
        return FileStructure(file, "plain", [Member("", 0, file.size)], arrays)


class ByteRange(NamedTuple):
    """Bytes in a member, which is given by its number."""

    member: int
    offset: int
    size: int


@dataclass(frozen=True, eq=False)
class Template:
    """The layout of one file, with which files like it are read without being parsed.

    `locations` says where the arrays are. `checks` has the bytes around them, such as headers,
    which another file must share.
    """

    structure: FileStructure
    locations: dict[str, ByteRange]
    checks: dict[ByteRange, bytes]

    @staticmethod
    def of(structure: FileStructure) -> "Template | None":
        """Make a file's template, or return None if there are no bytes or too many to check."""
        found = {name: _locate(array, structure) for name, array in structure.arrays.items()}
        locations = {name: location for name, location in found.items() if location is not None}
        gaps = _gaps(structure.members, sorted(locations.values()))
        if not 0 < sum(gap.size for gap in gaps) <= _MOST_CHECKED:
            return None
        checks = {
            gap: structure.file.read(
                structure.members[gap.member].start + gap.offset, gap.size
            ).tobytes()
            for gap in gaps
        }
        structure.file.check()
        return Template(structure, locations, checks)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """Return a field's shape, or None if the template cannot read that field."""
        if name in self.locations:
            return self.structure.arrays[name].shape
        return self.structure.constants[name].shape if name in self.structure.constants else None

    def equals(self, other: "Template") -> bool:
        sizes = [[member.size for member in each.structure.members] for each in (self, other)]
        return self.checks == other.checks and sizes[0] == sizes[1]

    def hint(self, paths: Paths, files: Ints, names: Iterable[str]) -> None:
        """Have the disk fetch the files all at once, unless most of each is not wanted."""
        if self._is_mostly(names):
            small_files.hint(paths, files, self._most_bytes)

    def read(self, paths: Paths, files: Ints, out: dict[str, Array]) -> Array:
        """Fill the arrays in `out`, a row from each file. Returns which of the files were alike."""
        if small_files.are_read_whole(paths) and not self._is_mostly(out):
            return np.zeros(len(files), bool)
        found = {location: np.empty(len(files), f"V{location.size}") for location in self.checks}
        pieces = [(*location, address(array)) for location, array in found.items()]
        stored = dict(out)
        for name, array in out.items():
            if name not in self.locations:
                array[:] = self.structure.constants[name]
                continue
            if (dtype := self.structure.arrays[name].dtype) != array.dtype:
                stored[name] = np.empty(array.shape, dtype)
            pieces.append((*self.locations[name], address(stored[name])))
        members = _KINDS.index(self.structure.kind), *self._directory
        alike = small_files.read_pieces(
            paths, files, self._most_bytes, members, ints(sorted(pieces))
        )
        for location, expected in self.checks.items():
            if found[location].tobytes() != expected * len(files):
                alike &= found[location] == np.void(expected)
        for name, array in out.items():
            if stored[name] is not array:
                array[alike] = stored[name][alike]
        return alike

    @property
    def _most_bytes(self) -> int:
        return self.structure.file.size + _SLACK

    def _is_mostly(self, names: Iterable[str]) -> bool:
        """Whether reading a whole file costs little more than reading these fields of it."""
        wanted = sum(self.locations[name].size for name in names if name in self.locations)
        return self.structure.file.size <= 2 * wanted + _SMALL

    @cached_property
    def _directory(self) -> tuple[Array, Ints]:
        """The names of the members, and for each the start and length of its name, and its size."""
        names = [member.name.encode() for member in self.structure.members]
        lengths, sizes = list(map(len, names)), [member.size for member in self.structure.members]
        table = np.stack([offsets_of(lengths)[:-1], lengths, sizes], 1)
        return np.frombuffer(bytearray().join(names), np.uint8), ints(table)


def _locate(array: InFile, structure: FileStructure) -> ByteRange | None:
    """None unless the array lies in one member of the file, in C order."""
    packed = c_strides(array.shape, array.dtype.itemsize)
    axes = zip(array.shape, array.strides, packed, strict=True)
    if array.file is not structure.file or any(n != 1 and ours != c for n, ours, c in axes):
        return None
    size = math.prod(array.shape) * array.dtype.itemsize
    for number, member in enumerate(structure.members):
        if member.start <= array.offset <= member.start + member.size - size:
            return ByteRange(number, array.offset - member.start, size)
    return None


def _gaps(members: list[Member], locations: list[ByteRange]) -> list[ByteRange]:
    """What the sorted ranges of arrays leave of the members that are checked."""
    gaps = []
    for number, member in enumerate(members):
        if member.checked:
            at, inside = 0, [location for location in locations if location.member == number]
            for location in [*inside, ByteRange(number, member.size, 0)]:
                gaps.append(ByteRange(number, at, location.offset - at))
                at = max(at, location.offset + location.size)
    return [gap for gap in gaps if gap.size > 0]
