"""Serialises the values of a field to three byte arrays, batch by batch, and reads them back."""

import io
import math
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, offsets_of
from stoker.batch.box import SHAPE, ragged_shapes
from stoker.batch.field import Field
from stoker.batch.values import (
    Blobs,
    Ragged,
    Text,
    Values,
    as_array,
    objects,
    stacked_if_alike,
    take,
)
from stoker.errors import DataError
from stoker.storage.cache import NewSpool

ARRAYS_PER_FIELD = 3  # its bytes, their sizes, and the sizes of its lists

# The functions that NumPy's pickles of arrays and scalars call. Their module differs by version.
_REBUILDERS = (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0])
_ALLOWED_GLOBALS = {
    (x.__module__, x.__name__): x  # type: ignore[union-attr]
    for x in (np.dtype, np.ndarray, str, bytes, *_REBUILDERS)
}


class Serializer:
    """Writes a field's values to three spools: their bytes, their sizes, and the sizes of lists.

    The first batch sets `form`: "array", "text", "lists of text", "objects" or "arrays of objects".
    The last two are pickled row by row.
    """

    def __init__(self, name: str, field: Field, new_spool: NewSpool, trusted: bool) -> None:
        self._name, self._field, self._trusted = name, field, trusted
        self._data, self._sizes, self._inner_sizes = new_spool(bulk=True), new_spool(), new_spool()
        self.form = ""

    def add(self, values: Values) -> None:
        """Append the rows of one batch."""
        self.form = self.form or _form_of(values, self._field)
        if self.form == "array":
            self._add_arrays(values)
        elif self.form in ("objects", "arrays of objects"):
            self._add_blobs(Blobs.of([self._pickle(row) for row in _items(values)]))
        elif self.form == "text":
            self._add_blobs(_text(values))
        else:
            lists = values if isinstance(values, Ragged) else Ragged.of_lists(values.tolist())
            self._inner_sizes.write(lists.lengths)
            self._add_blobs(_text(lists.values))

    def _add_blobs(self, blobs: Blobs) -> None:
        self._data.write(blobs.values[blobs.offsets[0] : blobs.offsets[-1]])
        self._sizes.write(blobs.lengths)

    def _add_arrays(self, values: Values) -> None:
        if isinstance(values, Ragged) and _is_plain_array(values.values):
            self._add_ragged(values)
            return
        if not _is_plain_array(values):
            values = objects(map(self._as_one_array, as_array(values)))
        if _shape_varies(self._field):
            self._sizes.write(as_array(SHAPE.cut(values)))
        for piece in [values] if _is_plain_array(values) else as_array(values):
            self._data.write(np.asarray(piece, self._field.dtype))

    def _as_one_array(self, row: Any) -> Any:
        """Return a row as an array. A window of rows that may differ has an object for each."""
        if isinstance(row, np.ndarray) and row.dtype == object:
            if (row := stacked_if_alike(row)).dtype == object:
                message = "the rows of a window differ in shape. Put .cache() before .window."
                raise DataError(message, field=self._name)
        return row

    def _add_ragged(self, rows: Ragged) -> None:
        if _shape_varies(self._field):
            self._sizes.write(as_array(SHAPE.cut(rows)))
        flat = rows.values[rows.offsets[0] : rows.offsets[-1]]
        self._data.write(np.asarray(flat, self._field.dtype))

    def _pickle(self, item: Any) -> bytes:
        try:
            data = pickle.dumps(item, protocol=4)
            # Fail now, and not when the cache is read, if the pickle holds more than plain data.
            if not self._trusted:
                _RestrictedUnpickler(io.BytesIO(data)).load()
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise DataError(
                f"cannot cache a {type(item).__name__} ({error}). Turn it into arrays or text.",
                field=self._name,
            ) from error
        return data


