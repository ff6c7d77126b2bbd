"""Decides which tokens of which documents each packed row holds, from their lengths alone.

Saved loader states depend on the results, so they must never change. A corpus has 10**8 documents
and more, so nothing here sorts them or makes an int64 for each, except for the offsets of tokens.
"""

from typing import NamedTuple

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, histogram, ints, narrow_type, offsets_of, ranges, sections_of
from stoker.storage import shared_arrays

_ABOUT = "The places of packed documents"


class Pieces(NamedTuple):
    """The contents of some rows. Each has `counts[row]` pieces, which lie end to end here."""

    counts: Ints
    documents: Ints
    starts: Ints  # within the document
    sizes: Ints


class WholeDocuments:
    """Packs by best fit, longest first. Rows come in the order of their first documents.

    With a `key`, the result is shared through the cache folder.
    """

    def __init__(self, lengths: Array, length: int, key: str | None = None) -> None:
        self.lengths, self.length = lengths, length
        self._documents, self._offsets = shared_arrays.get(key, _ABOUT, self._fit)

    def _fit(self) -> list[Array]:
        length, dtype = self.length, narrow_type(len(self.lengths))
        counts = histogram(self.lengths, int(self.lengths.max(initial=0)) + 1)
        rows, after = (np.empty(int(counts[1:].sum()), dtype) for _ in range(2))
        tree, first = np.zeros(2 << length.bit_length(), np.int64), np.full(length + 1, -1)
        count = kernels.text.packing.best_fit(counts, length, tree, first, after, rows)
        (numbers := after[:count]).fill(-1)
        cursors = np.tile(offsets_of(counts[::-1])[-2::-1], (2, 1))
        offsets, documents = np.zeros(count + 2, dtype), np.empty_like(rows)
        kernels.text.packing.list_by_row(self.lengths, cursors, rows, numbers, offsets, documents)
        return [documents, offsets[:-1]]

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def pieces(self, rows: Ints) -> Pieces:
        starts = ints(self._offsets[rows])
        counts = self._offsets[rows + 1] - starts
        documents = ints(self._documents[ranges(starts, counts)])
        return Pieces(counts, documents, np.zeros_like(documents), ints(self.lengths[documents]))


class CutDocuments:
    """Joins the documents in their order, and cuts them every `length` tokens after `skipped`."""

    def __init__(
        self, lengths: Array, length: int, key: str | None = None, skipped: int = 0
    ) -> None:
        self.lengths, self.length = lengths, length
        [self._offsets] = shared_arrays.get(key, _ABOUT, lambda: [_offsets_from(-skipped, lengths)])

    def __len__(self) -> int:
        return -(-int(self._offsets[-1]) // self.length)

    def pieces(self, rows: Ints) -> Pieces:
        offsets, low = self._offsets, rows * self.length
        high = np.minimum(low + self.length, offsets[-1])
        first = np.searchsorted(offsets, low, "right") - 1
        counts = np.searchsorted(offsets, high) - first
        documents, owners = ranges(first, counts), np.repeat(np.arange(len(rows)), counts)
        has_tokens = self.lengths[documents] > 0
        documents, owners = documents[has_tokens], owners[has_tokens]
        starts = np.maximum(offsets[documents], low[owners])
        stops = np.minimum(offsets[documents + 1], high[owners])
        counts = ints(np.bincount(owners, minlength=len(rows)))
        return Pieces(counts, documents, starts - offsets[documents], stops - starts)


def _offsets_from(start: int, lengths: Array) -> Ints:
    offsets, at = np.full(len(lengths) + 1, start), 0
    for section in sections_of(lengths):
        offsets[at + 1 :][: len(section)] = offsets[at] + np.cumsum(section)
        at += len(section)
    return offsets


Placement = WholeDocuments | CutDocuments
