"""Decodes a batch of any medium: each item once, on its own thread, for all rows that need it."""

from typing import Any

import numpy as np

from stoker.arrays import Array, DType, Ints, ints, slices
from stoker.batch import buffers
from stoker.batch.box import Box
from stoker.batch.field import Field
from stoker.batch.values import Values, objects
from stoker.errors import BadItem
from stoker.media.encoded import EncodedItems, KeyedItems, among, blaming, each_file
from stoker.media.item import Item
from stoker.media.item_cache import KeptItems
from stoker.media.medium import ItemBatch, Medium, Slices
from stoker.runtime.threads import parallel_map

_BYTES_PER_TASK = 1 << 21  # that a thread copies at a time
CHANGED = "it has changed while it was being read. Let its writer finish first."


def open_batch(
    medium: Medium, items: EncodedItems, field: Field, kept: KeptItems | None
) -> ItemBatch:
    return medium.open_batch(items, field, kept) or EachItem(medium, items, field, kept)


class EachItem:
    """An `ItemBatch`. An item that is decoded whole is offered to `kept`, and a box is not."""

    reads_in_bulk = False  # for small files that are needed whole

    def __init__(
        self, medium: Medium, items: EncodedItems, field: Field, kept: KeptItems | None
    ) -> None:
        self._medium, self._items, self._field, self._kept = medium, items, field, kept
        self._keyed = KeyedItems(items)
        self._kept_keys = self._keyed.keys_for(medium.recipe())
        self._found = kept.get(self._kept_keys) if kept else [None] * len(items)
        self._bytes: dict[int, Array] = {}  # of the files that have been read in bulk

    def shapes(self) -> Ints:
        return ints(parallel_map(self._read_shape, range(len(self._items))))

    def read(self, numbers: Ints, box: Box) -> Values:
        boxes = box.slices(len(numbers))
        by_item, listed = self._keyed.positions_by_item(numbers), numbers.tolist()
        if self.reads_in_bulk:
            self._read_files([listed[positions[0]] for positions in by_item])
        arrays: list[Any] = [None] * len(numbers)

        def load(positions: list[int]) -> None:
            with blaming(number := listed[positions[0]]):
                loaded = self._load(number, [boxes[n] if boxes else () for n in positions])
            for position, array in zip(positions, loaded, strict=True):
                arrays[position] = array

        parallel_map(load, by_item)
        values = _gathered(arrays)
        return values if boxes else box.cut(values)

    def full_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape that an item has in the field."""
        return shape

    def _item(self, number: int) -> Item:
        return self._keyed.item(number, self._bytes.get(number))

    def _read_files(self, numbers: list[int]) -> None:
        """Read the files that are not kept all at once, which a cold disk or a bucket repays."""
        missing = ints([n for n in numbers if self._found[n] is None])
        missing = np.sort(missing[self._items.is_file[missing]])
        with among(missing):
            files = self._items.take(missing).read(self._keyed.versions[missing])
        self._bytes = dict(zip(missing.tolist(), each_file(files), strict=True))

    def _read_shape(self, number: int) -> tuple[int, ...]:
        with blaming(number):
            if (array := self._found[number]) is not None:
                return self._checked(self._field.dtype, array.shape)
            header = self._medium.read_header(self._item(number))
            return self._checked(header.dtype, header.shape)

    def _load(self, number: int, boxes: list[Slices]) -> list[Array]:
        """Return boxes of one item, which may be views of the cache."""
        medium, item, whole = self._medium, self._item(number), self._found[number]
        is_cropped = bool(boxes[0])
        if whole is None and is_cropped and not medium.decodes_whole(item):
            header = medium.read_header(item)
            _check_inside(boxes, self._checked(header.dtype, header.shape))
            return [medium.widen(item, array) for array in medium.decode_boxes(item, boxes)]
        is_fresh = whole is None
        if whole is None:
            whole = medium.decode(item, ())
        shape = self.full_shape(whole.shape)
        _check_inside(boxes, shape)
        arrays = [medium.widen(item, whole.reshape(shape)[box]) for box in boxes]
        self._checked(arrays[0].dtype, whole.shape)
        if is_fresh and self._kept:
            self._kept.put(self._kept_keys[number], whole)
        # A view would hold each whole item of the job until its last is decoded.
        return (
            [np.array(array, order="K") for array in arrays] if is_fresh and is_cropped else arrays
        )

    def _checked(self, dtype: DType, found: tuple[int, ...]) -> tuple[int, ...]:
        """Return an item's shape in the field, or raise if it does not fit."""
        field, shape = self._field, self.full_shape(found)
        fits = dtype == field.dtype and len(shape) == len(field.shape)
        if not fits or any(size not in (None, shape[n]) for n, size in enumerate(field.shape)):
            raise BadItem(
                f"it decodes to {Field(dtype, found)}, but the first {self._medium.name} gives "
                f"{field}. {self._medium.remedy}"
            )
        return shape


def _check_inside(boxes: list[Slices], shape: tuple[int, ...]) -> None:
    for box in boxes:
        if any((axis.stop or 0) > size for axis, size in zip(box, shape, strict=False)):
            raise BadItem(CHANGED)


def _gathered(arrays: list[Array]) -> Array:
    """Copy rows to new memory, in C order: one array if they have one shape."""
    if len({array.shape for array in arrays}) == 1:
        out = buffers.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    else:
        out = objects(buffers.empty(array.shape, array.dtype) for array in arrays)

    def copy(rows: slice) -> None:
        for target, array in zip(out[rows], arrays[rows], strict=True):
            np.copyto(target, array)

    parallel_map(copy, slices(len(arrays), _BYTES_PER_TASK // max(arrays[0].nbytes, 1)))
    return out
