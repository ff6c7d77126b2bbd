"""`crop`: one box over the last axes of some fields, at random or on a grid."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.arrays import Array, Ints, ints, offsets_of
from stoker.batch import keys
from stoker.batch.box import LOOSE, SHAPE, Axis, Box, Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, as_array, no_rows
from stoker.errors import DataError
from stoker.steps import plan
from stoker.steps.shapes import fit
from stoker.steps.step import Edges, Needs, Reading, Request, Step


class Crop(Step):
    def __init__(
        self,
        inner: Step,
        names: Sequence[str],
        size: Sequence[int],
        count: int,
        stride: Sequence[int] | int | None,
    ) -> None:
        self.inputs, self._names, self._count = (inner,), list(names), operator.index(count)
        self._size = ints([operator.index(n) for n in size])
        self._stride = None if stride is None else ints(np.broadcast_to(stride, len(size)))
        if (
            not names
            or not len(size)
            or min(count, *size, *(() if self._stride is None else self._stride)) < 1
        ):
            raise ValueError("crop needs fields, and a size, count and stride that are positive")
        if stride is not None and count != 1:
            raise ValueError("pass count= for random crops or stride= for a grid, not both")
        old = {name: inner.schema.field(name) for name in names}
        fields = {"_origin": Field(np.dtype(np.int64), (len(size),))}
        for name, field in old.items():
            if len(field.shape) < len(size):
                message = (
                    f"cannot crop {len(size)} axes of rows that are {field}. Give fewer sizes."
                )
                raise DataError(message, field=name)
            shape = (*field.shape[: -len(size)], *self._size.tolist())
            fields[name] = replace(field, shape=shape, kind="array")
        # What the user's code makes can be measured only when it is read, and is checked then.
        self._late = inner.schema.python
        self._varies = any(
            None in field.shape[-len(size) :] or (field.guessed and not self._late)
            for field in old.values()
        )
        self._plan_rows(any(field.guessed or field.stacked for field in old.values()))
        self.schema = inner.schema.changing(
            fields,
            length=int(self._starts[-1]),
            hidden=inner.schema.hidden | {"_origin"},
            random=inner.schema.random or ("crop" if stride is None else None),
            overlaps=True,
        )

    def _plan_rows(self, costly: bool) -> None:
        """Cut the input into stretches of rows that have the same number of crops each."""
        inner = self.inputs[0]
        length = inner.schema.length
        self._bounds = ints([0, length])
        if self._stride is not None and self._varies:
            self._bounds = np.arange(length + 1)
        self._counts = np.full(len(self._bounds) - 1, self._count)
        if length and self._stride is not None:
            self._extents = self._measure(Request(self._bounds[:-1], {}, probe=True))
            self._counts = self._grid(self._extents).prod(axis=1)
        elif length and not costly and not self._late:  # so that a bad size shows at once
            self._measure(Request(np.unique(inner.edges("segments"))[:-1], {}, probe=True))
        self._starts = offsets_of(self._counts * np.diff(self._bounds))

    def read(self, request: Request) -> Reading:
        inner = self.inputs[0]
        stretch = np.searchsorted(self._starts, request.rows, "right") - 1
        rows, numbers = np.divmod(request.rows - self._starts[stretch], self._counts[stretch])
        asked = request.at(rows + self._bounds[stretch])
        wanted = {name: box for name, box in request.wanted.items() if name != "_origin"}
        if not request.wanted.keys() & {*self._names, "_origin"} or not len(rows):
            [batch] = yield Needs(
                [(inner, asked.of({n: b for n, b in wanted.items() if n not in self._names}))]
            )
            return {
                n: self._nothing(n, box) for n, box in request.wanted.items() if n not in batch
            } | batch

        def origins_for(extents: Ints) -> Ints:
            if self._stride is None:
                own, room = request.keys_for(self), extents - self._size + 1
                return np.stack(
                    [keys.below(own, axis, room[:, axis]) for axis in range(room.shape[1])], 1
                )
            if (changed := (extents != self._extents[stretch]).any(axis=1)).any():
                message = "its size differs from the first row's. Put .crop before .map."
                raise plan.error_at(inner, asked, int(changed.argmax()), self._names[0], message)
            grid, rest = self._grid(extents), numbers
            places = np.empty_like(grid)
            for axis in reversed(range(grid.shape[1])):
                rest, places[:, axis] = np.divmod(rest, grid[:, axis])
            return np.minimum(places * self._stride, extents - self._size)  # type: ignore[no-any-return]

        pushed: Wanted = {}
        if self._late:
            [batch] = yield Needs([(inner, asked.of(wanted | dict.fromkeys(self._names, LOOSE)))])
            origins = origins_for(self._measure(asked, batch))
        else:
            origins = origins_for(
                self._measure(asked) if self._stride is None else self._extents[stretch]
            )
            for name in wanted.keys() & self._names:
                if (box := self._within(name, wanted[name], origins)) is not None:
                    pushed[name] = box
            whole = {name: self._box(name, origins) for name in wanted.keys() & self._names}
            [batch] = yield Needs([(inner, asked.of(wanted | whole | pushed))])
        for name in (wanted.keys() & self._names) - pushed.keys():
            values = self._box(name, origins).cut(batch[name]) if self._late else batch[name]
            batch[name] = fit(values, wanted[name], self, request, name)
        batch["_origin"] = request.wanted.get("_origin", LOOSE).cut(origins)
        return {name: batch[name] for name in request.wanted}

    def recipe(self) -> object:
        return self._names, self._size, self._count, self._stride

    def edges(self, kind: Edges) -> Ints:
        inner = self.inputs[0].edges(kind)
        stretch = np.minimum(np.searchsorted(self._bounds, inner, "right"), len(self._counts)) - 1
        return self._starts[stretch] + (inner - self._bounds[stretch]) * self._counts[stretch]  # type: ignore[no-any-return]

    def _nothing(self, name: str, box: Box) -> Array:
        field = self.schema.fields[name]
        return no_rows(box.shape(field.shape), field.dtype)

    def _grid(self, extents: Ints) -> Ints:
        """The number of positions on each axis. The last is flush with the end."""
        assert self._stride is not None
        return -((self._size - extents) // self._stride) + 1

    def _box(self, name: str, origins: Ints) -> Box:
        leading = len(self.schema.fields[name].shape) - len(self._size)
        axes: tuple[Axis, ...] = (*[None] * leading, *map(range, self._size.tolist()))
        return Box(axes, np.pad(origins, ((0, 0), (leading, 0))))

    def _within(self, name: str, box: Box, origins: Ints) -> Box | None:
        own = self._box(name, origins)
        merged = None if box.form == "shape" else box.within(own.axes)
        if merged is None or own.origins is None:
            return None
        shifts = own.origins if merged.origins is None else own.origins + merged.origins
        return replace(merged, origins=shifts, form="loose" if box.form == "encoded" else box.form)

    def _measure(self, request: Request, batch: Batch | None = None) -> Ints:
        """The sizes of the cropped axes of each row, which all fields must share."""
        inner, count = self.inputs[0], len(self._size)
        if batch is not None:
            shapes = [SHAPE.cut(batch[name]) for name in self._names]
        elif not self._varies:
            known = (inner.schema.fields[name].shape[-count:] for name in self._names)
            shapes = [np.tile(ints(shape), (len(request.rows), 1)) for shape in known]  # type: ignore[arg-type]
        elif request.probe and request.keys is None:
            shapes = [plan.read_field(inner, name, request.rows, SHAPE) for name in self._names]
        else:
            found = plan.read(inner, request.of(dict.fromkeys(self._names, SHAPE)))
            shapes = [found[name] for name in self._names]
        first, *others = (as_array(each)[:, -count:] for each in shapes)
        for name, extents in zip(self._names, [first, *others], strict=True):
            if (wrong := ((extents != first) | (extents < self._size)).any(axis=1)).any():
                place = int(wrong.argmax())
                found_here, expected = tuple(extents[place].tolist()), tuple(first[place].tolist())
                message = (
                    f"its last axes are {found_here}, but those of {self._names[0]!r} are "
                    f"{expected}. Fields that share a crop need the same size."
                    if found_here != expected
                    else f"the crop {tuple(self._size.tolist())} is larger than its last axes, "
                    f"{found_here}. Use a smaller crop, or leave this one out with .subset."
                )
                raise plan.error_at(inner, request, place, name, message)
        return ints(first)
