"""What the numbers of a field stand for, besides their type and shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from stoker.arrays import Array, DType, ints

BOXES = "bounding boxes"  # names the axis of each field that has an entry for each box


@dataclass(frozen=True, eq=False)
class Dimension:
    """One axis of a row: its name, and what stands at each position, such as latitudes or genes.

    After a crop or padding, `coordinates` are still those of the stored axis, and so differ from
    the axis in length. If the axis `varies`, each file may cover another stretch of it, as tiles
    of a map do, and only its direction must agree.
    """

    name: str | None = None
    coordinates: Array | None = None
    varies: bool = False

    @staticmethod
    def of(name: str | None, coordinates: Array, varies: bool = False) -> "Dimension":
        """Make a dimension that shares its coordinates with equal ones, as many files have."""
        plain = coordinates if coordinates.dtype.kind in "iuf" else coordinates.astype(str)
        return Dimension(name, _shared(plain.tobytes(), plain.dtype), varies)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Dimension):
            return NotImplemented
        ours: Any = self.coordinates
        theirs: Any = other.coordinates
        is_same = ours is theirs or np.array_equal(ours, theirs)
        return is_same and (self.name, self.varies) == (other.name, other.varies)

    def cut(self, size: int | None, picks: Sequence[int] | None) -> "Dimension":
        """Return the dimension of some positions of an axis that has `size`."""
        if picks is None or self.coordinates is None:
            return self
        if size != len(self.coordinates):
            return Dimension(self.name)
        return replace(self, coordinates=self.coordinates[ints(picks)])


@lru_cache(32)
def _shared(data: bytes, dtype: DType) -> Array:
    return np.frombuffer(data, dtype)


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """What must agree before rows from several places are one field. See `reconciling.py`."""

    names: list[Any] | None = None  # of a categorical field's codes, which are negative if missing
    is_label: bool = False  # its library shows the codes, as for class labels, and not the names
    ordered: bool = False  # whether a higher code means more
    units: str | None = None
    calendar: str | None = None  # for units such as "days since 2000-01-01"
    rate: int | None = None  # the samples a second at which a sound was decoded
    packing: str | None = None  # a scale and an offset that have not been applied
    dimensions: tuple[Dimension, ...] = ()  # one for each axis of a row, or none
    row_dimension: str | None = None  # the name of the stored axis along which rows lie
    members: "dict[str, Meaning] | None" = None  # of records, or of the records in a list
    is_presumed: bool = False  # `map` seemed to keep this meaning, judging by a few rows

    def member(self, name: str) -> "Meaning":
        return (self.members or {}).get(name, NO_MEANING)


NO_MEANING = Meaning()
