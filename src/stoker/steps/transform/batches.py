"""Takes one batch through a transform's program, and says in which row an error arose."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Array, slices
from stoker.batch import generators
from stoker.batch.field import Field
from stoker.batch.values import Batch, Values, concatenate, objects
from stoker.errors import DataError, NoFastPath
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import LazyImages
from stoker.query import plan
from stoker.query.step import Request, Step
from stoker.steps.decode.clips import Clips
from stoker.steps.decode.step import joined_clips, locating
from stoker.steps.transform import stages
from stoker.steps.transform.boxes import check_box_counts, labels_of
from stoker.steps.transform.fields import TransformField
from stoker.steps.transform.inputs import (
    Images,
    Keeping,
    boxes_of,
    images_of,
    labels_as_rows,
    sizes_of,
)
from stoker.steps.transform.masks import check_mask_sizes
from stoker.steps.transform.program import Program
from stoker.steps.transform.stretches import Input, Result, RowContext

_MOST_FOR_PYTHON = 256 << 20  # bytes of whole images that wait for a Python stage at a time
_UNMEASURED = 4 << 20  # bytes that are assumed for an image that Python has yet to load


@dataclass(frozen=True)
class BatchTransform:
    """Runs `program` on the `fields` of the batch that `request` asks of `step`.

    `as_rows` turns what the program makes into values.
    """

    step: Step
    request: Request
    program: Program
    fields: list[TransformField]
    keeping: dict[str, Keeping]
    as_rows: Callable[[Result], Array]
    runs_python: bool
    unnamed_labels: dict[str, Field]

    def run(self, batch: Batch) -> Batch:
        """Return the transformed fields. Python gets a few rows at a time, to limit the memory."""
        field, count = self.fields[0].field, len(self.request.rows)
        row_size = field.measured or _UNMEASURED * field.dtype.hasobject
        if not self.runs_python or count * row_size <= _MOST_FOR_PYTHON:
            return self._run_rows(batch)
        made = []
        for rows in slices(count, _MOST_FOR_PYTHON // row_size):
            some = replace(self, request=self.request.subset(np.arange(count)[rows]))
            made.append(some._run_rows({name: batch[name][rows] for name in self._names}))
        return {name: concatenate([each[name] for each in made]) for name in self._names}

    @property
    def _names(self) -> list[str]:
        return [each.name for each in self.fields]

    def _run_rows(self, batch: Batch) -> Batch:
        names, keys = self._names, self.request.keys_for(self.step)
        if not (axes := self.fields[0].clip_axes):
            rows = RowContext(keys, np.arange(len(keys)), None, self._add_note)
            return dict(zip(names, self._run_images([batch[n] for n in names], rows), strict=True))
        frames, (clips, *others) = zip(*(Clips.apart(batch[n], axes) for n in names), strict=True)
        for name, other in zip(names[1:], others, strict=True):
            self._check_frames(name, other, clips)
        rows = RowContext(keys[clips.rows], clips.rows, clips.frames, self._add_note)
        pairs = zip(names, self._run_images(frames, rows), strict=True)
        return {n: joined_clips(clips, made, self.step, self.request, n) for n, made in pairs}

    def _check_frames(self, name: str, clips: Clips, first: Clips) -> None:
        for position, (shape, expected) in enumerate(zip(clips.shapes, first.shapes, strict=True)):
            if shape != expected:
                message = (
                    f"it has the frames {shape}, but {self._names[0]!r} has {expected}. "
                    "Give both one window."
                )
                raise plan.error_at(self.step, self.request, position, name, message)

    def _run_images(self, values: Sequence[Values], rows: RowContext) -> list[Array]:
        """Transform single images. `values` has those of each field."""
        if not len(rows.keys):
            return [objects([]) for _ in values]
        try:
            results = self._run_program(values, rows)
        except NoFastPath as reason:  # such as a crop that is larger than an image
            if len(rows.keys) > 1:  # one by one, the image in question raises its error
                for one in slices(len(rows.keys), 1):
                    self._run_images([each[one] for each in values], rows[one])
            raise self._refusal(values, rows, reason) from None
        made = [
            labels_as_rows(field, result) if field.kind == "labels" else self.as_rows(result)
            for field, result in zip(self.fields, results, strict=True)
        ]
        for at in self.program.roles.boxes:
            check_box_counts(self._names[at], values[at], made[at], self.unnamed_labels)
        return made

    def _run_program(self, values: Sequence[Values], rows: RowContext) -> list[Result]:
        inputs: list[Images] = []
        labels = []
        for field, given in zip(self.fields, values, strict=True):
            with locating(self.step, field.name, self.request, given, rows.positions):
                if field.kind == "labels":
                    labels.append(labels_of(given, values[self.program.roles.boxes[0]]))
                else:
                    inputs.append(self._input_of(field, given, inputs[0] if inputs else None))
        with locating(self.step, self._names[0], self.request, values[0], rows.positions):
            if len(ready := [each for each in inputs if isinstance(each, Input)]) < len(inputs):
                columns = [each if isinstance(each, list) else each.items() for each in inputs]
                return self.program.resume(list(zip(*columns, *labels, strict=True)), rows)
            box = self.request.wanted.get(self._names[0])
            if box and box.unscaled:
                ready[0] = replace(ready[0], unscaled=True)
            return self.program.run(ready, rows, labels)

    def _input_of(self, field: TransformField, values: Values, first: Images | None) -> Images:
        """Return one field for the program. `first` is the first one, unless this is."""
        if first is not None and field.kind == "boxes":
            return boxes_of(field, values, first)
        images = images_of(field, values, self.keeping.get(field.name))
        if first is None:
            return images
        if field.kind == "mask" and not self.program.starts_with_one_size():
            check_mask_sizes(sizes_of(images), sizes_of(first))
        if isinstance(images, Input) and isinstance(images.source, LazyImages):
            # A bad image may show only when it is decoded, and the error must name the right field.
            return Input(Canvas(images.source).render())
        return images

    def _refusal(self, values: Sequence[Values], rows: RowContext, reason: NoFastPath) -> DataError:
        """Return the error for an image that kernels cannot take, or raise torchvision's own."""
        as_python = Program(stages.as_one_stage(self.step.user_code, ""), self.program.roles)
        with generators.preserve_rng_state():
            replace(self, program=as_python, keeping={})._run_program(values, rows)
        message = f"the transform cannot take this image: {reason}. Resize or pad it first."
        position = int(rows.positions[0])
        return plan.error_at(self.step, self.request, position, self._names[0], message)

    def _add_note(self, error: Exception, position: int, given: Any) -> None:
        where = str(plan.error_at(self.step, self.request, position, self.fields[0].name, "here"))
        is_pil = type(given).__module__.startswith("PIL.")
        kind = "PIL image" if is_pil else type(given).__name__.lower()
        error.add_note(f"Raised by .transform, given a {kind}, at {where.removesuffix(': here')}")
