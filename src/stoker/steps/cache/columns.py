"""The fields of a cache entry, from which rows are taken."""

from functools import partial

from stoker.arrays import Ints
from stoker.batch.box import Box
from stoker.batch.field import Field
from stoker.batch.serializing import ARRAYS_PER_FIELD, deserialize
from stoker.batch.values import Values
from stoker.storage.cache import Entry


class CachedColumns:
    """`length` rows of the `fields` that `Serializer`s wrote, with their forms in its notes."""

    def __init__(self, entry: Entry, fields: dict[str, Field], length: int, trusted: bool) -> None:
        self.notes, self._entry = entry.notes, entry
        self._firsts = {name: ARRAYS_PER_FIELD * number for number, name in enumerate(fields)}
        self.columns = {
            name: deserialize(form, fields[name], entry.arrays[first:], length, trusted)
            for (name, first), form in zip(self._firsts.items(), entry.notes["forms"], strict=True)
        }

    def read(self, name: str, rows: Ints, box: Box) -> Values:
        """Return a box of some rows, or raise `DamagedEntry`."""
        column = self.columns[name]
        if box.form == "shape" and (shapes := column.shapes_of(rows)) is not None:
            return box.cut_shapes(shapes)
        with self._entry.reading(self._firsts[name], partial(column.extents, rows)):
            values = column.take(rows)
        return box.cut(values)
