"""`mix`: the rows of several tables, interleaved in given proportions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arrays import Ints, ints, offsets_of
from stoker.batch import keys
from stoker.batch.box import Wanted
from stoker.batch.field import INDEX, Field
from stoker.errors import DataError
from stoker.query.proportions import Proportions
from stoker.query.runs import Runs
from stoker.query.step import Edges, Needs, Reading, Request, Schema, Step
from stoker.runtime.notices import notice
from stoker.steps.align import aligned
from stoker.steps.concat import Concat
from stoker.steps.mix.fusing import NOT_FUSED, fused

SOURCE = "_source"


class Mix(Step):
    """Computes which row of which table stands at each position. It stores nothing for a row.

    `names` are the keys of the sources, if they came as a dict.
    """

    is_rowwise = passes_boxes_on = True

    def __init__(
        self,
        steps: Sequence[Step],
        proportions: Proportions,
        rows: int | None,
        seed: int,
        names: list[Any] | None,
    ) -> None:
        steps = aligned(steps)
        self.inputs, self._proportions, self._seed = (Concat(steps),), proportions, seed
        self._fused = fused(steps)
        self._sizes = ints([step.schema.length for step in steps])
        self._starts = offsets_of(self._sizes)
        self._labels = names or list(range(len(steps)))
        self._keys = keys.derive(keys.key_of("mix", seed), np.arange(len(steps)))
        if len(empty := np.flatnonzero((self._sizes == 0) & (proportions.weights > 0))):
            raise DataError(f"source {self._labels[empty[0]]!r} has no rows. Give it the weight 0.")
        length = proportions.length_to_cover(self._sizes) if rows is None else rows
        self._counts = proportions.counts(length)
        self.schema = replace(mixed_schema(self.inputs[0].schema, names), length=length)
        left_out = [
            f"{size - count:,} of the {size:,} rows of source {label!r} ({1 - count / size:.0%})"
            for label, size, count, weight in self._by_source()
            if count < size and weight
        ]
        if left_out:
            notice(
                f"With rows={length:,}, the mixture leaves out {', '.join(left_out)}. They are "
                "the same in every epoch. Pass more rows, or another seed for other ones."
            )

    def read(self, request: Request) -> Reading:
        sources, rows = self._locate(request.rows)
        wanted = {name: box for name, box in request.wanted.items() if name != SOURCE}
        inner = (
            self._fused if self._fused and wanted.keys().isdisjoint(NOT_FUSED) else self.inputs[0]
        )
        [batch] = yield Needs([(inner, request.at(rows).of(wanted))])
        if SOURCE in request.wanted:
            batch[SOURCE] = request.wanted[SOURCE].cut(sources)
        return batch

    def describe(self, wanted: Wanted) -> str:
        return "mix"

    def describe_passes(self) -> list[str]:
        return [
            f"source {label!r}: {weight:.1%} of the mixture, {count / max(size, 1):.2f} passes "
            f"over its {size:,} rows"
            for label, size, count, weight in self._by_source()
        ]

    def close(self) -> None:
        super().close()
        if self._fused is not None:
            self._fused.close()

    def parameters(self) -> object:
        return self._proportions.weights.tolist(), self.schema.length, self._seed

    def edges(self, kind: Edges) -> Ints:
        if kind == "segments":
            raise ValueError("a mixture's rows are in no order: use .window on each of its sources")
        return np.array([0, self.schema.length])

    def rows_behind(self, rows: Runs) -> list[Runs]:
        return [Runs.of(self._locate(rows.rows())[1])]

    def _locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return each position's source, and its row among the chained sources."""
        sources, before = self._proportions.locate(positions)
        sizes = self._sizes[sources]
        passes, in_pass = np.divmod(before, sizes)
        rows = keys.permute(keys.derive(self._keys[sources], passes), sizes, in_pass)
        return sources, self._starts[sources] + rows

    def _by_source(self) -> list[tuple[Any, int, int, float]]:
        columns = (self._sizes, self._counts, self._proportions.weights)
        return list(zip(self._labels, *(column.tolist() for column in columns), strict=True))


def mixed_schema(chained: Schema, names: list[Any] | None) -> Schema:
    """Return the schema of the chained sources, with the hidden field that tells them apart."""
    if SOURCE in chained.visible:
        raise DataError("the mixture makes this field itself. Rename yours.", field=SOURCE)
    source: Field = replace(INDEX, names=names, is_label=True)
    fields, hidden = chained.fields | {SOURCE: source}, chained.hidden | {SOURCE}
    return chained.next(fields=fields, hidden=hidden, spans=frozenset())
