"""The rows of a field for a step that measures them and then cuts boxes out, as `crop` does.

Items are asked for encoded, so that their headers give the sizes and only the boxes are decoded.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch.box import LOOSE, Box
from stoker.batch.values import (
    Blobs,
    Values,
    as_array,
    merge,
    objects,
    stacked_if_alike,
    take,
)
from stoker.media.encoded import EncodedItems
from stoker.query import plan
from stoker.query.shapes import UNEVEN_WINDOW
from stoker.query.step import Request, Step
from stoker.steps.decode.encoded_fields import ENCODED
from stoker.steps.decode.step import Decode, decodes_of, locating


def decoder_of(step: Step, name: str) -> Decode | None:
    """Return a step that can decode all rows of a field, if they can be had encoded."""
    field = step.schema.fields[name]
    decodes = decodes_of(step, name) if field.kind == "item" else []
    if len({each.medium for each in decodes}) != 1 or any(each.clip_axes for each in decodes):
        return None
    # A cache holds decoded rows, and had better be asked for the boxes.
    before = {inner for each in decodes for inner in each.walk()}
    is_cached = any(each.is_sealed for each in step.walk() if each not in before)
    is_alike = all(each.schema.fields[each.name] == field for each in decodes)
    return decodes[0] if is_alike and not is_cached else None


class WholeRows:
    """What `step` has given for the field `name` when asked for `box_for` it."""

    def __init__(self, step: Step, name: str, values: Values, request: Request) -> None:
        self._step, self._name, self._request = step, name, request
        self._arrays: dict[int, Array] = {}  # the rows that are decoded
        decoder = decoder_of(step, name)
        if not decoder and isinstance(values, np.ndarray) and values.dtype != object:
            self._arrays = dict(enumerate(values))
        elif not (decoder and isinstance(values, Blobs)):
            self._arrays = {
                position: self._as_array(row, position)
                for position, row in enumerate(as_array(values))
                if not decoder or _is_decoded(row)
            }
        self._encoded = np.flatnonzero(~self._are_decoded(np.arange(len(values))))
        if decoder and len(self._encoded):
            self._values = take(values, self._encoded) if self._arrays else values
            with self._locating():
                self._items = EncodedItems.of(self._values)
                self._batch = decoder.open_batch(self._items, request)

    @staticmethod
    def box_for(step: Step, name: str) -> Box:
        return ENCODED if decoder_of(step, name) else LOOSE

    def shapes(self) -> Ints:
        axes = len(self._step.schema.fields[self._name].shape)
        shapes = np.zeros((len(self._request.rows), axes), np.int64)
        if len(self._encoded):
            with self._locating():
                shapes[self._encoded] = self._batch.shapes()
        if self._arrays:
            shapes[list(self._arrays)] = [array.shape for array in self._arrays.values()]
        return shapes

    def keys(self) -> dict[int, bytes]:
        """Return, by position, a key for the content of each row that came encoded."""
        if not len(self._encoded):
            return {}
        keys = self._items.keys(self._items.versions())
        return dict(zip(self._encoded.tolist(), map(np.ndarray.tobytes, keys), strict=True))

    def whole(self, positions: Ints) -> list[Array]:
        """Return all of some rows. Later boxes are cut from these."""
        if len(missing := positions[~self._are_decoded(positions)]):
            decoded = as_array(self._decode(missing, LOOSE))
            self._arrays |= dict(zip(missing.tolist(), decoded, strict=True))
        return [self._arrays[position] for position in positions.tolist()]

    def fill(self, positions: Ints, size: Ints) -> None:
        """Add zeros to the end of some rows, until their last axes have at least `size`."""
        for position, row in zip(positions.tolist(), self.whole(positions), strict=True):
            self._arrays[position] = filled(row, size)

    def cut(self, positions: Ints, box: Box) -> Values:
        """Return a box of the row at each of the positions."""
        are_decoded = self._are_decoded(positions)
        pieces, places = [], []
        if len(picks := np.flatnonzero(are_decoded)):
            pieces.append(box.for_rows(picks).cut(objects(self.whole(positions[picks]))))
            places.append(picks)
        if len(picks := np.flatnonzero(~are_decoded)):
            pieces.append(self._decode(positions[picks], box.for_rows(picks)))
            places.append(picks)
        return merge(pieces, places)

    def _are_decoded(self, positions: Ints) -> Array:
        if len(self._arrays) in (0, len(self._request.rows)):
            return np.full(len(positions), bool(self._arrays))
        return np.isin(positions, ints(list(self._arrays)))

    def _decode(self, positions: Ints, box: Box) -> Values:
        with self._locating():
            return self._batch.read(np.searchsorted(self._encoded, positions), box)

    @contextmanager
    def _locating(self) -> Iterator[None]:
        with locating(self._step, self._name, self._request, self._values, self._encoded):
            yield

    def _as_array(self, row: Array, position: int) -> Array:
        """A window of ragged rows is an array of arrays, which must have one shape."""
        array = np.asarray(row)
        axes = len(self._step.schema.fields[self._name].shape)
        if array.dtype == object and array.ndim < axes:
            array = stacked_if_alike(array)
            if array.ndim < axes:
                raise plan.error_at(self._step, self._request, position, self._name, UNEVEN_WINDOW)
        return array


def filled(row: Array, size: Ints) -> Array:
    """Return a row with zeros at the end of those of its last axes that are shorter than `size`."""
    lacking = np.maximum(size - row.shape[-len(size) :], 0).tolist()
    return np.pad(row, [(0, 0)] * (row.ndim - len(size)) + [(0, count) for count in lacking])


def _is_decoded(row: object) -> bool:
    """Unlike in `is_decoded`, two axes of bytes are no window of files: `decoder_of` has none."""
    return isinstance(row, np.ndarray) and (row.ndim > 1 or row.dtype.kind in "fi")
