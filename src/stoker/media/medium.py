"""What every medium is: it reads the header of one item, and decodes a box of one item."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from stoker.arrays import Array, DType, Ints
from stoker.batch.box import Box, Shape
from stoker.batch.field import Field
from stoker.batch.values import Values
from stoker.media.encoded import EncodedItems
from stoker.media.item import Item
from stoker.media.item_cache import KeptItems

Slices = tuple[slice, ...]  # a box of one item, with steps of 1. Without any it is the whole item.


@dataclass(frozen=True)
class Header:
    """The type and shape of a decoded item. Other items may differ from it on the `ragged` axes."""

    dtype: DType
    shape: tuple[int, ...]
    ragged: tuple[int, ...] = ()
    rate: int | None = None  # samples a second, for a sound

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    @property
    def field(self) -> Field:
        shape: Shape = tuple(
            None if n in self.ragged else size for n, size in enumerate(self.shape)
        )
        return Field(self.dtype, shape, rate=self.rate)


class ItemBatch(Protocol):
    """The items of one job, about to be decoded. The position of a `BadItem` counts them."""

    def shapes(self) -> Ints:
        """Return the shape of each item, from its header unless it is kept."""

    def read(self, numbers: Ints, box: Box) -> Values:
        """Return a row for each of the items `numbers`, in memory that belongs to the caller."""


class Medium(Protocol):
    """One kind of encoded item, such as images, with the options by which it is decoded.

    A medium is a frozen dataclass that derives from this class and has the first two methods. Its
    `repr` is part of the key of what is kept, so it must show all that the values depend on.
    """

    name: ClassVar[str]  # of its format
    field_name: ClassVar[str | None] = None  # that its files are opened as, if that is not `name`
    extensions: ClassVar[str]  # with spaces between them
    signatures: ClassVar[tuple[bytes, ...]] = ()  # how its files start, and no others
    options: ClassVar[tuple[str, ...]] = ()  # the attributes that users can set
    attributes: ClassVar[
        tuple[str, ...]
    ] = ()  # fields such as "@a", decoded by `of(attribute="a")`
    found_in: ClassVar[tuple[str, ...]] = ()  # other formats whose files may hold it too
    remedy: ClassVar[str] = "Open the two kinds apart."  # for items that do not fit one field
    is_ragged: ClassVar[bool] = False  # whether a batch is a list unless it is cut or padded
    is_minor: ClassVar[bool] = False  # whether its files often lie beside data made from them
    may_be_compressed: ClassVar[bool] = False  # as a whole, as by gzip
    has_frames: ClassVar[bool] = False  # whether `rows=0` makes rows of its first axis

    def read_header(self, item: Item) -> Header:
        """Describe an item, or raise `BadItem`."""

    def decode(self, item: Item, box: Slices) -> Array:
        """Return `item[box]`, or raise `BadItem`. It runs on many threads.

        It may return a narrower form, if its `widen` or `open_batch` makes the values from that.
        """

    @classmethod
    def of(cls, **options: Any) -> Self:
        return cls(**options)

    @classmethod
    def recognizes(cls, item: Item) -> bool:
        return item.read(0, 64).tobytes().startswith(cls.signatures)

    def like(self, first: Header) -> Self:
        """Return the medium for a field, whose other items must agree with its first."""
        return self

    def usual_header(self) -> Header | None:
        """Return a header to assume if no item can be read, or None if the options imply none."""
        return None

    def recipe(self) -> str:
        """Return all that a decoded item depends on, besides its bytes."""
        return repr(self)

    def describe(self, item: Item) -> Mapping[str, str | float]:
        """Return what `stoker info` counts, by its plural. Of numbers it gives the range."""
        return {"sizes": "x".join(map(str, self.read_header(item).shape))}

    def decodes_whole(self, item: Item) -> bool:
        """Whether a box costs as much as the whole item, which is then decoded and kept."""
        return False

    def decode_boxes(self, item: Item, boxes: list[Slices]) -> list[Array]:
        """Decode all that a job needs of one item."""
        return [self.decode(item, box) for box in boxes]

    def widen(self, item: Item, values: Array) -> Array:
        """Give a box its type, if `decode` leaves that for last so that less is kept."""
        return values

    def open_batch(
        self, items: EncodedItems, field: Field, kept: KeptItems | None
    ) -> ItemBatch | None:
        """Return a way of its own to decode many items, or None for one at a time."""
        return None
