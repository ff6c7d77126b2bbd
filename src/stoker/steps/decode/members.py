"""`decode` for the members of a shard that are no medium: text, numbers, JSON and arrays."""

import io
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arrays import Array, ints, spread
from stoker.batch.box import LOOSE, Wanted
from stoker.batch.field import INDEX, OBJECTS, TEXT, Field
from stoker.batch.values import Batch, Blobs, Text, Values, objects
from stoker.errors import REPLACE_IT, BadItem, DataError
from stoker.formats.arrays.npy import read_header
from stoker.media.encoded import EncodedItems, blaming, each_file
from stoker.query import plan
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Step
from stoker.steps.decode.step import locating

Parser = Callable[[Blobs], Values]


def parser_of(field: Field, name: str) -> Parser | None:
    """Choose by the extension of the members that a field of bytes holds, or else by its name."""
    if field.kind != "bytes" or field.shape:
        return None
    is_plain = name.rpartition(".")[2] in ("txt", "cls", "json", "npy")  # "id" may be anything
    members = (field.decoding and field.decoding.member) or name * is_plain
    parsers = {_PARSERS.get(each.rpartition(".")[2]) for each in members.lower().split(";")}
    return parsers.pop() if len(parsers) == 1 else None


class ParseMembers(Step):
    """Parses the bytes in the field `name`. With `ragged`, arrays may differ in shape."""

    is_rowwise = True

    def __init__(
        self, inner: Step, name: str, parser: Parser, given: Batch | None, ragged: bool
    ) -> None:
        self.inputs, self._name, self._parser = (inner,), name, parser
        field = _FIELDS.get(parser) or self._first_array(given, ragged)
        size = inner.schema.fields[name].size
        self.schema = inner.schema.changing({name: field.with_measured_size(size)})

    def read(self, request: Request) -> Reading:
        if (box := request.wanted.get(name := self._name)) is None:
            [batch] = yield Needs([(self.inputs[0], request)])
            return batch
        [batch] = yield Needs([(self.inputs[0], request.of(request.wanted | {name: LOOSE}))])
        with locating(self.inputs[0], name, request, batch[name]):
            values = self._parser(EncodedItems.of(batch[name]).blobs)
            if self._parser is _arrays:
                _check_arrays(values, self.schema.fields[name])
        return batch | {name: fit(values, box, self, request, name)}

    def describe(self, wanted: Wanted) -> str:
        return "parsed" if self._name in wanted else ""

    def parameters(self) -> object:
        return self._name, self._parser.__name__

    def how_to_allow_shapes(self, name: str) -> str | None:
        is_ours = name == self._name
        return "pass ragged=True to .decode" if is_ours else super().how_to_allow_shapes(name)

    def _first_array(self, given: Batch | None, ragged: bool) -> Field:
        inner, name, errors = self.inputs[0], self._name, []
        for row in spread(inner.schema.length) if inner.schema.length else ():
            request = Request(ints([row]), {name: LOOSE}, probe=True, given=given)
            try:
                values = plan.read(inner, request)[name]
                with locating(inner, name, request, values):
                    first = _arrays(EncodedItems.of(values).blobs)[0]
            except DataError as error:  # it fails again when it is read, where `on_error` applies
                errors.append(error)
                continue
            shape = (None,) * first.ndim if ragged else first.shape
            return Field(first.dtype, shape, guessed=True)
        if errors:
            raise errors[0]
        return OBJECTS


def _as_arrow(blobs: Blobs) -> Any:
    """Return them as Arrow's strings, or raise `ValueError` if one is not UTF-8."""
    import pyarrow as pa

    offsets, data = (pa.py_buffer(each) for each in (ints(blobs.offsets), blobs.values))
    strings = pa.Array.from_buffers(pa.large_string(), len(blobs), [None, offsets, data])
    strings.validate(full=True)
    return strings


def _each(parse: Callable[[bytes], Any], blobs: Blobs, expected: str) -> list[Any]:
    values = []
    for position, data in enumerate(blobs.tolist()):
        try:
            values.append(parse(data))
        except (ValueError, OverflowError, RecursionError) as error:
            message = f"expected {expected}, found {data!r:.60} ({error}). {REPLACE_IT}"
            raise BadItem(message, position) from error
    return values


def _text(blobs: Blobs) -> Values:
    try:
        _as_arrow(blobs)
    except ValueError:
        _each(bytes.decode, blobs, "text in UTF-8")
    return Text(blobs.values, blobs.offsets)


def _numbers(blobs: Blobs) -> Values:
    import pyarrow.compute as pc

    try:
        digits = pc.ascii_trim_whitespace(_as_arrow(blobs))
        if pc.all(pc.ascii_is_decimal(digits)).as_py():  # Arrow would read "0x10" too
            return np.array(digits.cast("int64"))
    except ValueError:
        pass
    return ints(_each(lambda data: np.int64(int(data)), blobs, "a whole number"))


def _documents(blobs: Blobs) -> Values:
    return objects(_each(json.loads, blobs, "JSON"))


def _arrays(blobs: Blobs) -> Array:
    """Files with one header, as is usual, are taken apart together."""
    if not len(blobs):
        return objects([])
    if (blobs.lengths == blobs.lengths[0]).all():
        files = blobs.values[blobs.offsets[0] : blobs.offsets[-1]].reshape(len(blobs), -1)
        if (together := _alike_arrays(files, 0)) is not None:
            return together
    found = (_alike_arrays(data[None], n) for n, data in enumerate(each_file(blobs)))
    return objects(each[0, ...] for each in found if each is not None)


def _alike_arrays(files: Array, position: int) -> Array | None:
    """Return the arrays in the rows of `files`, or None if their headers differ."""
    with blaming(position):
        header = read_header(io.BytesIO(files[0].data), "", "")
        if header.size + header.data_size > files.shape[1]:
            raise BadItem(f"the array is truncated. {REPLACE_IT}")
    if (files[:, : header.size] != files[0, : header.size]).any():
        return None
    shape = header.shape[::-1] if header.fortran else header.shape
    data = np.ascontiguousarray(files[:, header.size :][:, : header.data_size])
    arrays = data.view(header.dtype).reshape(len(files), *shape)
    arrays = np.moveaxis(arrays.T, -1, 0) if header.fortran else arrays
    return np.require(arrays, header.dtype.newbyteorder("="), ["C", "A"])


def _check_arrays(arrays: Any, field: Field) -> None:
    for position, array in enumerate(arrays if arrays.dtype == object else arrays[:1]):
        if (array.dtype, array.ndim) != (field.dtype, len(field.shape)):
            found = replace(field, dtype=array.dtype, shape=array.shape)
            message = f"expected {field} as in the first row, found {found}."
            raise BadItem(f"{message} Load them in .map, and give them one type there.", position)


# By the extensions that WebDataset knows.
_PARSERS: dict[str, Parser] = {
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), _numbers),
    **dict.fromkeys(("json", "jsn"), _documents),
    "npy": _arrays,
}
_FIELDS: dict[Parser, Field] = {_text: TEXT, _numbers: INDEX, _documents: OBJECTS}
