"""The fields that a transform takes: what each is to torchvision, and how its values go in."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, Ints
from stoker.batch.field import Field
from stoker.batch.rows import from_rows
from stoker.batch.tensors import from_tensor, to_torch
from stoker.batch.values import Values, as_array, objects
from stoker.media.encoded import EncodedItems
from stoker.media.image.boxes import BoundingBoxes
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import ImageDecoder, LazyImages
from stoker.media.image.operations.operation import Size
from stoker.media.image.pixels import Form, Kind, Pixels, as_kind
from stoker.steps.decode.encoded_fields import is_decoded
from stoker.steps.transform.stretches import Input, Result


@dataclass(frozen=True)
class TransformField:
    """One field, as `field` describes it, which the transform gets as `kind`.

    Its first `clip_axes` axes hold frames. With a `decoder`, its values may come encoded.
    """

    name: str
    field: Field
    kind: Kind
    clip_axes: int = 0
    channels_last: bool = False
    decoder: ImageDecoder | None = None

    @property
    def image_shape(self) -> tuple[int | None, ...]:
        shape = self.field.shape[self.clip_axes :]
        is_moved = self.channels_last and len(shape) > 2
        return (*shape[:-3], shape[-1], *shape[-3:-1]) if is_moved else shape

    @property
    def form(self) -> Form | None:
        """The form of its images, or None if kernels cannot take them or it is not known."""
        dtype, shape = self.field.dtype, self.image_shape
        if self.kind == "boxes":
            return Form("boxes", np.dtype(np.float32) if dtype.hasobject else dtype, 4)
        if len(shape) not in (2, 3) or dtype.hasobject:
            return None
        usual = 1 if self.kind == "mask" or len(shape) == 2 else 3
        return Form(
            self.kind, dtype, usual if len(shape) == 2 else shape[0] or usual, self._is_flat(shape)
        )

    @property
    def size(self) -> Size | None:
        height, width = (None, None, *self.image_shape)[-2:]
        return None if height is None or width is None else (height, width)

    @property
    def typical_size(self) -> Size:
        """The size of a square image with the bytes of the one that was measured."""
        frames = math.prod(size or 1 for size in self.field.shape[:-2])
        return (side := max(math.isqrt(self.field.size // frames), 1)), side

    def _is_flat(self, shape: tuple[int | None, ...]) -> bool:
        return len(shape) == 2 and self.kind != "pil"

    def after(self, form: Form, size: Size | None, fixed: bool) -> Field:
        """Return the field once kernels have given its images this form and size."""
        before, clips = self.field, self.field.shape[: self.clip_axes]
        if self.kind == "boxes":
            one_shape = not before.ragged and not before.dtype.hasobject
            return Field(form.dtype, before.shape if one_shape else (*clips, None, 4))
        varies = len(self.image_shape) == 3 and self.image_shape[0] is None
        channels = () if form.flat else (None,) if varies else (form.channels,)
        shape = (*clips, *channels, *(size or (None, None)))
        # Images that were opened with `ragged` stay a list for as long as their sizes may differ.
        stacks = before.stacked or (None not in shape[:-2] and before.kind != "item")
        stacked = None in shape and stacks
        guessed = before.guessed and (not fixed or len(shape) > 2)  # channels may differ still
        result = Field(form.dtype, shape, guessed=guessed, stacked=stacked)
        growth = form.dtype.itemsize / before.dtype.itemsize
        return result.with_measured_size(before.size * growth) if result.ragged else result

    def like(self, seen: Field) -> Field:
        """Return the field after Python parts, given what they have made of one row."""
        counts_vary = self.kind == "boxes" or (
            self.kind == "mask" and self.image_shape[:-2] == (None,)
        )
        if (
            counts_vary
            and (self.field.ragged or self.field.dtype.hasobject)
            and len(seen.shape) > 1
        ):
            return Field(seen.dtype, (None, *seen.shape[1:]), guessed=True)
        return replace(seen, guessed=True)

    def is_encoded(self, values: Values) -> bool:
        """Whether all values are still encoded. Values from `.cache`, for example, are not."""
        if self.decoder is None or not isinstance(values, np.ndarray):
            return self.decoder is not None and not _has_pixels(values)
        return not any(map(is_decoded, values if values.dtype == object else values[:1]))

    def as_input(self, values: Values, sizes: Ints | None) -> Input | list[Any]:
        """Return decoded values as a program's input, or as Python objects if their forms differ.

        `sizes` are those of the images that boxes belong to.
        """
        array, form = as_array(values), self.form
        if self.kind == "pil" and self.field.dtype.hasobject:  # for a dataset's own loader to open
            return list(array)
        if self.kind == "boxes":
            assert form is not None and sizes is not None
            return Input(
                BoundingBoxes([np.asarray(row, form.dtype) for row in array], form.dtype, sizes)
            )
        if array.dtype == object and _are_pillows(array):
            if self.kind != "mask":
                return list(array)
            return replace(self, channels_last=False).as_input(
                objects(map(_as_array, array)), sizes
            )
        if array.dtype != object:
            images, shapes = self._channels_first(array, 1), {(array.dtype, array.ndim - 1)}
        else:
            rows = (self._decoded(row) for row in array)
            images = objects(self._channels_first(row, 0) for row in rows)
            shapes = {(row.dtype, row.ndim) for row in images}
        first = images[0]
        channels = (
            {len(row) for row in images} if first.ndim == 3 and images.dtype == object else {0}
        )
        if len(shapes) > 1 or len(channels) > 1 or first.ndim not in (2, 3):
            return [as_kind(to_torch(np.array(row, order="C")), self.kind) for row in images]
        if first.ndim == 2:
            images = (
                objects(row[None] for row in images) if images.dtype == object else images[:, None]
            )
        if not first.dtype.isnative:
            images = objects(row.astype(row.dtype.newbyteorder("=")) for row in images)
        found = Form(self.kind, images[0].dtype, len(images[0]), self._is_flat(first.shape))
        return Input(Pixels(images, found))

    def _decoded(self, row: Any) -> Array:
        if self.decoder is None or is_decoded(row):
            return np.asarray(row)
        source = LazyImages(EncodedItems.of(objects([row])), self.decoder, None)
        return Canvas(source).render().values[0]  # type: ignore[no-any-return]

    def _channels_first(self, array: Array, batch_axes: int) -> Array:
        has_channels = self.channels_last and array.ndim - batch_axes > 2
        return np.moveaxis(array, -1, -3) if has_channels else array


def _are_pillows(rows: Array) -> bool:
    """Whether the rows are Pillow's images, or lists of them."""
    from PIL import Image

    items = (item for row in rows for item in (row if isinstance(row, list) else [row]))
    return isinstance(next(filter(lambda item: item is not None, items), None), Image.Image)


def _has_pixels(values: Any) -> bool:
    return isinstance(values.values, np.ndarray) and values.values.ndim > 1


def as_rows(result: Result) -> Array:
    """Return what a program has made as the rows of a table."""
    if not isinstance(result, list):
        return result.arrays()
    return as_array(from_rows(list(map(_as_array, result))))


def _as_array(item: Any) -> Array:
    from PIL import Image

    if isinstance(item, Image.Image):
        return np.moveaxis(np.atleast_3d(np.array(item)), -1, 0)
    if isinstance(item, torch.Tensor | np.ndarray):
        return from_tensor(item) if isinstance(item, torch.Tensor) else item
    if isinstance(item, list | tuple) and item:
        views = [_as_array(view) for view in item]
        if len({(view.shape, view.dtype) for view in views}) == 1:
            return np.stack(views)
    raise TypeError(
        f"the transform returned a {type(item).__name__}, not one image or several of one shape. "
        "Use .map, or give the field several names with .select and transform each."
    )
