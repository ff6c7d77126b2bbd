"""What reads one column of a frame."""

from stoker.arrays import Ints
from stoker.batch.field import Field
from stoker.batch.values import Values


class ColumnReader:
    """Subclasses give `field` and `take`."""

    field: Field

    def take(self, rows: Ints) -> Values:
        """Return a copy of some rows."""
        raise NotImplementedError

    def lengths(self, rows: Ints) -> Ints | None:
        """Return the lengths of some lists, if their offsets tell without reading them."""
        return None

    def explain(self) -> str:
        return "gathered from memory"

    def for_sample(self) -> "ColumnReader":
        """Return a reader of the values by which a saved state knows the column again."""
        return self
