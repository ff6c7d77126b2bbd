"""A set of rows as runs of neighbours, which stays small where the rows are a billion tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stoker.arrays import Ints, ranges


@dataclass(frozen=True)
class Runs:
    """The rows of `range(start, stop)` for each pair. Runs ascend, with gaps between them."""

    starts: Ints
    stops: Ints

    @staticmethod
    def covering(starts: Ints, stops: Ints) -> "Runs":
        """The union of ranges, which may be empty, overlap, and come in any order."""
        filled = starts < stops
        starts, stops = np.sort(starts[filled]), np.sort(stops[filled])
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return Runs(np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:]))

    @staticmethod
    def of(rows: Ints) -> "Runs":
        rows = np.sort(rows)
        gaps = np.flatnonzero(np.diff(rows) > 1)
        return Runs(np.append(rows[:1], rows[gaps + 1]), np.append(rows[gaps], rows[-1:]) + 1)

    @staticmethod
    def union(sets: Sequence["Runs"]) -> "Runs":
        starts, stops = [runs.starts for runs in sets], [runs.stops for runs in sets]
        return Runs.covering(np.concatenate(starts), np.concatenate(stops))

    @property
    def count(self) -> int:
        return int((self.stops - self.starts).sum())

    def rows(self) -> Ints:
        return ranges(self.starts, self.stops - self.starts)

    def within(self, start: int, stop: int) -> "Runs":
        """Those of the rows that are in `range(start, stop)`, counted from `start`."""
        near = slice(np.searchsorted(self.stops, start), np.searchsorted(self.starts, stop))
        starts, stops = self.starts[near].clip(start), self.stops[near].clip(max=stop)
        return Runs.covering(starts - start, stops - start)
