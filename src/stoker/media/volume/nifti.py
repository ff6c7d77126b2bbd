"""The header of a NIfTI-1 or NIfTI-2 file, which may be compressed."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, DType
from stoker.batch import buffers
from stoker.codecs import compression
from stoker.codecs.foreign import what_it_is
from stoker.errors import REPLACE_IT, BadItem
from stoker.media.item import Item, damaged

# For each version, by the size of its header: the offset and type of the members that matter.
_MEMBERS = {
    348: {
        "dim": (40, "8i2"),
        "datatype": (70, "i2"),
        "pixdim": (76, "8f4"),
        "vox_offset": (108, "f4"),
        "scale": (112, "2f4"),
        "form_codes": (252, "2i2"),
        "quaternion": (256, "6f4"),  # with its offsets
        "rows": (280, "12f4"),
        "magic": (344, "S3"),
    },
    540: {
        "magic": (4, "S3"),
        "datatype": (12, "i2"),
        "dim": (16, "8i8"),
        "pixdim": (104, "8f8"),
        "vox_offset": (168, "i8"),
        "scale": (176, "2f8"),
        "form_codes": (344, "2i4"),
        "quaternion": (352, "6f8"),
        "rows": (400, "12f8"),
    },
}
_TYPES: dict[int, Any] = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 32: "c8", 64: "f8", 256: "i1"}
_TYPES |= {512: "u2", 768: "u4", 1024: "i8", 1280: "u8", 1792: "c16"}
_TYPES |= {128: [(name, "u1") for name in "RGB"], 2304: [(name, "u1") for name in "RGBA"]}
_SMALL_PIECE = 1 << 14


@dataclass(frozen=True)
class Nifti:
    """The voxels start at `offset` of the decompressed bytes, in Fortran order."""

    codec: str | None
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    slope: float
    intercept: float
    affine: Array

    @staticmethod
    def of(item: Item) -> "Nifti":
        codec, head = start_of(item)
        if (members := members_of(head)) is None:
            raise BadItem(what_it_is(head) or f"it is no NIfTI file. {REPLACE_IT}")
        if members["magic"][0].startswith(b"ni"):
            raise BadItem("its voxels are in an .img file. Save the pair as one .nii with nibabel.")
        axes, *sizes = members["dim"].tolist()
        shape, code = tuple(sizes[:axes]), int(members["datatype"][0])
        if not 0 < axes < 8 or min(shape) < 1 or code not in _TYPES:
            raise damaged(f"its header gives {axes} axes of {shape} and the type {code}")
        slope, intercept = members["scale"].tolist()
        if not slope or not math.isfinite(slope):
            slope, intercept = 1.0, 0.0
        offset, least = float(members["vox_offset"][0]), 352 if b"1" in members["magic"][0] else 544
        if not math.isfinite(intercept) or not least <= offset < 1 << 40:
            raise damaged(f"its header gives the offset {offset} and the intercept {intercept}")
        dtype = np.dtype(_TYPES[code]).newbyteorder(members["dim"].dtype.byteorder)
        with np.errstate(all="ignore"):
            affine = _affine(members, shape)
        found = Nifti(codec, dtype, shape, int(offset), slope, intercept, affine)
        if codec is None and found.end > item.size:
            raise damaged(f"it has {item.size:,} of its {found.end:,} bytes")
        item.check_growth(found.end, "decompress it first")
        return found

    @property
    def end(self) -> int:
        return self.offset + self.dtype.itemsize * math.prod(self.shape)

    @property
    def is_scaled(self) -> bool:
        return (self.slope, self.intercept) != (1, 0) and not self.dtype.names

    def decompress(self, item: Item) -> Array:
        """Return all voxels. The stream is read to its end, where its checksum is."""
        assert self.codec is not None
        data, done = buffers.scratch(self.end), 0
        with item.open() as stream:
            for piece in compression.in_order(stream, self.codec, item.path or ""):
                room = data[done : done + len(piece)]
                room[:] = np.frombuffer(piece, np.uint8, len(room))
                item.check_growth(done := done + len(piece), "decompress it first")
        if done < self.end:
            raise damaged(f"it has {done:,} of its {self.end:,} bytes")
        return data[self.offset :].view(self.dtype).reshape(self.shape[::-1]).T

    def read_in_place(self, item: Item, box: tuple[slice, ...]) -> Array:
        """Read a box of a plain file: from each slice, the run of whole lines that it lies in."""
        shape = (*self.shape, 1)[: max(len(self.shape), 2)]
        across, lines, *outer = (*box, *[slice(None)] * len(shape))[: len(shape)]
        rows = range(shape[1])[lines]
        line = shape[0] * self.dtype.itemsize
        starts, stride = np.array(self.offset + rows.start * line), line * shape[1]
        for size, picks in zip(shape[2:], outer, strict=True):
            starts = np.add.outer(np.arange(size)[picks] * stride, starts)
            stride *= size
        runs = item.read_runs(starts.ravel(), len(rows) * line)
        voxels = runs.view(self.dtype).reshape(*starts.shape, len(rows), shape[0]).T[across]
        return voxels if len(self.shape) > 1 else voxels[:, 0]


def start_of(item: Item) -> tuple[str | None, bytes]:
    """Return an item's compression, and enough of its decompressed bytes for a header."""
    head = item.read(0, max(_MEMBERS)).tobytes()
    if (codec := compression.codec_in(head)) is None:
        return None, head
    head = b""
    with item.open() as stream:
        for piece in compression.in_order(stream, codec, item.path or "", _SMALL_PIECE):
            if len(head := head + piece) >= max(_MEMBERS):
                break
    return codec, head


def members_of(head: bytes) -> dict[str, Array] | None:
    """Parse a header, or return None if it is none. It starts with its size, in its byte order."""
    for order in "<>":
        size = int.from_bytes(head[:4], "little" if order == "<" else "big")
        if size in _MEMBERS and len(head) >= size:
            members = {
                name: np.frombuffer(head, order + kind, 1, offset).ravel()
                for name, (offset, kind) in _MEMBERS[size].items()
            }
            return members if members["magic"][0] in (b"n+1", b"n+2", b"ni1", b"ni2") else None
    return None


def _affine(members: dict[str, Array], shape: tuple[int, ...]) -> Array:
    """Return the matrix from voxels to space that nibabel prefers: sform, qform, or the sizes."""
    has_quaternion, has_rows = np.isin(members["form_codes"], range(1, 6))
    affine, (handedness, *sizes) = np.eye(4), members["pixdim"][:4].tolist()
    zooms = np.array([abs(size) or 1 for size in sizes])
    if has_rows:
        affine[:3] = members["rows"].reshape(3, 4)
    elif has_quaternion:
        vector = members["quaternion"][:3].astype(np.float64)
        rest = 1 - vector @ vector  # within rounding of 0, it stands for a half turn
        real = math.sqrt(rest) if rest >= 3 * np.finfo(members["pixdim"].dtype).eps else 0.0
        cross = np.cross(np.eye(3), vector)
        turn = np.eye(3) + 2 * (real * cross + cross @ cross) / (real**2 + vector @ vector)
        affine[:3, :3] = turn * zooms * (1, 1, -1 if handedness == -1 else 1)
        affine[:3, 3] = members["quaternion"][3:]
    else:
        zooms[len(shape) :] = 1
        zooms[0] *= -1
        affine[:3, :3] = np.diag(zooms)
        affine[:3, 3] = -zooms * (np.array([*shape, 1, 1][:3]) - 1) / 2
    return affine
