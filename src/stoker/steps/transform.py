"""The step that runs a transform: fused if it is known, and else image by image in Python."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch import buffers, generators
from stoker.batch.box import LOOSE, Box, Wanted
from stoker.batch.field import Field
from stoker.batch.rows import field_of, from_rows
from stoker.batch.tensors import to_torch
from stoker.batch.values import Batch, Values, as_array, objects
from stoker.codecs.images import BadImage, RowsNeeded, decode_image
from stoker.errors import DataError
from stoker.images.canvas import Unsupported
from stoker.images.program import Program
from stoker.images.recognition import NoFastPath, compile_program, first_random_name
from stoker.steps import plan
from stoker.steps.shapes import fit
from stoker.steps.step import Needs, Reading, Request, Step

_TRIES = 16  # rows that may be unreadable before one shows the result
_DECODE_COST = 1 << 20  # bytes that could be copied in the time that an image takes to decode
_ENCODED = Box(form="encoded")


class Transform(Step):
    """Applies a torchvision transform to one field.

    With `pil`, the transform gets an array as a PIL image, as in torchvision's datasets. `program`
    is the fused form of the transform. If there is none, `obstacle` says why.
    """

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
        self._is_encoded_input = _is_encoded(before)
        self._pil, self._channels_last = (
            pil or self._is_encoded_input,
            channels_last and not self._is_encoded_input,
        )
        self.program: Program | None = None
        self.obstacle = f"its rows have {len(before.shape)} axes"
        single = before.kind == "image" or before.shape in ((), (None,))
        if single if self._is_encoded_input else len(before.shape) in (2, 3):
            try:
                self.program = compile_program(transform, self._pil)
            except NoFastPath as obstacle:
                self.obstacle = str(obstacle)
        self.schema = inner.schema
        with generators.preserve_rng_state():
            field = self._learn(before, given)
        self.schema = inner.schema.changing(
            {name: field},
            effort=max(inner.schema.effort, _DECODE_COST if self._is_encoded_input else 0),
            random=inner.schema.random or first_random_name(transform),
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
            values = self._run_fused(images, request, box.unscaled) if len(images) else objects([])
        except Unsupported:
            values = self._run_in_python(images, request)
        batch[self._name] = fit(values, box, self, request, self._name)
        return batch

    def describe(self, wanted: Wanted) -> str:
        if self._name not in wanted:
            return ""
        return "transform, fused" if self.program else f"transform, in Python since {self.obstacle}"

    def parameters(self) -> object:
        # The program has the transform's options as they were, even if they were changed since.
        return self._name, self._transform, self._channels_last, repr(self.program)

    def scaling(self, name: str) -> tuple[Array, Array] | None:
        if name != self._name:
            return self.inputs[0].scaling(name)
        field = self.schema.fields[name]
        from_bytes = self._is_encoded_input or self.inputs[0].schema.fields[name].dtype == np.uint8
        to_floats = field.dtype == np.float32 and len(field.shape) == 3 and not field.ragged
        if self.program and from_bytes and to_floats:
            return self.program.scaling(field.shape[0] or 1)
        return None

    def _run_fused(self, images: Array, request: Request, unscaled: bool) -> Values:
        """Run the compiled program on a batch. Raises `Unsupported` if it cannot take it."""
        if self.program is None:
            raise Unsupported
        program = self.program.unscaled() if unscaled else self.program
        field, draws = self.schema.fields[self._name], program.draw(request.keys_for(self))

        def load(place: int, reach: RowsNeeded | None) -> Array:
            return self._planes(self._pixels(images[place], request, place, reach)[None])

        result: Values
        if images.dtype != object:
            result = program.run(self._planes(images), draws).render()
        elif program.has_fixed_size:
            shape: Any = (len(images), *(1, *field.shape)[-3:])
            result = buffers.empty(shape, np.dtype(np.uint8) if unscaled else field.dtype)
            program.run_into(result, load, draws)
        else:
            result = program.run_each(load, draws)
        if len(field.shape) == 2 and isinstance(result, np.ndarray):  # without a channel axis
            return objects(row[0] for row in result) if result.dtype == object else result[:, 0]
        return result

    def _planes(self, images: Array) -> Array:
        """Return images as [images, channels, height, width]."""
        if images.ndim == 3:
            return images[:, None]
        return images.transpose(0, 3, 1, 2) if self._channels_last else images

    def _pixels(self, image: Any, request: Request, place: int, reach: RowsNeeded | None) -> Array:
        """One row as an array. An encoded one is decoded to [channels, height, width]."""
        if not self._is_encoded_input or np.ndim(image) == 3:
            return np.asarray(image)
        try:
            if not isinstance(image, bytes | np.ndarray):
                message = f"expected an encoded image, found {image!r:.60}. Open paths in .map."
                raise BadImage(message)
            return decode_image(np.frombuffer(image, np.uint8), reach).transpose(2, 0, 1)
        except BadImage as error:
            raise plan.error_at(self.inputs[0], request, place, self._name, str(error)) from error

    def _run_in_python(self, images: Array, request: Request) -> Values:
        """Call the transform itself on each image."""
        return from_rows(
            [self._transform_one(image, request, place) for place, image in enumerate(images)]
        )

    def _transform_one(self, image: Any, request: Request, place: int) -> Any:
        from PIL import Image

        pixels = self._pixels(image, request, place, None)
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
        """Learn the output field by calling the transform on the first readable row."""
        errors: list[DataError] = []
        for row in range(min(self.inputs[0].schema.length, _TRIES)):
            request = Request(np.array([row]), {self._name: LOOSE}, probe=True, given=given)
            try:
                image = as_array(plan.read(self.inputs[0], request)[self._name])
                field = field_of(self._run_in_python(image, request))
            except DataError as error:
                errors.append(error)
                continue
            self._check_program(image[0], request)
            if self.program is None:
                return replace(field, guessed=True)
            if self.program.has_fixed_size:
                return replace(field, guessed=False)
            if self._is_encoded_input or before.ragged:
                return replace(field, shape=(*field.shape[:-2], None, None), stacked=True)
            return replace(field, guessed=before.guessed)
        if errors:
            raise errors[0]
        return before

    def _check_program(self, image: Any, request: Request) -> None:
        """Give up a random program that cannot take such images.

        torchvision would stand in for it on Stoker's threads, whose draws from the global
        generator no seed can replay. As the user's own Python, it is seeded for each batch.
        """
        if self.program is not None and self.program.draws:
            planes = self._planes(self._pixels(image, request, 0, None)[None])
            try:
                self.program.run(planes, self.program.draw(request.keys_for(self))).render()
            except Unsupported:
                self.program = None
                self.obstacle = f"its options are not known for images of {planes.dtype}"


def _is_encoded(field: Field) -> bool:
    run_of_bytes = field.dtype == np.uint8 and field.shape == (None,)
    return run_of_bytes or field.kind in ("image", "bytes", "text")
