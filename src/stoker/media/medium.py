"""What every medium is: it reads the header of one item, and decodes a box of one item."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from stoker.arrays import Array, DType, Ints, ints
from stoker.batch import buffers
from stoker.batch.box import Box, Shape
from stoker.batch.field import Field
from stoker.batch.values import Values, objects
from stoker.errors import BadItem
from stoker.media.encoded import EncodedItems, among, each_file
from stoker.media.item_cache import KeptItems
from stoker.runtime.threads import parallel_map

Slices = tuple[slice, ...]  # a box of one item. Without any slice it is the whole item.


@dataclass(frozen=True)
class Header:
    """The type and shape of a decoded item. Other items may differ from it on the `ragged` axes."""

    dtype: DType
    shape: tuple[int, ...]
    ragged: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def field_shape(self) -> Shape:
        return tuple(None if axis in self.ragged else size for axis, size in enumerate(self.shape))


class Medium(Protocol):
    """One kind of encoded item, such as images, with the options by which it is decoded.

    A medium is a frozen dataclass that derives from this class and has the first two methods. Its
    `repr` is part of the key of what is kept, so it must show all that the values depend on.
    """

    name: ClassVar[str]  # of its format, and of the field that its files are opened as
    extensions: ClassVar[str]  # with spaces between them
    signatures: ClassVar[tuple[bytes, ...]]  # how its files start, and no others
    options: ClassVar[tuple[str, ...]] = ()  # the attributes that users can set
    remedy: ClassVar[str] = "Open the two kinds apart."  # for items that do not fit one field

    def read_header(self, data: Array) -> Header:
        """Describe the item in these bytes, or raise `BadItem`."""

    def decode(self, data: Array, box: Slices) -> Array:
        """Return the values of `item[box]`, or raise `BadItem`. It runs on many threads."""

    @classmethod
    def of(cls, **options: Any) -> Self:
        return cls(**options)

    @classmethod
    def recognizes(cls, start: Array) -> bool:
        """Whether these are the first bytes of one of its files."""
        return start[:64].tobytes().startswith(cls.signatures)

    def usual_header(self) -> Header | None:
        """Return a header to assume if no item can be read, or None if the options imply none."""
        return None

    def recipe(self) -> str:
        """Return all that a decoded item depends on, besides its bytes."""
        return repr(self)

    def read_shapes(self, items: EncodedItems, field: Field, kept: KeptItems | None) -> Ints:
        """Return the shape of each item of `field`, from its header unless it is kept."""
        batch = _Batch(self, items, field, kept)
        return ints(parallel_map(batch.read_shape, range(len(items))))

    def decode_batch(
        self, items: EncodedItems, field: Field, box: Box, kept: KeptItems | None
    ) -> Values:
        """Return `box` of each item of `field`, in memory that belongs to the caller."""
        batch = _Batch(self, items, field, kept)
        boxes = box.slices(len(items))
        arrays = parallel_map(lambda n: batch.load(n, boxes[n] if boxes else ()), range(len(items)))
        if len({array.shape for array in arrays}) > 1:
            values = objects(np.array(array, order="C") for array in arrays)
        else:
            out = buffers.empty((len(arrays), *arrays[0].shape), field.dtype)
            values = np.stack(arrays, out=out)
        return values if boxes else box.cut(values)


class _Batch:
    """Gives the items of a batch one at a time. Making it reads the files that are not kept."""

    def __init__(
        self, medium: Medium, items: EncodedItems, field: Field, kept: KeptItems | None
    ) -> None:
        self._medium, self._field, self._kept = medium, field, kept
        versions = items.versions()
        self._found: list[Array | None] = [None] * len(items)
        if kept:
            self._keys = items.keys(versions, medium.recipe())
            self._found = kept.get(self._keys)
        missing = ints([n for n, array in enumerate(self._found) if array is None])
        with among(missing):
            files = items.take(missing).read(versions[missing])
        self._files = dict(zip(missing.tolist(), each_file(files), strict=True))

    def read_shape(self, position: int) -> tuple[int, ...]:
        with among([position]):
            item: Array | Header | None = self._found[position]
            if item is None:
                item = self._medium.read_header(self._files[position])
            return self._shape_in_field(item)

    def load(self, position: int, box: Slices) -> Array:
        """Return a box of an item, which may be a view of the cache."""
        with among([position]):
            if (item := self._found[position]) is None:
                data = self._files[position]
                if box and not (self._kept and self._kept.has_room):
                    header = self._medium.read_header(data)
                    if self._shape_in_field(header) == header.shape:
                        return self._medium.decode(data, box)
                item = self._medium.decode(data, ())
                if self._kept:
                    self._kept.put(self._keys[position], item)
            return item.reshape(self._shape_in_field(item))[box]

    def _shape_in_field(self, item: Array | Header) -> tuple[int, ...]:
        """Return an item's shape, with 1 for each leading axis that it lacks, as one page does."""
        field = self._field
        shape = (1,) * (len(field.shape) - len(item.shape)) + item.shape
        fits = item.dtype == field.dtype and len(shape) == len(field.shape)
        if not fits or any(size not in (None, shape[n]) for n, size in enumerate(field.shape)):
            raise BadItem(
                f"it decodes to {Field(item.dtype, item.shape)}, but the first "
                f"{self._medium.name} gives {field}. {self._medium.remedy}"
            )
        return shape
