"""`crop`: one box over the last axes of some fields, at random or on a grid."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.arrays import Array, Ints, ints, offsets_of
from stoker.batch import keys
from stoker.batch.box import LOOSE, SHAPE, Axis, Box
from stoker.batch.field import Field
from stoker.batch.values import Batch, Ragged, Values, as_array, no_rows, objects, stacked_if_alike
from stoker.errors import DataError
from stoker.query import plan
from stoker.query.runs import Runs
from stoker.query.shapes import UNEVEN_WINDOW, decoded, fit
from stoker.query.step import Edges, Needs, Reading, Request, Step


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
    ) -> None:
        self.inputs = (inner,)
        self._names = list(names)
        self._count = operator.index(count)
        self._size = ints([operator.index(n) for n in size])
        self._stride = None if stride is None else ints(np.broadcast_to(stride, len(size)))
        strides = () if self._stride is None else self._stride
        if not names or not len(size) or min(count, *size, *strides) < 1:
            raise ValueError("crop needs fields, and a size, count and stride that are positive")
        if stride is not None and count != 1:
            raise ValueError("pass count= for random crops or stride= for a grid, not both")
        old = {name: inner.schema.field(name) for name in names}
        fields = {"_origin": Field(np.dtype(np.int64), (len(size),))}
        fields |= {name: self._cropped(name, field) for name, field in old.items()}
        # A grid needs all sizes now, and runs the user's code for them only if they surely vary.
        self._extents_vary = any(
            None in field.shape[-len(size) :]
            or (field.guessed and (field.ragged or not self._crops_after_reading))
            for field in old.values()
        )
        self._count_crops(is_slow_to_measure=any(f.guessed or f.stacked for f in old.values()))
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

        if self._crops_after_reading:
            [batch] = yield Needs([(inner, asked.of(wanted | dict.fromkeys(self._names, LOOSE)))])
            batch |= {name: self._whole_rows(batch[name], name, asked) for name in self._names}
            origins = self._origins(asked, self._measure(asked, batch), stretch, numbers)
            uncut = {name: self._box(name, origins).cut(batch[name]) for name in cropped}
        else:
            measures = self._stride is None and self._extents_vary
            extents = self._measure(asked) if self._stride is None else self._extents[stretch]
            origins = self._origins(asked, extents, stretch, numbers)
            # A wanted box that cannot be merged with the crop is cut from the crop afterwards.
            merged = {name: self._merged_box(name, wanted[name], origins) for name in cropped}
            boxes = {name: box or self._box(name, origins) for name, box in merged.items()}
            [batch] = yield Needs([(inner, asked.of(wanted | boxes))], reads_directly=measures)
            uncut = {name: batch[name] for name, box in merged.items() if box is None}
        for name, values in uncut.items():
            batch[name] = fit(values, wanted[name], self, request, name)
        batch["_origin"] = request.wanted.get("_origin", LOOSE).cut(origins)
        return {name: batch[name] for name in request.wanted}

    def parameters(self) -> object:
        return self._names, self._size, self._count, self._stride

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

    def _whole_rows(self, values: Values, name: str, request: Request) -> Values:
        """Return the values with one array for each row, which a window of ragged rows lacks."""
        if isinstance(values, Ragged) or values.dtype != object or values.ndim == 1:
            return values
        rows = objects(map(stacked_if_alike, values))
        for position, row in enumerate(rows):
            if row.ndim < len(self.schema.fields[name].shape):
                raise plan.error_at(self.inputs[0], request, position, name, UNEVEN_WINDOW)
        return rows

    def _empty_values(self, name: str, box: Box) -> Array:
        field = self.schema.fields[name]
        return no_rows(box.shape(field.shape), field.dtype)

    def _origins(self, request: Request, extents: Ints, stretch: Ints, numbers: Ints) -> Ints:
        """Where each crop begins: at random, or at the position `numbers` of its row's grid."""
        if self._stride is None:
            row_keys = request.keys_for(self)
            room = extents - self._size + 1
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
        return ints(np.minimum(cells * self._stride, extents - self._size))

    def _grid(self, extents: Ints) -> Ints:
        """The number of positions on each axis. The last is flush with the end."""
        assert self._stride is not None
        return -((self._size - extents) // self._stride) + 1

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

    def _measure(self, request: Request, batch: Batch | None = None) -> Ints:
        """Return each row's extents, checking that all fields share them and the crop fits."""
        found = [as_array(each)[:, -len(self._size) :] for each in self._shapes(request, batch)]
        first = found[0]
        for name, extents in zip(self._names, found, strict=True):
            wrong = ((extents != first) | (extents < self._size)).any(axis=1)
            if wrong.any():
                position = int(wrong.argmax())
                message = self._size_mismatch_message(extents[position], first[position])
                raise plan.error_at(self.inputs[0], request, position, name, message)
        return ints(first)

    def _shapes(self, request: Request, batch: Batch | None) -> list[Values]:
        """For each field, the shapes of its rows, or at least their last axes."""
        inner = self.inputs[0]
        if batch is not None:
            return [SHAPE.cut(batch[name]) for name in self._names]
        if not (self._extents_vary or self._crops_after_reading):
            known = (inner.schema.fields[name].shape[-len(self._size) :] for name in self._names)
            return [np.tile(np.array(shape, np.int64), (len(request.rows), 1)) for shape in known]
        if request.probe and request.keys is None:
            return [plan.read_field(inner, name, request.rows, SHAPE) for name in self._names]
        found = plan.read(inner, request.of(dict.fromkeys(self._names, SHAPE)))
        return [found[name] for name in self._names]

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
            "Use a smaller crop, or leave this one out with .subset."
        )
