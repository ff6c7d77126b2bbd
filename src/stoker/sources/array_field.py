"""One field that is stored as an array in each segment: turns rows and a box into stored boxes."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.arrays import Array, DType, Ints, groups
from stoker.batch import buffers
from stoker.batch.box import Box
from stoker.batch.field import Field, unify
from stoker.batch.meaning import NO_MEANING, Meaning
from stoker.batch.values import Values, as_array, as_ragged, merge, no_rows, private, size_of
from stoker.errors import DataError
from stoker.sources.boxes import BoxReader, StoredBoxes
from stoker.sources.converted import ConvertedReader, decoded_bytes
from stoker.sources.geometry import Geometry, geometry_of
from stoker.sources.in_chunks import ChunkReader
from stoker.sources.in_place import FileReader, MemoryReader
from stoker.sources.in_slices import SliceReader
from stoker.sources.layouts import (
    Compressed,
    Converted,
    InChunks,
    InFile,
    InMemory,
    InSlices,
    Layout,
    SparseRows,
    is_unpacked,
    item_of,
    reading_key,
    shapes_of,
)
from stoker.sources.segments import Segments
from stoker.sources.sparse_rows import SparseReader
from stoker.storage import limits

_SAMPLED_ITEMS = 8  # items of a segment that are read to learn how large objects are


class ArrayField:
    """Reads one array field from all segments, with a reader for each way in which it is stored.

    `axis` is the stored axis along which rows lie, or None if each array is one row.
    """

    def __init__(
        self,
        name: str,
        layouts: list[Layout],
        axis: int | None,
        segments: Segments,
        ragged: bool = False,
        meaning: Meaning = NO_MEANING,
    ) -> None:
        self.name = name
        self.axis = axis
        self.ragged = ragged
        self._segments = segments
        self._dtype = _shared_type(name, layouts, segments)
        shapes = shapes_of(layouts)
        self.shapes = shapes if axis is None else np.delete(shapes, axis, 1)
        self._varies = (self.shapes != self.shapes[0]).any(axis=0)
        sizes = zip(self.shapes[0].tolist(), self._varies, strict=True)
        shape = [None if varies else size for size, varies in sizes]
        if ragged and shape and not self._varies.any():
            shape[0] = None
        self._item = item_of(layouts[0])
        dtype = self._item.dtype if self._dtype == object else self._dtype
        self.field = Field(dtype, (*shape, *self._item.shape), self._item.kind).meaning_as(meaning)
        item_size = _item_size(layouts, self._dtype)
        self.field = self.field.with_measured_size(item_size * self.shapes.prod(axis=1).mean())

        alike: dict[Any, list[int]] = {}
        for number, layout in enumerate(layouts):
            alike.setdefault(reading_key(layout), []).append(number)
        self._reader_of_segment, self._numbers = np.zeros((2, len(layouts)), np.int64)
        self.readers: list[BoxReader] = []
        self._stored_types = [layouts[numbers[0]].dtype for numbers in alike.values()]
        for kind, numbers in enumerate(alike.values()):
            self._reader_of_segment[numbers], self._numbers[numbers] = kind, np.arange(len(numbers))
            stored_alike = [layouts[number] for number in numbers]
            self.readers.append(_reader(name, stored_alike, item_size, rows_first=not axis))

    def all_readers(self) -> list[BoxReader]:
        """Its readers, and those through which they read."""
        found = list(self.readers)
        for reader in found:
            found += getattr(reader, "inner", [])
        return found

    def read(self, segments: Ints, rows: Ints, box: Box) -> Values:
        """Read `box` from each row. `rows` count from the start of their `segments`."""
        if self._item.shape and (box.axes or box.form == "shape"):  # items are arrays themselves
            return box.cut(self.read(segments, rows, Box(span=box.span)))
        if box.form == "shape":
            return box.cut_shapes(self.shapes[segments])
        shape = box.shape(self.field.shape[: len(self._varies)])
        if None in shape and box.form == "dense" and not self.ragged:
            raise self._shape_mismatch_error()
        if not len(rows):
            return no_rows(shape, self._dtype)
        if len(self.readers) == 1 and None not in shape:
            return self._read_alike(segments, rows, box)
        labels = segments if None in shape else self._reader_of_segment[segments]
        positions = [picks for _, picks in groups(labels)]
        found = [self._read_alike(segments[p], rows[p], box.for_rows(p)) for p in positions]
        return as_ragged(merge(found, positions)) if None in shape else merge(found, positions)

    def read_into(self, out: Array, positions: Ints, box: Box) -> None:
        """Fill some rows of `out` with boxes from the first row of the first segment."""
        zeros = np.zeros_like(positions)
        dtype, geometry = self._geometry(0, box)
        if geometry.surplus or dtype != out.dtype or geometry.shape != out.shape[1:]:
            out[positions] = self.read(zeros, zeros, box)
        elif out.size:
            boxes = geometry.boxes(zeros, zeros, box.origins, out, out.strides, positions)
            self.readers[0].read(boxes)

    def decoded_bytes(self, segments: Ints, rows: Ints, box: Box) -> int:
        """The bytes that `read` decodes if nothing has been kept."""
        total = 0
        for number, picks in groups(segments):
            reader = self.readers[self._reader_of_segment[number]]
            boxes, _, _ = self._boxes(segments[picks], rows[picks], box.for_rows(picks))
            total += decoded_bytes(reader, boxes)
        return total

    def _read_alike(self, segments: Ints, rows: Ints, box: Box) -> Array:
        """Read rows that share a reader and a result shape."""
        boxes, result, surplus = self._boxes(segments, rows, box)
        try:
            if result.size:
                self.readers[self._reader_of_segment[segments[0]]].read(boxes)
        except MemoryError as error:  # for the chunks, or for the list of them
            raise self._memory_error(segments[0], result.shape) from error
        for axis, picks in surplus:
            result = np.take(result, picks, axis)
        if result.dtype == self._dtype:
            return as_array(private(result, self._item))
        converted = buffers.empty(result.shape, self._dtype)
        converted[...] = result
        return converted

    def _boxes(
        self, segments: Ints, rows: Ints, box: Box
    ) -> tuple[StoredBoxes, Array, list[tuple[int, Ints]]]:
        """The stored boxes, the array that they fill, and what to pick from it on which axis."""
        dtype, geometry = self._geometry(segments[0], box)
        if limits.is_beyond_memory(len(rows) * math.prod(geometry.shape) * dtype.itemsize):
            raise self._memory_error(segments[0], (len(rows), *geometry.shape))
        out, result = geometry.allocate(len(rows), dtype, box.batch_axis)
        numbers, positions = self._numbers[segments], np.arange(len(rows))
        boxes = geometry.boxes(numbers, rows, box.origins, out, result.strides, positions)
        return boxes, result, geometry.surplus

    def _geometry(self, segment: int, box: Box) -> tuple[DType, Geometry]:
        dtype = self._stored_types[self._reader_of_segment[segment]]
        sizes = self.shapes[segment].tolist()
        return dtype, geometry_of(tuple(sizes), dtype.itemsize, self.axis, box.axes, box.span)

    def _memory_error(self, segment: int, shape: tuple[int, ...]) -> DataError:
        return self._segments.error(limits.beyond_memory(shape), segment, self.name, None)

    def _shape_mismatch_error(self) -> Exception:
        """Make the error that names the first segment whose row shape is not the usual one."""
        distinct, counts = np.unique(self.shapes, axis=0, return_counts=True)
        tied = (counts == counts.max()).sum() > 1
        usual = self.shapes[0] if tied else distinct[counts.argmax()]
        odd = int(np.flatnonzero((self.shapes != usual).any(axis=1))[0])
        message = differing_shapes(self.name, usual.tolist(), self.shapes[odd].tolist())
        return self._segments.error(message, odd, self.name, None)


def differing_shapes(name: str, expected: Any, found: Any) -> str:
    can_pad = tuple(expected)[1:] == tuple(found)[1:]
    return (
        f"expected rows of shape {tuple(expected)} like the others, found {tuple(found)}. To allow "
        f"that, pass ragged=[{name!r}] to stoker.open, or use {'.pad or ' * can_pad}.crop."
    )


def differing_types(expected: Any, found: Any) -> str:
    return (
        f"expected {expected} like the first file or group, found {found}. Save it with the same "
        "type and axes as the others, or leave it out."
    )


def _shared_type(name: str, layouts: list[Layout], segments: Segments) -> DType:
    """Return the dtype that holds the field in all segments, or raise if there is none."""
    first = layouts[0]
    shared = item_of(first)
    widen = any(map(is_unpacked, layouts))
    for number, layout in enumerate(layouts):
        common = unify(shared, item_of(layout), widen=widen)
        if common is None or len(layout.shape) != len(first.shape):
            texts = [f"{item_of(each)} of shape {each.shape}" for each in (first, layout)]
            raise segments.error(differing_types(*texts), number, name, None)
        shared = common
    return first.dtype if first.dtype == object else shared.dtype


def _item_size(layouts: list[Layout], dtype: DType) -> int:
    """The bytes of an item. Objects are measured in a few segments."""
    if not dtype.hasobject:
        return dtype.itemsize
    sizes = []
    for layout in layouts[:: len(layouts) // 2 + 1]:
        count = math.prod(layout.shape)
        if isinstance(layout, InMemory | InSlices) and count:
            with suppress(DataError):  # it fails when it is read
                for flat in range(0, count, count // _SAMPLED_ITEMS + 1):
                    index = tuple(slice(at, at + 1) for at in np.unravel_index(flat, layout.shape))
                    sizes.append(size_of(np.asarray(layout.array[index])))
    return sum(sizes) // len(sizes) if sizes else dtype.itemsize


def _reader(name: str, layouts: list[Any], item_size: int, rows_first: bool) -> BoxReader:
    if isinstance(layouts[0], SparseRows):
        values = _reader(name, [layout.values for layout in layouts], item_size, rows_first)
        columns = _reader(name, [layout.columns for layout in layouts], 8, rows_first)
        return SparseReader(name, layouts, values, columns)
    if isinstance(layouts[0], Converted):
        stored = [layout.stored for layout in layouts]
        return ConvertedReader(layouts, _reader(name, stored, item_size, rows_first))
    if isinstance(layouts[0], InFile):
        return FileReader(layouts)
    if isinstance(layouts[0], InMemory | Compressed):
        return MemoryReader(layouts)
    if isinstance(layouts[0], InChunks):
        return ChunkReader(name, layouts, rows_first)
    return SliceReader(name, layouts, item_size)
