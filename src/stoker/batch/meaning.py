"""What the numbers of a field stand for, besides their type and shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any


@dataclass(frozen=True)
class Dimension:
    """One axis of a row: its name, and what stands at each position, such as latitudes or genes.

    After a crop or padding, `coordinates` are still those of the stored axis, and so differ from
    the axis in length.
    """

    name: str | None = None
    coordinates: tuple[Any, ...] | None = None

    @staticmethod
    def of(name: str | None, coordinates: Iterable[Any]) -> "Dimension":
        """Make a dimension that shares its coordinates with equal ones, as many files have."""
        return _shared_dimension(name, tuple(coordinates))

    def cut(self, size: int | None, picks: Sequence[int] | None) -> "Dimension":
        """Return the dimension of some positions of an axis that has `size`."""
        if picks is None or self.coordinates is None:
            return self
        if size != len(self.coordinates):
            return Dimension(self.name)
        return Dimension.of(self.name, map(self.coordinates.__getitem__, picks))


_shared_dimension = lru_cache(32)(Dimension)


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """What must agree before rows from several places are one field. See `reconciling.py`."""

    names: list[Any] | None = None  # of a categorical field's codes, which are negative if missing
    is_label: bool = False  # to its own library, a code is the value
    ordered: bool = False  # whether a higher code means more
    units: str | None = None
    calendar: str | None = None  # for units such as "days since 2000-01-01"
    dimensions: tuple[Dimension, ...] = ()  # one for each axis of a row, or none
    row_dimension: str | None = None  # the name of the stored axis along which rows lie
    members: "dict[str, Meaning] | None" = None  # of records, or of the records in a list

    def member(self, name: str) -> "Meaning":
        return (self.members or {}).get(name, NO_MEANING)


NO_MEANING = Meaning()
