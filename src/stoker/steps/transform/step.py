"""The step that runs a transform: fused if it is known, and else image by image in Python."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, offsets_of, slices
from stoker.batch import buffers, generators, keys
from stoker.batch.box import LOOSE, Box, Wanted
from stoker.batch.field import Field
from stoker.batch.rows import field_of, from_rows
from stoker.batch.tensors import to_torch
from stoker.batch.values import Batch, Values, as_array, concatenate, objects
from stoker.errors import DataError
from stoker.steps import plan
from stoker.steps.shapes import fit
from stoker.steps.step import Needs, Reading, Request, Step
from stoker.steps.transform import known
from stoker.steps.transform import operations as ops
from stoker.steps.transform.canvas import Canvas, Unfit
from stoker.storage import crew, pictures

_TRIES = 16  # rows that may be unreadable before one shows the result
_ENCODED = Box(form="encoded")


class Transform(Step):
    """With `pil`, the transform gets an array as a PIL image, as in torchvision's datasets."""

    def __init__(
        self,
        inner: Step,
        name: str,
        transform: Any,
        channels_last: bool,
        given: Batch | None = None,
        pil: bool = False,
    ) -> None:
        self.inputs, self._name, self._transform = (inner,), name, transform
        before = inner.schema.field(name)
        self._coded = before.kind in ("image", "bytes", "text") or (
            before.dtype == np.uint8 and before.shape == (None,)
        )
        self._pil, self._channels_last = pil or self._coded, channels_last and not self._coded
        self.program: known.Program | None = None
        self.obstacle = f"its rows have {len(before.shape)} axes"
        if (
            len(before.shape) in (2, 3)
            if not self._coded
            else before.kind == "image" or before.shape in ((), (None,))
        ):
            try:
                self.program = known.compile_program(transform, self._pil)
            except known.NotKnown as obstacle:
                self.obstacle = str(obstacle)
        self.schema = inner.schema
        with generators.untouched():
            field = self._learn(before, given)
        self.schema = inner.schema.changing(
            {name: field},
            effort=max(inner.schema.effort, (1 << 20) * self._coded),
            random=inner.schema.random or known.random_one(transform),
            python=inner.schema.python or self.program is None,
            per_batch=inner.schema.per_batch or self.program is None or field.ragged,
        )

    def read(self, request: Request) -> Reading:
        box = request.wanted.get(self._name)
        if box is None:
            [batch] = yield Needs([(self.inputs[0], request)])
            return batch
        asked = request.of(request.wanted | {self._name: _ENCODED if self.program else LOOSE})
        [batch] = yield Needs([(self.inputs[0], asked)], python=self.program is None)
        images = as_array(batch[self._name])
        try:
            values = self._fused(images, request, box.unscaled) if len(images) else objects([])
        except Unfit:
            values = self._plain(images, request)
        batch[self._name] = fit(values, box, self, request, self._name)
        return batch

    def describe(self, wanted: Wanted) -> str:
        if self._name not in wanted:
            return ""
        return "transform, fused" if self.program else f"transform, in Python since {self.obstacle}"

    def recipe(self) -> object:
        return self._name, self._transform, self._channels_last

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        if name != self._name:
            return self.inputs[0].scaling(name)
        field, operations = (
            self.schema.fields[name],
            self.program.operations if self.program else [],
        )
        head = self._without_scaling(operations)
        bytes_before = self._coded or self.inputs[0].schema.fields[name].dtype == np.uint8
        if not bytes_before or field.dtype != np.float32 or len(field.shape) != 3 or field.ragged:
            return None
        if any(isinstance(operation, ops.Values) for operation in head):
            return None
        canvas = Canvas(np.zeros((1, field.shape[0] or 1, 1, 1), np.uint8))
        for operation in operations[len(head) :]:
            canvas = operation.run(canvas, np.empty((1, 0)))
        if canvas.shades is None or not canvas.shades.lines.size:
            return None
        scale, shift = canvas.shades.lines.T.astype(np.float32)[..., None, None]
        return scale, shift

    @staticmethod
    def _without_scaling(operations: list[ops.Operation]) -> list[ops.Operation]:
        kept = [
            n + 1 for n, operation in enumerate(operations) if not isinstance(operation, ops.Values)
        ]
        return operations[: max(kept, default=0)]

    def _fused(self, images: Array, request: Request, unscaled: bool) -> Values:
        if self.program is None:
            raise Unfit
        operations = self.program.operations
        operations = self._without_scaling(operations) if unscaled else operations
        bounds = offsets_of([operation.draws for operation in operations]).tolist()
        draws = np.empty((len(images), bounds[-1]))
        if bounds[-1]:
            own = np.repeat(request.keys_for(self), bounds[-1])
            draws = keys.uniform(own, np.tile(np.arange(bounds[-1]), len(images))).reshape(
                draws.shape
            )
        staged = [(op, slice(*pair)) for op, pair in zip(operations, pairwise(bounds), strict=True)]

        def run(pixels: Array, stages: list[tuple[ops.Operation, slice]], rows: slice) -> Canvas:
            canvas = Canvas(pixels)
            for operation, columns in stages:
                canvas = operation.run(canvas, draws[rows, columns])
            return canvas

        if images.dtype != object:
            result: Values = run(self._planes(images), staged, slice(None)).render()
        else:  # one by one until they have a size in common, and then a few at a time
            cut = next(
                (n + 1 for n, operation in enumerate(operations) if operation.sizing), len(staged)
            )

            def first(place: int) -> Array:
                pixels = self._planes(self._pixels(images[place], request, place)[None])
                return run(pixels, staged[:cut], slice(place, place + 1)).view()

            if not any(operation.sizing for operation in operations):
                result = concatenate(
                    [np.ascontiguousarray(x) for x in crew.each(first, range(len(images)))]
                )
            else:
                field = self.schema.fields[self._name]
                shape = (len(images), *(1, *field.shape)[-3:])
                out = result = buffers.empty(shape, np.dtype(np.uint8) if unscaled else field.dtype)  # type: ignore[arg-type]

                def finish(rows: slice) -> None:
                    pixels = _stacked([first(place) for place in range(rows.start, rows.stop)])
                    run(pixels, staged[cut:], rows).render(out[rows])

                crew.each(finish, slices(len(images), 8))
        flat = len(self.schema.fields[self._name].shape) == 2
        if flat and isinstance(result, np.ndarray):
            return objects(row[0] for row in result) if result.dtype == object else result[:, 0]
        return result

    def _planes(self, images: Array) -> Array:
        """As [images, channels, height, width]."""
        if images.ndim == 3:
            return images[:, None]
        return images.transpose(0, 3, 1, 2) if self._channels_last else images

    def _pixels(self, image: Any, request: Request, place: int) -> Array:
        """One row as an array. An encoded one is decoded to [channels, height, width]."""
        if not self._coded or np.ndim(image) == 3:
            return np.asarray(image)
        try:
            if not isinstance(image, bytes | np.ndarray):
                raise pictures.BadImage(
                    f"expected an encoded image, found {image!r:.60}. Open paths in .map."
                )
            return pictures.decode(np.frombuffer(image, np.uint8)).transpose(2, 0, 1)
        except pictures.BadImage as error:
            raise plan.error_at(self.inputs[0], request, place, self._name, str(error)) from error

    def _plain(self, images: Array, request: Request) -> Values:
        return from_rows([self._one(image, request, place) for place, image in enumerate(images)])

    def _one(self, image: Any, request: Request, place: int) -> Any:
        from PIL import Image

        pixels = self._pixels(image, request, place)
        pixels = np.moveaxis(pixels, -1, -3) if self._channels_last and pixels.ndim > 2 else pixels
        if self._pil:
            given = Image.fromarray(pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels)
        else:
            given = to_torch(np.array(pixels, order="C"))
        try:
            result = self._transform(given)
        except Exception as error:
            where = str(plan.error_at(self.inputs[0], request, place, self._name, "here"))
            kind = "a PIL image" if self._pil else "a tensor"
            error.add_note(f"Raised by .transform, given {kind}, at {where.removesuffix(': here')}")
            raise
        if isinstance(result, Image.Image):
            return np.moveaxis(np.atleast_3d(np.array(result)), -1, 0)
        if not isinstance(result, torch.Tensor | np.ndarray):
            message = f"the transform returned a {type(result).__name__}, not one image. Use .map."
            raise TypeError(message)
        return result

    def _learn(self, before: Field, given: Batch | None) -> Field:
        """From torchvision's own result for one row, which also shows that it accepts the rows."""
        errors: list[DataError] = []
        for row in range(min(self.inputs[0].schema.length, _TRIES)):
            request = Request(np.array([row]), {self._name: LOOSE}, probe=True, given=given)
            try:
                image = as_array(plan.read(self.inputs[0], request)[self._name])
                field = field_of(self._plain(image, request))
            except DataError as error:
                errors.append(error)
                continue
            if self.program is None:
                return replace(field, guessed=True)
            sizes = [
                op.sizing
                for op in self.program.operations
                if op.sizing or isinstance(op, ops.Resize)
            ]
            if (self._coded or before.ragged) and not any(sizes):
                return replace(field, shape=(*field.shape[:-2], None, None), stacked=True)
            return replace(field, guessed=before.guessed and not any(sizes))
        if errors:
            raise errors[0]
        return before


def _stacked(images: list[Array]) -> Array:
    """Without transposing images whose channels lie last in memory."""
    if images[0].strides[1] == images[0].itemsize:
        return np.concatenate([image.transpose(0, 2, 3, 1) for image in images]).transpose(
            0, 3, 1, 2
        )
    return np.concatenate(images)