@dataclass(frozen=True)
class SerializedField:
    """The bytes of a field, from which rows can be taken."""

    values: Values
    shapes: Ints | None = None  # of the rows, if `values` holds them flattened
    unpickler: type[pickle.Unpickler] | None = None  # if `values` holds pickles
    stacks: bool = False  # whether the unpickled rows form one array

    def extents(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the byte offset and the size of each row in the first of the field's arrays."""
        values, starts, stops = self.values, rows, rows + 1
        while isinstance(values, Ragged):
            values, starts, stops = values.values, values.offsets[starts], values.offsets[stops]
        item_size = values[:1].nbytes
        return starts * item_size, (stops - starts) * item_size

    def shapes_of(self, rows: Ints) -> Ints | None:
        """Return the shapes of ragged rows of numbers, which takes no look at their values."""
        values = self.values
        if type(values) is not Ragged or isinstance(values.values, Ragged):
            return None
        if self.shapes is not None:
            return self.shapes[rows]
        lengths = values.offsets[rows + 1] - values.offsets[rows]
        return ragged_shapes(lengths, values.values.shape[1:])

    def take(self, rows: Ints) -> Values:
        """Return a copy of the given rows, reshaped or unpickled as needed."""
        values = take(self.values, rows)
        if self.shapes is not None:
            pairs = zip(as_array(values), self.shapes[rows].tolist(), strict=True)
            return objects(row.reshape(shape) for row, shape in pairs)
        if self.unpickler is None:
            return values
        items = [self.unpickler(io.BytesIO(data)).load() for data in as_array(values)]
        stacks = self.stacks and len({item.shape for item in items}) == 1
        return np.stack(items) if stacks else objects(items)


def deserialize(
    form: str, field: Field, arrays: list[Array], length: int, trusted: bool
) -> SerializedField:
    """Open the `length` rows that a `Serializer` of this `form` wrote as `arrays`.

    Unless `trusted` is set, pickled rows may hold only plain data and NumPy arrays.
    """
    data, sizes, inner_sizes = arrays[0], arrays[1].view(np.int64), arrays[2].view(np.int64)
    if form.endswith("objects") or not length:
        unpickler = pickle.Unpickler if trusted else _RestrictedUnpickler
        return SerializedField(
            Blobs(data, offsets_of(sizes)), unpickler=unpickler, stacks=form != "objects"
        )
    if form == "array":
        return _view_arrays(data.view(field.dtype), sizes, field, length)
    text = Text(data, offsets_of(sizes))
    return SerializedField(text if form == "text" else Ragged(text, offsets_of(inner_sizes)))


def _view_arrays(flat: Array, sizes: Ints, field: Field, length: int) -> SerializedField:
    """View flat data as rows, in the simplest form that their shapes allow."""
    if not _shape_varies(field):
        return SerializedField(flat.reshape(length, *field.shape))
    shapes = sizes.reshape(length, len(field.shape))
    same = (shapes == shapes[0]).all(axis=0)
    if same.all():
        return SerializedField(flat.reshape(length, *shapes[0]))
    if same[1:].all() and math.prod(shapes[0, 1:]):
        return SerializedField(Ragged(flat.reshape(-1, *shapes[0, 1:]), offsets_of(shapes[:, 0])))
    return SerializedField(Ragged(flat, offsets_of(shapes.prod(axis=1))), shapes)


class _RestrictedUnpickler(pickle.Unpickler):
    """Unpickles only plain data and NumPy arrays.

    A cache on disk is a data file like any other: nothing in it may run or be imported.
    """

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED_GLOBALS:
            return _ALLOWED_GLOBALS[module, name]
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def _is_plain_array(values: Values) -> bool:
    return isinstance(values, np.ndarray) and values.dtype != object


def _shape_varies(field: Field) -> bool:
    """Whether rows may differ in shape, so that each one's is written."""
    return bool(field.shape) and (field.ragged or field.guessed)


def _text(values: Values) -> Text:
    if isinstance(values, Text):
        return values
    return Text.of([item.encode("utf-8", "surrogatepass") for item in values.tolist()])


def _items(values: Values) -> list[Any]:
    return values.tolist() if isinstance(values, Ragged) else list(values)


def _form_of(values: Values, field: Field) -> str:
    """Choose the `Serializer.form` in which to store these values."""
    if isinstance(values, Ragged):
        if isinstance(values, Text) and not field.optional:
            return "text"
        if isinstance(values.values, Text) and not field.optional:
            return "lists of text"
    elif values.dtype == object and values.ndim > 1:
        return "arrays of objects"
    if field.dtype.kind not in "SU" and not field.dtype.hasobject:
        return "array"
    return "arrays of objects" if _is_plain_array(values) else "objects"
