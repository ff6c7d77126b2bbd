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
from stoker.batch.values import Values, as_array
from stoker.errors import DataError
from stoker.runtime.notices import log
from stoker.steps.plan import read_field
from stoker.steps.step import Edges, Needs, Reading, Request, Step
from stoker.steps.stored import Stored
from stoker.steps.window import Window


class Subset(Step):
    """Gives the rows `rows` of its input, in that order."""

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

    def parameters(self) -> object:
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
    """Assign rows to parts at random, and return each part's rows in the table's order."""
    length = step.schema.length
    key = keys.key_of("split", operator.index(seed))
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
        _check_windows(step, np.searchsorted(bounds, places, "right"), by)
    return [np.flatnonzero((low <= places) & (places < high)) for low, high in pairwise(bounds)]


def _are_counts(sizes: Sequence[float]) -> bool:
    return all(isinstance(size, int | np.integer) for size in sizes)


def _counts(sizes: Sequence[float], length: int) -> list[int]:
    """The rows in each part, rounded as `torch.utils.data.random_split` does."""
    if len(sizes) and min(sizes) >= 0:
        if _are_counts(sizes) and sum(sizes) == length:
            return [int(size) for size in sizes]
        if math.isclose(sum(sizes), 1):
            counts = [math.floor(length * size) for size in sizes]
            nonzero = [number for number, size in enumerate(sizes) if size]
            for extra in range(length - sum(counts)):
                counts[nonzero[extra % len(nonzero)]] += 1
            return counts
    raise ValueError(
        f"sizes must be fractions that sum to 1 or counts that sum to {length}: {sizes}"
    )


def _labels(step: Step, by: str) -> Ints:
    """Numbers for the values of a field, in order of appearance, so that paths do not matter."""
    if step.schema.field(by).shape not in ((), (1,)):
        raise DataError("a split needs one value a row here. Choose another field.", field=by)
    if by in ("_segment", "_file", "_stem") and all(
        _keeps_hidden_field(part, by) for part in step.walk()
    ):
        edges = np.unique(step.edges("segments"))
        return np.repeat(_number_values(read_field(step, by, edges[:-1])), np.diff(edges))
    return _number_values(read_field(step, by))


def _keeps_hidden_field(step: Step, name: str) -> bool:
    """Whether a hidden field is still the one that names a segment, for which one row then tells.

    Tar shards have a `_stem` of their own, and a step can make a field of any name.
    """
    stored = isinstance(step, Stored) and name in step.source.fields
    return name in step.schema.hidden and not stored


def _check_windows(step: Step, parts: Ints, by: str) -> None:
    """Warn if a split cuts a segment, where windows on both sides have rows in common."""
    if any(isinstance(part, Window) for part in step.walk()):
        if cuts := len(np.setdiff1d(np.flatnonzero(np.diff(parts)) + 1, step.edges("segments"))):
            log.warning(
                "%r varies inside segments, so at %d places windows in different parts of the "
                "split overlap, and leak. Split before .window, or pass by='_segment'.",
                by,
                cuts,
            )


def _number_values(values: Values) -> Ints:
    """Equal values get the same number, and so do all NaNs."""
    seen: dict[object, int] = {}
    items = as_array(values).ravel().tolist()
    numbers = (seen.setdefault(item if item == item else None, len(seen)) for item in items)
    return np.fromiter(numbers, np.int64, len(items))


def _bounds(sizes: Sequence[float], rows: Ints, by: str) -> Ints:
    """Cuts between shuffled values, given their numbers of rows, nearest to the wanted sizes."""
    ends = offsets_of(rows)
    if _are_counts(sizes) and sum(sizes) == len(rows) != 1:
        return offsets_of(_counts(sizes, len(rows)))
    needed = offsets_of([size > 0 for size in sizes])
    if needed[-1] > len(rows):
        message = f"its {len(rows)} distinct values cannot fill {needed[-1]} parts."
        raise DataError(f"{message} Split by a field with more values.", field=by)
    bounds = [0]
    for number, goal in enumerate(offsets_of(_counts(sizes, int(ends[-1])))[1:]):
        least = bounds[-1] + (sizes[number] > 0)
        most = len(rows) - (needed[-1] - needed[number + 1])
        nearest = min(max(int(np.abs(ends - goal).argmin()), least), most)
        bounds.append(nearest if sizes[number] > 0 else bounds[-1])
    return np.array(bounds)
