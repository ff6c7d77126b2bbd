"""Decides which tokens of which documents each packed row holds, from their lengths alone.

Saved loader states depend on the results, so they must never change.
"""

from typing import NamedTuple

import numpy as np

from stoker import kernels
from stoker.arrays import Ints, offsets_of, ranges


class Pieces(NamedTuple):
    """The contents of some rows. Each has `counts[row]` pieces, which lie end to end here."""

    counts: Ints
    documents: Ints
    starts: Ints  # within the document
    sizes: Ints


class WholeDocuments:
    """Packs by best fit, longest first. Rows come in the order of their first documents."""

    def __init__(self, lengths: Ints, length: int) -> None:
        self.lengths, self.length = lengths, length
        longest_first = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        rows, after = np.empty_like(longest_first), np.empty_like(longest_first)
        tree, first = np.zeros(2 << length.bit_length(), np.int64), np.full(length + 1, -1)
        count = kernels.text.packing.best_fit(
            lengths[longest_first], length, tree, first, after, rows
        )
        earliest = np.full(count, len(lengths))
        np.minimum.at(earliest, rows, longest_first)
        self._documents = longest_first[np.lexsort((longest_first, earliest[rows]))]
        self._offsets = offsets_of(np.bincount(rows, minlength=count)[np.argsort(earliest)])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def pieces(self, rows: Ints) -> Pieces:
        counts = self._offsets[rows + 1] - self._offsets[rows]
        documents = self._documents[ranges(self._offsets[rows], counts)]
        return Pieces(counts, documents, np.zeros_like(documents), self.lengths[documents])


class CutDocuments:
    """Joins the documents in their order, and cuts them every `length` tokens after `skipped`."""

    def __init__(self, lengths: Ints, length: int, skipped: int = 0) -> None:
        self.lengths, self.length = lengths, length
        self._documents = np.flatnonzero(lengths)
        self._offsets = offsets_of(lengths[self._documents]) - skipped

    def __len__(self) -> int:
        return -(-int(self._offsets[-1]) // self.length)

    def pieces(self, rows: Ints) -> Pieces:
        offsets, low = self._offsets, rows * self.length
        high = np.minimum(low + self.length, offsets[-1])
        first = np.searchsorted(offsets, low, "right") - 1
        counts = np.searchsorted(offsets, high) - first
        numbers = ranges(first, counts)
        starts = np.maximum(offsets[numbers], np.repeat(low, counts))
        stops = np.minimum(offsets[numbers + 1], np.repeat(high, counts))
        return Pieces(counts, self._documents[numbers], starts - offsets[numbers], stops - starts)


Placement = WholeDocuments | CutDocuments
