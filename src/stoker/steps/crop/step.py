"""`crop`: one box over the last axes of some fields, at random or on a grid."""

import operator
from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np

from stoker.arrays import Array, Ints, ints, offsets_of, slices
from stoker.batch import keys
from stoker.batch.box import LOOSE, SHAPE, Axis, Box
from stoker.batch.field import Field
from stoker.batch.values import Batch, Values, as_array, merge, no_rows, objects
from stoker.errors import DataError
from stoker.query import plan
from stoker.query.runs import Runs
from stoker.query.shapes import decoded, fit
from stoker.query.step import Edges, Needs, Reading, Request, Step
from stoker.steps.crop.foreground import Foreground
from stoker.steps.decode.whole_rows import WholeRows, decoder_of, filled

_MASKS_AT_ONCE = 4

# Gives the batch, the origins, and the fields from whose crops the wanted box is still to be cut.
_Cropping = Generator[Needs, list[Batch], tuple[Batch, Ints, set[str]]]


class Crop(Step):
    """Turns each row into several crops, and asks its input for only the boxes that they cover.

    A row's *extents* are the sizes of its cropped axes, and a crop's *origin* is its first corner.
    """

    def __init__(
        self,
        inner: Step,
        names: Sequence[str],
        size: Sequence[int],
        count: int,
        stride: Sequence[int] | int | None,
        edge: str = "raise",
        around: str | None = None,
        share: float = 1.0,
    ) -> None:
        self.inputs = (inner,)
        self._names = list(names)
        self._fills, self._around, self._share = edge == "zero", around, float(share)
        if around is not None and inner.schema.field(str(around)).dtype.kind not in "biuf":
            raise DataError("around= takes a mask of numbers or booleans.", field=around)
        self._measured = list(dict.fromkeys([*names, *([] if around is None else [around])]))
        self._foreground = Foreground(len(size))
        self._count = operator.index(count)
        self._size = ints([operator.index(n) for n in size])
        self._stride = None if stride is None else ints(np.broadcast_to(stride, len(size)))
        strides = () if self._stride is None else self._stride
        if not names or not len(size) or min(count, *size, *strides) < 1:
            raise ValueError("crop needs fields, and a size, count and stride that are positive")
        if stride is not None and count != 1:
            raise ValueError("pass count= for random crops or stride= for a grid, not both")
        if edge not in ("raise", "zero"):
            raise ValueError(f"edge must be 'raise' or 'zero', not {edge!r}")
        if not 0 <= share <= 1 or (around is None and share != 1):
            raise ValueError("share= is from 0 to 1, and is that of the crops around= a field")
        if around is not None and stride is not None:
            raise ValueError("pass around= for random crops or stride= for a grid, not both")
        old = {name: inner.schema.field(name) for name in self._measured}
        cropped = {name: self._cropped(name, field) for name, field in old.items()}
        fields = {"_origin": Field(np.dtype(np.int64), (len(size),))}
        fields |= {name: cropped[name] for name in names}
        # A grid needs all sizes now, and runs the user's code for them only if they surely vary.
        self._extents_vary = any(
            None in field.shape[-len(size) :]
            or (field.guessed and (field.ragged or not self._crops_after_reading))
            for field in old.values()
        )
        is_slow = any(each.guessed or each.stacked or each.decoding for each in old.values())
        self._count_crops(is_slow_to_measure=is_slow)
        self.schema = inner.schema.changing(
            fields,
            length=int(self._starts[-1]),
            hidden=inner.schema.hidden | {"_origin"},
            random=inner.schema.random or ("crop" if stride is None else None),
            overlaps=True,
        )

    @property
    def _crops_after_reading(self) -> bool:
        """What the user's code makes can be measured only when it is read, and is checked then.

        A loader may give this step another input, which runs a transform in Python.
        """
        return self.inputs[0].schema.python

    def _cropped(self, name: str, field: Field) -> Field:
        axes = len(self._size)
        if len(field.shape) < axes:
            message = f"cannot crop {axes} axes of rows that are {field}. Give fewer sizes."
            raise DataError(message, field=name)
        return replace(field, shape=(*field.shape[:-axes], *self._size.tolist()), kind="array")

    def _count_crops(self, *, is_slow_to_measure: bool) -> None:
        """Cut the input into stretches of rows that have the same number of crops each.

        A stretch begins at `_bounds` among the input's rows, and at `_starts` among the crops.
        """
        inner = self.inputs[0]
        length = inner.schema.length
        self._bounds = ints([0, length])
        if self._stride is not None and self._extents_vary:
            self._bounds = np.arange(length + 1)
        self._counts = np.full(len(self._bounds) - 1, self._count)
        if length and self._stride is not None:
            self._extents = self._measure(Request(self._bounds[:-1], {}, probe=True))
            self._counts = self._grid(self._extents).prod(axis=1)
        elif length and not is_slow_to_measure and not self._crops_after_reading:
            # The first row of each segment is checked now, so that a bad size shows at once.
            self._measure(Request(np.unique(inner.edges("segments"))[:-1], {}, probe=True))
        self._starts = offsets_of(self._counts * np.diff(self._bounds))

    def read(self, request: Request) -> Reading:
        inner = self.inputs[0]
        rows, stretch, numbers = self._locate(request.rows)
        asked = request.at(rows)
        wanted = {name: box for name, box in request.wanted.items() if name != "_origin"}
        cropped = wanted.keys() & self._names
        if not len(rows) or not (cropped or "_origin" in request.wanted):
            others = {name: box for name, box in wanted.items() if name not in cropped}
            [batch] = yield Needs([(inner, asked.of(others))])
            computed = {
                n: self._empty_values(n, box) for n, box in request.wanted.items() if n not in batch
            }
            return computed | batch

        is_encoded = all(decoder_of(inner, name) for name in self._measured)
        # Padding to the longest row would give other sizes to a part of the batch.
        needs_batch = inner.schema.per_batch and (self._fills or self._around is not None)
        is_whole = is_encoded or needs_batch or self._crops_after_reading
        read = self._cut_from_whole_rows if is_whole else self._read_boxes
        batch, origins, uncut = yield from read(asked.of(wanted), stretch, numbers)
        for name in uncut:
            batch[name] = fit(batch[name], wanted[name], self, request, name)
        batch["_origin"] = request.wanted.get("_origin", LOOSE).cut(origins)
        return {name: batch[name] for name in request.wanted}

    def _cut_from_whole_rows(self, request: Request, stretch: Ints, numbers: Ints) -> _Cropping:
        """Ask for whole rows, which are still encoded if they can be, and crop them here."""
        inner, cropped = self.inputs[0], request.wanted.keys() & self._names
        boxes = {name: WholeRows.box_for(inner, name) for name in self._measured}
        [batch] = yield Needs([(inner, request.of(request.wanted | boxes))], bulky=True)
        rows = {name: WholeRows(inner, name, batch[name], request) for name in self._measured}
        if self._around in request.wanted.keys() - cropped:
            each, name = np.arange(len(request.rows)), str(self._around)
            whole = objects(map(np.copy, rows[name].whole(each)))
            batch[name] = fit(whole, request.wanted[name], self, request, name)
        extents = self._measure(request, [rows[name].shapes() for name in self._measured])
        origins = self._origins(request, extents, stretch, numbers)
        if len(chosen := self._around_foreground(request)):
            masks = rows[str(self._around)]
            self._move(origins, chosen, self._foreground.points(masks, chosen), extents, request)
        for name in cropped:
            rows[name].fill(np.flatnonzero((extents < self._size).any(axis=1)), self._size)
            batch[name] = rows[name].cut(np.arange(len(origins)), self._box(name, origins))
        return batch, origins, cropped

    def _read_boxes(self, request: Request, stretch: Ints, numbers: Ints) -> _Cropping:
        """Measure the rows first, and ask for only the crops. A short row is asked for whole."""
        inner, cropped = self.inputs[0], request.wanted.keys() & self._names
        extents = self._measure(request) if self._stride is None else self._extents[stretch]
        origins = self._origins(request, extents, stretch, numbers)
        # A few at a time, since a whole mask may be a thousand times the size of a crop.
        for some in slices(len(chosen := self._around_foreground(request)), _MASKS_AT_ONCE):
            name = str(self._around)
            asked = request.subset(chosen[some]).of({name: WholeRows.box_for(inner, name)})
            masks = WholeRows(inner, name, plan.read(inner, asked)[name], asked)
            points = self._foreground.points(masks, np.arange(len(asked.rows)))
            self._move(origins, chosen[some], points, extents, request)
        measures = (self._stride is None and self._extents_vary) or self._around is not None
        is_short = (extents < self._size).any(axis=1)
        if not is_short.any():
            # A wanted box that cannot be merged with the crop is cut from the crop afterwards.
            merged = {n: self._merged_box(n, request.wanted[n], origins) for n in cropped}
            boxes = {name: box or self._box(name, origins) for name, box in merged.items()}
            asked = request.of(request.wanted | boxes)
            [batch] = yield Needs([(inner, asked)], reads_directly=measures)
            return batch, origins, {name for name, box in merged.items() if box is None}
        long, short = np.flatnonzero(~is_short), np.flatnonzero(is_short)
        boxes = {name: self._box(name, origins) for name in cropped}
        requests = [
            request.of({name: box for name, box in request.wanted.items() if name not in cropped}),
            request.of(boxes if len(long) else {}).subset(long),
            request.of(dict.fromkeys(cropped, LOOSE)).subset(short),
        ]
        batch, cut, whole = yield Needs([(inner, r) for r in requests], reads_directly=measures)
        for name, box in boxes.items():
            rows = objects(filled(np.asarray(row), self._size) for row in as_array(whole[name]))
            batch[name] = box.for_rows(short).cut(rows)
            if len(long):
                batch[name] = merge([batch[name], cut[name]], [short, long])
        return batch, origins, cropped

    def parameters(self) -> object:
        return self._names, self._size, self._count, self._stride, self._around, self._share

    def edges(self, kind: Edges) -> Ints:
        inner = self.inputs[0].edges(kind)
        stretch = np.minimum(np.searchsorted(self._bounds, inner, "right"), len(self._counts)) - 1
        return ints(self._starts[stretch] + (inner - self._bounds[stretch]) * self._counts[stretch])

    def rows_behind(self, rows: Runs) -> list[Runs]:
        firsts, lasts = self._locate(rows.starts)[0], self._locate(rows.stops - 1)[0]
        return [Runs.covering(firsts, lasts + 1)]

    @property
    def is_tiling(self) -> bool:
        """Whether the crops are a grid of boxes that do not overlap."""
        if self._stride is None:
            return False
        counts = self._grid(self._extents)
        last_step = self._extents - self._size - (counts - 2) * self._stride
        return bool(((counts == 1) | (last_step >= self._size)).all())

    def _locate(self, crops: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each crop's row of the input, its stretch, and its number within the row."""
        stretch = np.searchsorted(self._starts, crops, "right") - 1
        rows, numbers = np.divmod(crops - self._starts[stretch], self._counts[stretch])
        return rows + self._bounds[stretch], stretch, numbers

    def _empty_values(self, name: str, box: Box) -> Array:
        field = self.schema.fields[name]
        return no_rows(box.shape(field.shape), field.dtype)

    def _origins(self, request: Request, extents: Ints, stretch: Ints, numbers: Ints) -> Ints:
        """Where each crop begins: at random, or at the position `numbers` of its row's grid."""
        if self._stride is None:
            row_keys = request.keys_for(self)
            room = np.maximum(extents - self._size, 0) + 1
            draws = [keys.below(row_keys, axis, room[:, axis]) for axis in range(room.shape[1])]
            return np.stack(draws, 1)
        changed = (extents != self._extents[stretch]).any(axis=1)
        if changed.any():
            position = int(changed.argmax())
            message = (
                f"its last axes are {tuple(extents[position].tolist())}, but the grid was made for "
                f"{tuple(self._extents[stretch[position]].tolist())}. Put .cache() before .crop, "
                "so that all rows are measured, and random steps after it."
            )
            raise plan.error_at(self.inputs[0], request, position, self._names[0], message)
        grid = self._grid(extents)
        cells = np.empty_like(grid)
        for axis in reversed(range(grid.shape[1])):
            numbers, cells[:, axis] = np.divmod(numbers, grid[:, axis])
        return ints(np.minimum(cells * self._stride, np.maximum(extents - self._size, 0)))

    def _around_foreground(self, request: Request) -> Ints:
        """Return the positions of the crops that are to hold some of the foreground."""
        if self._around is None:
            return ints([])
        return np.flatnonzero(keys.uniform(request.keys_for(self), len(self._size)) < self._share)

    def _move(
        self, origins: Ints, chosen: Ints, points: list[Array], extents: Ints, request: Request
    ) -> None:
        """Move each chosen crop to one of its points, which is as likely anywhere inside it."""
        row_keys, axes = request.keys_for(self), len(self._size)
        for position, own in zip(chosen.tolist(), points, strict=True):
            if len(own):
                pick, *draws = keys.uniform(row_keys[position], axes + 1 + np.arange(axes + 1))
                point = ints(np.unravel_index(own[int(pick * len(own))], extents[position]))
                first = np.maximum(point - self._size + 1, 0)
                last = np.minimum(point, np.maximum(extents[position] - self._size, 0))
                origins[position] = first + ints(np.multiply(draws, last - first + 1))

    def _grid(self, extents: Ints) -> Ints:
        """The number of positions on each axis. The last is flush with the end."""
        assert self._stride is not None
        return ints(1 - np.minimum(self._size - extents, 0) // self._stride)

    def _box(self, name: str, origins: Ints) -> Box:
        """The crops, as a box of the input's rows."""
        leading = len(self.schema.fields[name].shape) - len(self._size)
        axes: tuple[Axis, ...] = (*[None] * leading, *map(range, self._size.tolist()))
        return Box(axes, np.pad(origins, ((0, 0), (leading, 0))))

    def _merged_box(self, name: str, box: Box, origins: Ints) -> Box | None:
        """`box` of each crop as a box of the input's rows, if it can be one."""
        crop = self._box(name, origins)
        merged = None if box.form == "shape" else box.within(crop.axes)
        if merged is None or crop.origins is None:
            return None
        shifts = crop.origins if merged.origins is None else crop.origins + merged.origins
        return decoded(replace(merged, origins=shifts))

    def _measure(self, request: Request, shapes: list[Ints] | None = None) -> Ints:
        """Return each row's extents, checking that all fields share them and the crop fits."""
        found = [as_array(each)[:, -len(self._size) :] for each in shapes or self._shapes(request)]
        first = found[0]
        for name, extents in zip(self._measured, found, strict=True):
            wrong = ((extents != first) | ((extents < self._size) & (not self._fills))).any(axis=1)
            if wrong.any():
                position = int(wrong.argmax())
                message = self._size_mismatch_message(extents[position], first[position])
                raise plan.error_at(self.inputs[0], request, position, name, message)
        return ints(first)

    def _shapes(self, request: Request) -> list[Values]:
        """For each field, the shapes of its rows, or at least their last axes."""
        inner = self.inputs[0]
        if not (self._extents_vary or self._crops_after_reading):
            known = (inner.schema.fields[name].shape[-len(self._size) :] for name in self._measured)
            return [np.tile(np.array(shape, np.int64), (len(request.rows), 1)) for shape in known]
        if request.probe and request.keys is None:
            return [plan.read_field(inner, name, request.rows, SHAPE) for name in self._measured]
        found = plan.read(inner, request.of(dict.fromkeys(self._measured, SHAPE)))
        return [found[name] for name in self._measured]

    def _size_mismatch_message(self, extents: Ints, first: Ints) -> str:
        """What is wrong with a row's extents, given those of its first field."""
        found, expected = tuple(extents.tolist()), tuple(first.tolist())
        if found != expected:
            return (
                f"its last axes are {found}, but those of {self._names[0]!r} are {expected}. "
                "Fields that share a crop need the same size."
            )
        return (
            f"the crop {tuple(self._size.tolist())} is larger than its last axes, {found}. "
            "Use a smaller crop, pass edge='zero', or leave this one out with .subset."
        )
