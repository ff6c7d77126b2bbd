"""The reader for floats that are stored as ints with a scale and an offset, as in netCDF."""

import numpy as np

from stoker.arrays import Array, address, groups, ints
from stoker.batch import buffers
from stoker.sources.boxes import Boxes, BoxReader
from stoker.sources.layouts import Scaled, c_strides


class ScaledReader:
    """Reads boxes of the packed values, and unpacks each by its own file's scale and offset.

    Caches below it hold the packed values, which are smaller.
    """

    def __init__(self, layouts: list[Scaled], packed: BoxReader) -> None:
        self._layouts, self.inner = layouts, [packed]

    def explain(self) -> str:
        return f"{self.inner[0].explain()}, then unpacked"

    def read(self, boxes: Boxes) -> None:
        shape, places = tuple(boxes.extents.tolist()), np.arange(len(boxes))
        with buffers.use_allocator(None):
            packed = buffers.empty((len(boxes), *shape), self._layouts[0].packed.dtype)
        geometry = packed, places * packed[0].nbytes, ints(c_strides(shape, packed.itemsize))
        self.inner[0].read(Boxes(boxes.segments, boxes.starts, boxes.extents, *geometry))
        strides = ints([c_strides(shape, boxes.out.itemsize)] * len(self._layouts))
        for number, picks in groups(boxes.segments):
            values = unpacked(self._layouts[number], packed[picks])
            boxes[picks].gather(address(values) + places[: len(picks)] * values[0].nbytes, strides)


def unpacked(layout: Scaled, packed: Array) -> Array:
    """Return the floats that some packed values stand for."""
    missing = np.isin(packed, layout.missing)
    if layout.is_unsigned:
        packed = packed.view(packed.dtype.str.replace("i", "u"))
    values = packed.astype(layout.dtype)
    values *= layout.scale
    values += layout.offset
    values[missing] = np.nan
    return values
