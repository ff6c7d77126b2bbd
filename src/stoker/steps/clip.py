"""`clip`: some frames from the first axis of each row."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch import keys
from stoker.batch.box import LOOSE, SHAPE, Box
from stoker.batch.field import INDEX, Field
from stoker.batch.values import Batch, Values, as_array, no_rows, objects
from stoker.errors import DataError
from stoker.query import plan
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Step
from stoker.steps.decode.whole_rows import WholeRows, decoder_of


class Clip(Step):
    """Takes the same frames from all its fields, and reads or decodes no others.

    Each frame is a box of its own, since a short row and `step=None` make uneven steps.
    """

    def __init__(
        self, inner: Step, names: Sequence[str], length: int, step: int | None, random: bool
    ) -> None:
        self.inputs, self._names = (inner,), list(names)
        self._length = operator.index(length)
        self._step = None if step is None else min(operator.index(step), 1 << 31)
        self._is_random = bool(random) and step is not None
        if not names or self._length < 1 or (self._step is not None and self._step < 1):
            raise ValueError("clip needs a field, and a length and step that are positive")
        fields = {name: self._clipped(name, inner.schema.field(name)) for name in names}
        self.schema = inner.schema.changing(
            fields | {"_frames": replace(INDEX, shape=(self._length,))},
            hidden=inner.schema.hidden | {"_frames"},
            random=inner.schema.random or ("clip" if self._is_random else None),
        )

    def read(self, request: Request) -> Reading:
        inner, wanted, names = self.inputs[0], request.wanted, self._names
        others = {name: box for name, box in wanted.items() if name not in (*names, "_frames")}
        if not len(request.rows) or len(others) == len(wanted):
            [batch] = yield Needs([(inner, request.of(others))])
            return batch | {n: self._no_rows(n, wanted[n]) for n in wanted.keys() - others.keys()}

        decoded = [name for name in names if name in wanted and wanted[name].form != "shape"]
        each_frame = np.repeat(np.arange(len(request.rows)), self._length)
        is_encoded = all(decoder_of(inner, name) for name in names)
        if is_encoded or inner.schema.python or inner.schema.per_batch:
            boxes = {name: WholeRows.box_for(inner, name) for name in names}
            [batch] = yield Needs([(inner, request.of(others | boxes))], bulky=bool(decoded))
            rows = {name: WholeRows(inner, name, batch[name], request) for name in names}
            shapes: Batch = {name: rows[name].shapes() for name in names}
            frames = self._choose(shapes, request)
            found = {name: rows[name].cut(each_frame, _box_of(frames)) for name in decoded}
        else:
            shapes = plan.read(inner, request.of(dict.fromkeys(names, SHAPE)))
            frames = self._choose(shapes, request)
            asked = request.subset(each_frame).of(dict.fromkeys(decoded, _box_of(frames)))
            requests = [(inner, request.of(others)), (inner, asked)]
            batch, found = yield Needs(requests, reads_directly=True)
        for name in wanted.keys() & names:
            if name in found:
                batch[name] = fit(self._clips(found[name]), wanted[name], self, request, name)
            else:
                sizes = as_array(shapes[name])
                sizes[:, 0] = self._length
                batch[name] = wanted[name].cut_shapes(sizes)
        batch["_frames"] = wanted.get("_frames", LOOSE).cut(frames)
        return {name: batch[name] for name in wanted}

    def describe(self, wanted: dict[str, Box]) -> str:
        return "clip" if wanted.keys() & self._names else ""

    def parameters(self) -> object:
        return self._names, self._length, self._step, self._is_random

    def how_to_allow_shapes(self, name: str) -> str | None:
        inner = self.inputs[0]
        return inner.how_to_allow_shapes(name) if name in inner.schema.fields else None

    def _clipped(self, name: str, field: Field) -> Field:
        if not field.shape or (field.dtype.hasobject and field.kind != "array"):
            remedy = "If it holds paths or encoded videos, call .decode first."
            raise DataError(f"expected rows of frames, found {field}. {remedy}", field=name)
        clip = replace(field, shape=(self._length, *field.shape[1:]), kind="array")
        if field.decoding and len(first := field.decoding.first_shape) == len(field.shape):
            pairs = zip(clip.shape, first, strict=True)
            sizes = (usual if size is None else size for size, usual in pairs)
            return clip.with_measured_size(field.dtype.itemsize * math.prod(sizes))
        return clip

    def _choose(self, shapes: Batch, request: Request) -> Ints:
        """Return the numbers of each row's frames."""
        counts = as_array(shapes[self._names[0]])[:, 0]
        for name in self._names:
            own = as_array(shapes[name])[:, 0]
            for position in np.flatnonzero((own != counts) | (own == 0)).tolist():
                message = "it has no frames. Leave it out with .subset."
                if own[position] != counts[position]:
                    message = (
                        f"it has {own[position]} frames, but {self._names[0]!r} has "
                        f"{counts[position]}. Fields that share a clip need the same number."
                    )
                raise plan.error_at(self.inputs[0], request, position, name, message)
        numbers, lasts = np.arange(self._length), counts[:, None] - 1
        if self._step is None:
            steps = np.maximum(lasts / max(self._length - 1, 1), 1)
            frames = np.rint(numbers * steps) if self._length > 1 else lasts // 2
        else:
            spare = np.maximum(counts - 1 - numbers[-1] * self._step, 0)
            starts = spare // 2
            if self._is_random:
                starts = keys.below(request.keys_for(self), 0, spare + 1)
            frames = starts[:, None] + numbers * self._step
        return ints(np.minimum(frames, lasts))

    def _clips(self, frames: Values) -> Array:
        """Put together rows of one frame each, `length` at a time."""
        array = as_array(frames)
        if array.ndim > 1:
            return array.reshape(len(array) // self._length, self._length, *array.shape[2:])
        return objects(np.concatenate(clip.tolist()) for clip in array.reshape(-1, self._length))

    def _no_rows(self, name: str, box: Box) -> Array:
        field = self.schema.fields[name]
        return no_rows(box.shape(field.shape), field.dtype)


def _box_of(frames: Ints) -> Box:
    return Box((range(1),), frames.reshape(-1, 1), form="loose")
