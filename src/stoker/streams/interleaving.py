"""Interleaves the rows of several streams, each of which starts again when it has run out."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import count

import numpy as np

from stoker.arrays import groups, ints
from stoker.query.proportions import Proportions
from stoker.runtime.notices import notice
from stoker.steps.mix.step import SOURCE
from stoker.streams.rows import StreamRows, joined

_ROWS_AT_ONCE = 1024


class _Cursor:
    """Hands out the rows of one source, pass after pass."""

    def __init__(self, one_pass: Callable[[int], Iterator[StreamRows]]) -> None:
        self.size: int | None = None  # the rows of its first pass, once that has ended
        self._blocks, self._waiting = self._passes(one_pass), list[StreamRows]()

    def look_past(self, rows: int) -> None:
        """Read more than `rows`, so that `size` is known by the time the last row is taken."""
        while sum(map(len, self._waiting)) <= rows:
            self._waiting.append(next(self._blocks))

    def take(self, rows: int) -> list[StreamRows]:
        taken = []
        while len(self._waiting[0]) <= rows:
            taken.append(self._waiting.pop(0))
            rows -= len(taken[-1])
        first = self._waiting[0]
        self._waiting[0] = first[rows:]
        return [*taken, first[:rows]] if rows else taken

    def close(self) -> None:
        self._blocks.close()

    def _passes(
        self, one_pass: Callable[[int], Iterator[StreamRows]]
    ) -> Generator[StreamRows, None, None]:
        for number in count():
            size = 0
            for block in one_pass(number):
                size += len(block)
                yield block
            self.size = self.size or size


def interleaved(
    one_pass: Callable[[int, int], Iterator[StreamRows]], proportions: Proportions, rows: int | None
) -> Iterator[StreamRows]:
    """Yield `rows` rows, or as many as it takes for each source to end once.

    `one_pass(source, number)` gives the rows of a pass, of which there must be some.
    """
    cursors = {
        int(n): _Cursor(partial(one_pass, int(n))) for n in np.flatnonzero(proportions.weights)
    }
    start, stop = 0, rows
    try:
        while stop is None or start < stop:
            end = start + _ROWS_AT_ONCE
            end = end if stop is None else min(end, stop)
            sources, _ = proportions.locate(np.arange(start, end))
            for source, positions in groups(sources):
                cursors[source].look_past(len(positions))
            if stop is None and all(cursor.size for cursor in cursors.values()):
                sizes = [n in cursors and cursors[n].size for n in range(len(proportions.weights))]
                stop = proportions.length_to_cover(ints(sizes))  # type: ignore[arg-type]
                continue
            blocks = []
            for source, positions in groups(sources):
                blocks += cursors[source].take(len(positions))
            block = joined(blocks).take(np.argsort(np.argsort(sources, kind="stable")))
            yield StreamRows(block.batch | {SOURCE: sources}, block.keys)
            start += len(sources)
        counts = proportions.counts(start)
        if short := [n for n, cursor in cursors.items() if (cursor.size or np.inf) > counts[n]]:
            taken = ", ".join(f"{counts[n]:,} rows of source {n}" for n in short)
            notice(f"The mixture ended at its rows=, after only the first {taken}.")
    finally:
        # A cursor and its generator refer to each other, and would keep their workers running.
        for cursor in cursors.values():
            cursor.close()
