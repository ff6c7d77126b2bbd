"""Gathers rows from a column that lies in memory in many chunks, with no Python for each chunk."""

from collections.abc import Sequence

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, offsets_of
from stoker.batch import buffers
from stoker.batch.values import Ragged, Values, take


class BadOffsets(Exception):
    """The offsets of a ragged column go backwards, or beyond its values."""


class ChunkedValues:
    """The chunks of one column, end to end. It holds their addresses, and so cannot be pickled.

    The offsets of a `Ragged` chunk may be int32 too, so that Arrow's need no copy.
    """

    def __init__(self, chunks: Sequence[Values]) -> None:
        first = chunks[0]
        self._sizes = ints([len(chunk) for chunk in chunks])
        self._edges = offsets_of(self._sizes)
        self._form = type(first) if isinstance(first, Ragged) else None
        self._arrays = [_outer_array(chunk) for chunk in chunks]
        self._bases = ints([address(array) for array in self._arrays])
        inner = [chunk.values for chunk in chunks if isinstance(chunk, Ragged)]
        self._inner = ChunkedValues(inner) if inner else None

    @property
    def is_ragged(self) -> bool:
        return self._form is Ragged

    @staticmethod
    def of(chunks: Sequence[Values]) -> "ChunkedValues | None":
        """Return None unless all chunks have one form, and hold no Python objects."""
        forms = set(map(_form_of, chunks))
        return ChunkedValues(chunks) if len(forms) == 1 and None not in forms else None

    def take(self, rows: Ints) -> Values:
        """Return a copy of the given rows, which must be in range."""
        if self._inner is None and len(self._arrays) == 1:
            return take(self._arrays[0], rows)
        numbers = np.searchsorted(self._edges, rows, "right") - 1
        return self._take_ranges(numbers, rows - self._edges[numbers], np.ones_like(rows))

    def lengths(self, rows: Ints) -> Ints:
        """Return the lengths of some rows of ragged chunks, from the offsets alone."""
        numbers = np.searchsorted(self._edges, rows, "right") - 1
        bounds = ints(self._gather(numbers, rows - self._edges[numbers], np.full_like(rows, 2)))
        if ((lengths := bounds[1::2] - bounds[::2]) < 0).any():
            raise BadOffsets
        return lengths

    def _take_ranges(self, numbers: Ints, starts: Ints, lengths: Ints) -> Values:
        """Concatenate `lengths` rows from `starts` in each of the chunks `numbers`."""
        if self._inner is None or self._form is None:
            return self._gather(numbers, starts, lengths)
        width = self._arrays[0].itemsize
        sources = self._bases[numbers] + starts * width
        lows, highs = np.empty((2, len(numbers)), np.int64)
        offsets = buffers.empty((int(lengths.sum()) + 1,), lows.dtype)
        ascend = kernels.io.copy.join_offsets(sources, ints(lengths), width, lows, highs, offsets)
        # The offsets may be straight from a file, and the copy checks no bounds.
        if not ascend or ((lows < 0) | (highs > self._inner._sizes[numbers])).any():
            raise BadOffsets
        items = self._inner._take_ranges(numbers, lows, highs - lows)
        return self._form(items, offsets)

    def _gather(self, numbers: Ints, starts: Ints, lengths: Ints) -> Array:
        first, offsets = self._arrays[0], offsets_of(lengths)
        out = buffers.empty((int(offsets[-1]), *first.shape[1:]), first.dtype)
        size = out[:1].nbytes
        sources, targets = self._bases[numbers] + starts * size, address(out) + offsets[:-1] * size
        kernels.io.copy.copy_ranges(sources, lengths * size, targets)
        return out


def _outer_array(chunk: Values) -> Array:
    return chunk.offsets if isinstance(chunk, Ragged) else chunk


def _form_of(chunk: Values) -> tuple[object, ...] | None:
    array = _outer_array(chunk)
    inner = _form_of(chunk.values) if isinstance(chunk, Ragged) else ()
    if inner is None or array.dtype.hasobject or not array.flags.c_contiguous:
        return None
    return type(chunk), array.dtype, array.shape[1:], inner
