"""`subset` and `split`: some rows of a table."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from stoker.arrays import Array, Ints, offsets_of
from stoker.batch import keys
from stoker.batch.box import Wanted
from stoker.batch.values import as_array
from stoker.errors import DataError
from stoker.steps.plan import read_field
from stoker.steps.step import Edges, Needs, Reading, Request, Step


class Subset(Step):
    def __init__(self, inner: Step, rows: Ints | range) -> None:
        self.inputs, self._rows = (inner,), rows
        # It keeps its input's depth, so that where it stands among the steps changes no draw.
        self.schema = replace(inner.schema, length=len(rows))

    def read(self, request: Request) -> Reading:
        own = self._rows
        rows = own.start + request.rows * own.step if isinstance(own, range) else own[request.rows]
        [batch] = yield Needs([(self.inputs[0], request.at(rows))])
        return batch

    def describe(self, wanted: Wanted) -> str:
        return ""

    def recipe(self) -> object:
        return self._rows

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        return self.inputs[0].scaling(name)

    def edges(self, kind: Edges) -> Ints:
        inner, rows = self.inputs[0].edges(kind), self._rows
        if isinstance(rows, range) and rows.step == 1:
            return np.unique(np.clip(inner - rows.start, 0, len(rows)))
        breaks = np.diff(np.searchsorted(inner, np.asarray(rows), "right")) != 0
        if kind == "segments":
            breaks |= np.diff(np.asarray(rows)) != 1
        return np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(rows)]])


def split(step: Step, sizes: Sequence[float], seed: int, by: str | None) -> list[Ints]:
    """The rows of each part, in the table's order."""
    length, key = step.schema.length, keys.key_of("split", operator.index(seed))
    if by is None and step.schema.overlaps:
        raise ValueError(
            "windows and crops share data, so this split would leak from one part to another. "
            "Split before .window or .crop, or pass by=, such as by='_segment'."
        )
    if by is None:
        places = keys.permute(key, length, np.arange(length))
        bounds = offsets_of(_counts(sizes, length))
    else:
        labels = _labels(step, by)
        count = int(labels.max(initial=-1)) + 1
        places = keys.permute(key, count, np.arange(count))[labels]
        bounds = _bounds(sizes, np.bincount(places, minlength=count), by)
    return [np.flatnonzero((low <= places) & (places < high)) for low, high in pairwise(bounds)]


def _counts(sizes: Sequence[float], length: int) -> list[int]:
    """As `torch.utils.data.random_split` rounds."""
    whole = all(isinstance(size, int | np.integer) for size in sizes)
    if len(sizes) and min(sizes) >= 0:
        if whole and sum(sizes) == length:
            return [int(size) for size in sizes]
        if math.isclose(sum(sizes), 1):
            counts = [math.floor(length * size) for size in sizes]
            open_ = [number for number, size in enumerate(sizes) if size]
            for extra in range(length - sum(counts)):
                counts[open_[extra % len(open_)]] += 1
            return counts
    raise ValueError(
        f"sizes must be fractions that sum to 1 or counts that sum to {length}: {sizes}"
    )


def _labels(step: Step, by: str) -> Ints:
    """Numbers for the values of a field, in order of appearance, so that paths do not matter."""
    if step.schema.field(by).shape not in ((), (1,)):
        raise DataError("a split needs one value a row here. Choose another field.", field=by)
    rows, repeats = None, 1
    if by in ("_segment", "_file", "_stem"):
        edges = np.unique(step.edges("segments"))
        rows, repeats = edges[:-1], np.diff(edges)  # type: ignore[assignment]
    seen: dict[object, int] = {}
    values = as_array(read_field(step, by, rows)).ravel().tolist()
    numbers = (
        seen.setdefault(v if v == v else None, len(seen)) for v in values
    )  # NaN is one value
    return np.repeat(np.fromiter(numbers, np.int64, len(values)), repeats)


def _bounds(sizes: Sequence[float], rows: Ints, by: str) -> Ints:
    """Cuts between shuffled values, given their numbers of rows, nearest to the wanted sizes."""
    ends = offsets_of(rows)
    if all(isinstance(size, int | np.integer) for size in sizes) and sum(sizes) == len(rows) != 1:
        return offsets_of(_counts(sizes, len(rows)))
    needed = offsets_of([size > 0 for size in sizes])
    if needed[-1] > len(rows):
        message = f"its {len(rows)} distinct values cannot fill {needed[-1]} parts."
        raise DataError(f"{message} Split by a field with more values.", field=by)
    bounds = [0]
    for number, goal in enumerate(offsets_of(_counts(sizes, int(ends[-1])))[1:]):
        least, most = (
            bounds[-1] + (sizes[number] > 0),
            len(rows) - (needed[-1] - needed[number + 1]),
        )
        nearest = min(max(int(np.abs(ends - goal).argmin()), least), most)
        bounds.append(nearest if sizes[number] > 0 else bounds[-1])
    return np.array(bounds)
