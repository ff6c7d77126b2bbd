"""The reader for arrays that are unpacked, or brought into line with those of other files."""

import numpy as np

from stoker.arrays import Array, Ints, address, groups, ints
from stoker.batch import buffers
from stoker.batch.conversion import Conversion
from stoker.sources.boxes import BoxReader, StoredBoxes
from stoker.sources.in_chunks import ChunkReader
from stoker.sources.layouts import Converted, InMemory, InSlices, Layout, c_strides


def in_line(layout: Layout, conversion: Conversion, row_axis: int | None) -> Layout:
    """Return the layout of an array whose rows have gone through a conversion."""
    if not conversion.changes:
        return layout
    others = [axis for axis in range(len(layout.shape)) if axis != row_axis]
    order = [others[old] for old in conversion.order or range(len(others))]
    picks = list(conversion.picks or [None] * len(others))
    if row_axis is not None:
        order.insert(row_axis, row_axis)
        picks.insert(row_axis, None)
    dtype, how = conversion.field.dtype, "brought into line"
    converted = Converted(layout, dtype, conversion, how, tuple(order), tuple(picks))
    # What is in memory is converted at once, and so are objects, which no kernel can copy.
    if isinstance(layout, InMemory) or (isinstance(layout, InSlices) and dtype.hasobject):
        whole = np.asarray(layout.array[tuple(slice(0, size) for size in layout.shape)])
        corner = np.zeros((1, whole.ndim), np.int64)
        array = conversion.convert_items(_arranged(converted, whole[None], corner, converted.shape))
        return InMemory(
            np.array(array[0, ...], order="C"), layout.item if dtype.hasobject else None
        )
    return converted


class ConvertedReader:
    """Reads boxes of the stored values, and converts each by its file's rule.

    All its layouts have their axes arranged alike. Caches below it hold the stored values, which
    are smaller if they are packed.
    """

    def __init__(self, layouts: list[Converted], stored: BoxReader) -> None:
        self._layouts = layouts
        self.inner = [stored]

    def explain(self) -> str:
        return f"{self.inner[0].explain()}, then {self._layouts[0].how}"

    def read(self, boxes: StoredBoxes) -> None:
        shape = tuple(boxes.extents.tolist())
        self.inner[0].read(read := self._stored_boxes(boxes))
        stored = _arranged(self._layouts[0], read.out, boxes.starts, shape)
        strides = ints([c_strides(shape, boxes.out.itemsize)] * len(self._layouts))
        for number, picks in groups(boxes.segments):
            alike = stored if len(picks) == len(stored) else stored[picks]
            values = self._layouts[number].items.convert_items(alike)
            values = np.ascontiguousarray(values, boxes.out.dtype)
            boxes[picks].gather(address(values) + np.arange(len(picks)) * values[0].nbytes, strides)

    def decoded_bytes(self, boxes: StoredBoxes) -> int:
        return decoded_bytes(self.inner[0], self._stored_boxes(boxes))

    def _stored_boxes(self, boxes: StoredBoxes) -> StoredBoxes:
        """Return what the boxes are made of: all of an axis that is permuted."""
        layout, starts, extents = self._layouts[0], boxes.starts.copy(), boxes.extents.copy()
        for axis, picks in enumerate(layout.picks):
            if isinstance(picks, range):
                starts[:, axis] = len(picks) - starts[:, axis] - extents[axis]
            elif picks is not None:
                starts[:, axis], extents[axis] = 0, len(picks)
        if layout.order:
            back = np.argsort(layout.order)
            starts, extents = ints(starts[:, back]), extents[back]
        shape = tuple(extents.tolist())
        with buffers.use_allocator(None):
            out = buffers.empty((len(boxes), *shape), layout.stored.dtype)
        targets, strides = np.arange(len(boxes)) * out[0].nbytes, c_strides(shape, out.itemsize)
        return StoredBoxes(boxes.segments, starts, extents, out, targets, ints(strides))


def decoded_bytes(reader: BoxReader, boxes: StoredBoxes) -> int:
    """Return what it takes to read these boxes if nothing has been kept."""
    if isinstance(reader, ChunkReader | ConvertedReader):
        return reader.decoded_bytes(boxes)
    return boxes.out.nbytes


def _arranged(layout: Converted, stored: Array, starts: Ints, shape: tuple[int, ...]) -> Array:
    """Turn stored boxes, which lie along axis 0, into boxes of `shape` that begin at `starts`."""
    array = stored.transpose(0, *(old + 1 for old in layout.order)) if layout.order else stored
    for axis, picks in enumerate(layout.picks):
        if isinstance(picks, range):
            array = np.flip(array, axis + 1)
        elif picks is not None and shape[axis] == len(picks):
            array = np.take(array, ints(picks), axis + 1)
        elif picks is not None:
            positions = ints(picks)[starts[:, axis, None] + np.arange(shape[axis])]
            others = tuple(other + 1 for other in range(len(shape)) if other != axis)
            array = np.take_along_axis(array, np.expand_dims(positions, others), axis + 1)
    return array
