"""`subset`: some rows of a table."""

from dataclasses import replace

import numpy as np

from stoker.arrays import Array, Ints
from stoker.batch.box import Wanted
from stoker.query.runs import Runs
from stoker.query.step import Edges, Needs, Reading, Request, Step


class Subset(Step):
    """Gives the rows `rows` of its input, in that order."""

    is_rowwise = passes_boxes_on = True

    def __init__(self, inner: Step, rows: Ints | range) -> None:
        self.inputs, self.rows = (inner,), rows
        # It keeps its input's depth, so that where it stands among the steps changes no draw.
        self.schema = replace(inner.schema, length=len(rows))

    def read(self, request: Request) -> Reading:
        [batch] = yield Needs([(self.inputs[0], request.at(self._locate(request.rows)))])
        return batch

    def describe(self, wanted: Wanted) -> str:
        return ""

    def parameters(self) -> object:
        return self.rows

    def takes_many_batches(self) -> bool:
        return True

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        return self.inputs[0].scaling(name)

    def edges(self, kind: Edges) -> Ints:
        inner, rows = self.inputs[0].edges(kind), self.rows
        if isinstance(rows, range) and rows.step == 1:
            return np.unique(np.clip(inner - rows.start, 0, len(rows)))
        breaks = np.diff(np.searchsorted(inner, np.asarray(rows), "right")) != 0
        if kind == "segments":
            breaks |= np.diff(np.asarray(rows)) != 1
        return np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(rows)]])

    def rows_behind(self, rows: Runs) -> list[Runs]:
        if isinstance(self.rows, range) and self.rows.step == 1:
            return [Runs(self._locate(rows.starts), self._locate(rows.stops))]
        return [Runs.of(self._locate(rows.rows()))]

    def _locate(self, rows: Ints) -> Ints:
        chosen = self.rows
        return chosen.start + rows * chosen.step if isinstance(chosen, range) else chosen[rows]
