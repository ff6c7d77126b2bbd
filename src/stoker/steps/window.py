"""`window`: each row becomes the rows at some offsets from it, never across a segment."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints, offsets_of
from stoker.batch.box import LOOSE, SHAPE, Box, Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, Values, as_array, take
from stoker.errors import log
from stoker.steps.plan import error_at
from stoker.steps.step import Edges, Needs, Reading, Request, Step

_HERE = np.array(0)


class Window(Step):
    def __init__(self, inner: Step, offsets: Mapping[str, Any], edge: str) -> None:
        if edge not in ("drop", "repeat", "zero"):
            raise ValueError(f"edge must be 'drop', 'repeat' or 'zero', not {edge!r}")
        self.inputs, self._edge = (inner,), edge
        self._offsets = {name: _parse(name, given) for name, given in offsets.items()}
        self._masks = {} if edge == "drop" else {f"{name}_mask": name for name in offsets}
        fields = {}
        for name, steps in self._offsets.items():
            field = inner.schema.field(name)
            fields[name] = replace(
                field,
                shape=(*steps.shape, *field.shape),
                kind="array" if field.kind == "image" else field.kind,
            )
        for mask, name in self._masks.items():
            if mask in inner.schema.fields:
                raise ValueError(f"the mask of {name!r} would replace {mask!r}: rename that first")
            fields[mask] = Field(np.dtype(bool), self._offsets[name].shape)

        reach = np.concatenate([[0], *(steps.ravel() for steps in self._offsets.values())])
        self._before, after = (int(-reach.min()), int(reach.max())) if edge == "drop" else (0, 0)
        self._bounds = np.unique(inner.edges("segments"))
        lengths = np.diff(self._bounds)
        self._starts = offsets_of(np.maximum(lengths - self._before - after, 0))
        self._check_lengths(lengths, self._before + after + 1)
        self.schema = inner.schema.changing(fields, length=int(self._starts[-1]), overlaps=True)

    def read(self, request: Request) -> Reading:
        segments = np.searchsorted(self._starts, request.rows, "right") - 1
        low, high = self._bounds[segments, None], self._bounds[segments + 1, None] - 1
        rows = request.rows - self._starts[segments] + low[:, 0] + self._before
        request = request.at(rows)
        wanted = {name: box for name, box in request.wanted.items() if name not in self._masks}
        asked = {name: self._pushed(name, box) for name, box in wanted.items()}
        # The user's code must make all fields of a row together. Else each is read by itself.
        together = self.inputs[0].schema.python
        teams = [list(asked)] if together and asked else [[name] for name in asked]
        unions = [
            np.unique(np.concatenate([asked[name][0].ravel() for name in team]))
            if together
            else asked[team[0]][0].ravel()
            for team in teams
        ]
        parts = [
            self._request(request, {name: asked[name][1] for name in team}, union, low, high)
            for team, union in zip(teams, unions, strict=True)
        ]
        batches = yield Needs([(self.inputs[0], part) for part in parts])

        def real(steps: Ints) -> Array:
            places = rows[:, None] + steps.ravel()
            return np.reshape((low <= places) & (places <= high), (len(rows), *steps.shape))

        batch: Batch = {}
        for team, union, part, found in zip(teams, unions, parts, batches, strict=True):
            for name in team:
                (steps, pushed, rest), values = asked[name], found[name]
                if together:
                    places = np.arange(len(rows))[:, None] * len(union) + np.searchsorted(
                        union, steps.ravel()
                    )
                    values = take(values, places.ravel())
                if pushed is SHAPE:
                    values = wanted[name].cut_shapes(self._shapes(name, as_array(values)))
                elif steps.ndim and part.wanted[name].span is None:
                    values = as_array(values)
                    values = values.reshape(len(rows), len(steps), *values.shape[1:])
                if self._edge == "zero" and pushed is not SHAPE and not (kept := real(steps)).all():
                    values = _zeroed(as_array(values), ~kept)
                batch[name] = values if rest is None else rest.cut(values)
        for mask in request.wanted.keys() & self._masks.keys():
            batch[mask] = request.wanted[mask].cut(real(self._offsets[self._masks[mask]]))
        return batch

    def recipe(self) -> object:
        return self._offsets, self._edge

    def edges(self, kind: Edges) -> Ints:
        if kind == "segments":
            return self._starts
        chunks = self.inputs[0].edges(kind)[:-1]
        segments = (
            np.minimum(np.searchsorted(self._bounds, chunks, "right"), len(self._bounds) - 1) - 1
        )
        inside = np.maximum(chunks - self._bounds[segments] - self._before, 0)
        starts = np.minimum(self._starts[segments] + inside, self._starts[segments + 1])
        return np.union1d(starts, [0, self.schema.length])

    def _pushed(self, name: str, box: Box) -> tuple[Ints, Box, Box | None]:
        """The offsets to read, the box for each of their rows, and a box still to be cut."""
        steps = self._offsets.get(name, _HERE)
        if box.form == "shape":
            return _HERE, SHAPE, None
        if box.form == "encoded" and name in self._offsets:
            box = replace(box, form="loose")
        if not steps.ndim:
            return steps, box, None
        if box.axes[:1] not in ((), (None,)):
            return steps, replace(LOOSE, form=box.form), box
        origins = None if box.origins is None else box.origins[:, 1:]
        return steps, replace(box, axes=box.axes[1:], origins=origins, batch_axis=0), None

    def _request(
        self, request: Request, wanted: Wanted, steps: Ints, low: Ints, high: Ints
    ) -> Request:
        rows, spans = request.rows, self.inputs[0].schema.spans
        streak = len(steps) > 1 and wanted.keys() <= spans and (np.diff(steps) == 1).all()
        if (
            streak
            and len(rows)
            and ((low[:, 0] <= rows + steps[0]) & (rows + steps[-1] <= high[:, 0])).all()
        ):
            fields = self.inputs[0].schema.fields
            if not any(None in box.shape(fields[name].shape) for name, box in wanted.items()):
                spanning = {name: replace(box, span=len(steps)) for name, box in wanted.items()}
                return request.of(spanning).at(rows + steps[0])
        spread = request.of(wanted).part(np.repeat(np.arange(len(rows)), len(steps)))
        places = np.clip(rows[:, None] + steps, low, high)
        return spread.at(places.ravel()).keyed((places - rows[:, None]).ravel())

    def _shapes(self, name: str, shapes: Array) -> Ints:
        sizes = self._offsets.get(name, _HERE).shape
        return ints(np.hstack([np.tile(ints(sizes), (len(shapes), 1)), shapes]))

    def _check_lengths(self, lengths: Ints, needed: int) -> None:
        short = int((lengths < needed).sum())
        if short and short == len(lengths):
            longest = Request(self._bounds[[lengths.argmax()]], {}, probe=True)
            message = (
                f"the window spans {needed:,} rows, but this segment, the longest, has "
                f"{lengths.max():,}. Use fewer offsets, or edge='repeat' or edge='zero'."
            )
            raise error_at(self.inputs[0], longest, 0, next(iter(self._offsets)), message)
        if short:
            log.warning(
                "%d of %d segments are shorter than the window of %d rows, and give none. "
                "edge='repeat' or edge='zero' would keep them.",
                *(short, len(lengths), needed),
            )


def _parse(name: str, given: Any) -> Ints:
    if np.ndim(given) == 0:
        return np.array(operator.index(given))
    if not len(given):
        raise ValueError(f"the window of {name!r} has no offsets")
    return ints([operator.index(offset) for offset in given])


def _zeroed(values: Array, outside: Array) -> Values:
    if values.dtype == object:
        for place in np.argwhere(outside).tolist():
            item = values[*place]
            values[*place] = (
                np.zeros_like(item)
                if isinstance(item, np.ndarray)
                else item[:0]
                if isinstance(item, str | bytes | list)
                else None
            )
    else:
        values[outside] = np.zeros((), values.dtype)
    return values
