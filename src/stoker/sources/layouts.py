"""How a format describes one stored array: where its bytes are, or how to get them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from stoker.arrays import Array, DType, Ints, address, ints
from stoker.batch.conversion import Conversion, Picks
from stoker.batch.field import Field
from stoker.runtime.kept import Kept
from stoker.runtime.once import Once
from stoker.storage.files import File
from stoker.storage.folder import Folder
from stoker.storage.spool import Spool


@dataclass(frozen=True)
class InFile:
    """Plain bytes in a file."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    file: File
    offset: int


@dataclass(frozen=True, eq=False)
class InMemory:
    """An array in memory, which may be the user's. `item` overrides what its dtype says."""

    array: Array
    item: Field | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled array comes back in native byte order, and readers have noted its dtype.
        return _restored, (self.array, self.dtype, self.item)

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


def _restored(array: Array, dtype: DType, item: Field | None) -> InMemory:
    return InMemory(array.astype(dtype, copy=False), item)


class Compressed:
    """An array that can only be inflated from its start. `pieces` gives its bytes in order."""

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        fortran: bool,
        pieces: Callable[[], Iterator[bytes]],
        file: File,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.file = file
        self._pieces = pieces
        self._order = "F" if fortran else "C"
        self._size = math.prod(shape) * dtype.itemsize
        self._kept = Kept[Array](self._size)
        self._spilled: Once[Array] = Once()

    @property
    def array(self) -> Array:
        """The array, inflated once: into memory, or into the cache folder if it does not fit."""
        if self._spilled.peek() is None and (kept := self._kept.get(self.inflate)) is not None:
            return kept
        return self._spilled.get(self._spill)

    def inflate(self) -> Array:
        """Decompress into a new array, which is not cached."""
        data, at = np.empty(self._size, np.uint8), 0
        for piece in self._pieces():
            data[at : at + len(piece)] = np.frombuffer(piece, np.uint8)
            at += len(piece)
        return self._shaped(data)

    def _spill(self) -> Array:
        with Spool("A compressed array") as spool:
            for piece in self._pieces():
                spool.write(piece)
            return self._shaped(spool.finish())

    def _shaped(self, data: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, data, order=self._order)  # type: ignore[arg-type]


class Decoder(Protocol):
    def decode(self, origins: Ints) -> tuple[Ints, object]:
        """The addresses of the chunks at `origins`, whole and in C order, and their owner."""


@dataclass(frozen=True)
class InChunks:
    """A grid of chunks, each of which is decoded whole."""

    dtype: DType
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    decoder: Decoder
    how: str
    file: File | Folder | None = None  # if its values depend on nothing else
    keep: bool = True  # False for a source that may change unnoticed
    # For uncompressed chunks in `file`: gives each one's offset, or None if any is missing.
    chunk_offsets: Callable[[], Ints | None] | None = None


@dataclass(frozen=True)
class InSlices:
    """Anything that gives an array for a tuple of slices."""

    dtype: DType
    shape: tuple[int, ...]
    array: Any
    how: str
    item: Field | None = None
    file: File | Folder | None = None  # if its values depend on nothing else

    @property
    def keep(self) -> bool:
        """What is not in a file may change unnoticed."""
        return self.file is not None


@dataclass(frozen=True, eq=False)
class SparseRows:
    """A CSR matrix. Row `i` has the values and columns from `offsets[i]` to `offsets[i + 1]`."""

    shape: tuple[int, int]
    offsets: Ints
    values: "Layout"
    columns: "Layout"
    path: str

    @property
    def dtype(self) -> DType:
        return self.values.dtype.newbyteorder("=")

    @property
    def is_consistent(self) -> bool:
        """Whether its arrays fit together. A format must ask, as the kernels check no bounds."""
        return (
            self.offsets.shape == (self.shape[0] + 1,)
            and self.shape[1] >= 0
            and len(self.values.shape) == 1
            and self.columns.shape == self.values.shape
            and self.columns.dtype.kind in "iu"
            and not (np.diff(self.offsets, prepend=0, append=self.values.shape) < 0).any()
        )


class ItemConversion(Protocol):
    def convert_items(self, values: Array) -> Array:
        """Convert each item by itself, without writing to `values`."""

    def parameters(self) -> object:
        """All that the result depends on, for the key of a disk cache."""


@dataclass(frozen=True, eq=False)
class Converted:
    """An array whose items are computed from those of `stored`, and may lie in another order."""

    stored: "Layout"
    dtype: DType
    items: ItemConversion
    how: str
    order: tuple[int, ...] = ()  # the stored axis that each axis is
    picks: tuple[Picks, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape[old] for old in self.order) or self.stored.shape


