"""NIfTI volumes as a medium."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from stoker.arrays import Array, DType
from stoker.batch.casting import converted, parse_dtype
from stoker.errors import DataError
from stoker.media.item import Item
from stoker.media.medium import Header, Medium, Slices
from stoker.media.volume.nifti import Nifti, members_of, start_of


@dataclass(frozen=True)
class VolumeDecoder(Medium):
    """Decodes a volume as nibabel's `dataobj` does, and then to `dtype` if there is one.

    With the `attribute` "affine", it gives that matrix in place of the voxels.
    """

    name, field_name = "nifti", "data"
    extensions = ".nii"
    options = ("dtype",)
    attributes = ("@affine",)
    remedy = (
        "If their types differ, pass one such as dtype='float32' to .decode, or with "
        "format='nifti' to stoker.open. If their axes do, open the two kinds apart."
    )
    is_minor = may_be_compressed = True

    dtype: DType | None = None
    attribute: str | None = None

    @classmethod
    def of(cls, dtype: Any = None, attribute: str | None = None) -> Self:  # type: ignore[override]
        return cls(None if dtype is None or attribute else parse_dtype(dtype), attribute)

    @classmethod
    def recognizes(cls, item: Item) -> bool:
        try:
            return members_of(start_of(item)[1]) is not None
        except DataError:  # an archive that is damaged, whatever it holds
            return False

    def read_header(self, item: Item) -> Header:
        volume = item.parsed(Nifti.of)
        if self.attribute:
            return Header(volume.affine.dtype, volume.affine.shape)
        dtype = np.result_type(volume.dtype, np.float64) if volume.is_scaled else volume.dtype
        dtype = dtype.newbyteorder("=") if self.dtype is None else self.dtype
        return Header(dtype, volume.shape, tuple(range(len(volume.shape))))

    def decodes_whole(self, item: Item) -> bool:
        return item.parsed(Nifti.of).codec is not None

    def decode(self, item: Item, box: Slices) -> Array:
        """Return the stored numbers, which may be a quarter of the size of the scaled ones."""
        volume = item.parsed(Nifti.of)
        if self.attribute:
            return volume.affine[box]
        return volume.decompress(item)[box] if volume.codec else volume.read_in_place(item, box)

    def widen(self, item: Item, values: Array) -> Array:
        volume, dtype = item.parsed(Nifti.of), self.read_header(item).dtype
        if volume.is_scaled and not self.attribute:
            values = values * np.float64(volume.slope)
            if volume.intercept:
                values += volume.intercept
        if self.dtype is None:
            return values.astype(dtype, copy=False)
        return converted(values[None], dtype)[0]  # type: ignore[no-any-return]

    def describe(self, item: Item) -> dict[str, str | float]:
        volume = item.parsed(Nifti.of)
        spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)
        return {
            "sizes": "x".join(map(str, volume.shape)),
            "types": str(self.read_header(item).dtype),
            "spacings": "x".join(f"{size:.3g}" for size in spacing),
        }