Layout = InFile | InMemory | Compressed | InChunks | InSlices | SparseRows | Converted


@dataclass(frozen=True)
class SliceDecoder:
    """Has another library decode chunks, by asking it for their slices."""

    array: Any
    dtype: DType
    chunk: tuple[int, ...]

    def decode(self, origins: Ints) -> tuple[Ints, object]:
        chunks = np.empty((len(origins), *self.chunk), self.dtype)
        for chunk, origin in zip(chunks, origins.tolist(), strict=True):
            index = (slice(at, at + size) for at, size in zip(origin, self.chunk, strict=True))
            found = np.asarray(self.array[tuple(index)])
            chunk[tuple(map(slice, found.shape))] = found
        return address(chunks) + np.arange(len(origins)) * chunks[0].nbytes, chunks


def c_strides(shape: tuple[int, ...], item: int) -> tuple[int, ...]:
    """Return the strides in bytes of a C-ordered array whose elements have `item` bytes."""
    return tuple(item * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def in_file(
    file: File, offset: int, dtype: DType, shape: tuple[int, ...], fortran: bool = False
) -> Layout:
    """Return the layout of a contiguous array, after checking that its file is long enough."""
    size = math.prod(shape) * dtype.itemsize
    file.require(offset + size)
    if not size:
        return InMemory(np.zeros(shape, dtype))
    strides = c_strides(shape[::-1] if fortran else shape, dtype.itemsize)
    return InFile(dtype, shape, strides[::-1] if fortran else strides, file, offset)


def in_object(value: object) -> InMemory:
    """Return the layout of a Python or NumPy value, such as an attribute."""
    array = np.asarray(value, object) if isinstance(value, str | bytes) else np.asarray(value)
    kinds: dict[Any, str] = {str: "text", bytes: "bytes"}
    kind: Any = kinds.get(type(array.flat[0])) if array.dtype == object and array.size else None
    return InMemory(array, Field(array.dtype, (), kind) if kind else None)


def read_whole(layout: InFile | InMemory | Compressed) -> Array:
    """Return a whole array. One that has to be read or inflated is not kept."""
    if isinstance(layout, InMemory):
        return layout.array
    if isinstance(layout, Compressed):
        return layout.inflate()
    axes = zip(layout.shape, layout.strides, strict=True)
    reach = layout.dtype.itemsize + sum((size - 1) * stride for size, stride in axes)
    data = layout.file.read(layout.offset, reach)
    return np.ndarray(layout.shape, layout.dtype, data, 0, layout.strides)


def item_of(layout: Layout) -> Field:
    """What one item of the array is."""
    known = layout.item if isinstance(layout, InMemory | InSlices) else None
    return known or Field(layout.dtype, (), "object" if layout.dtype == object else "array")


def is_unpacked(layout: Layout) -> bool:
    """Whether its dtype follows from how its file has packed it, and so may differ in another."""
    if not isinstance(layout, Converted):
        return False
    return not isinstance(layout.items, Conversion) or is_unpacked(layout.stored)


def origin_of(layout: Layout) -> object:
    """What the values depend on: an array or a file, and rules. None if that is not known."""
    if isinstance(layout, Converted):
        origin = origin_of(layout.stored)
        return None if origin is None else (origin, layout.items.parameters())
    if isinstance(layout, SparseRows):
        values, columns = origin_of(layout.values), origin_of(layout.columns)
        return None if values is None else (values, columns, layout.offsets)
    return layout.array if isinstance(layout, InMemory) else layout.file


def chunk_of(layout: Layout) -> tuple[int, ...] | None:
    """Return the shape of a chunk, or None if the array has none."""
    if isinstance(layout, Converted):
        chunk = chunk_of(layout.stored)
        return tuple(chunk[old] for old in layout.order) if chunk and layout.order else chunk
    if isinstance(layout, SparseRows) and (chunk := chunk_of(layout.values)):
        rows, width = layout.shape
        return max(chunk[0] * rows // max(layout.values.shape[0], 1), 1), width
    return layout.chunk if isinstance(layout, InChunks) else None


def reading_key(layout: Layout) -> tuple[object, ...]:
    """Return a key that layouts share if one reader can read them all."""
    if isinstance(layout, SparseRows):
        return SparseRows, reading_key(layout.values), reading_key(layout.columns)
    if isinstance(layout, Converted):
        return Converted, layout.dtype, layout.order, layout.picks, reading_key(layout.stored)
    return type(layout), layout.dtype, getattr(layout, "keep", None)


def shapes_of(layouts: list[Any]) -> Ints:
    """Return the shapes as an array of [layouts, axes]."""
    return ints([layout.shape for layout in layouts]).reshape(len(layouts), -1)
