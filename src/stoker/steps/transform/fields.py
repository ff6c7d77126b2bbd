"""The fields that a transform takes: what each is to torchvision, and what it will become."""

import math
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from stoker.batch.field import Field
from stoker.batch.values import Batch
from stoker.media.image.decoding import ImageDecoder, mode_of
from stoker.media.image.operations.operation import Operation, Size
from stoker.media.image.pixels import Form, Kind
from stoker.query.step import Step
from stoker.steps.decode.step import decodes_of
from stoker.steps.transform.boxes import implied_labels, instance_masks
from stoker.steps.transform.labels import Roles
from stoker.steps.transform.options import TransformOptions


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
    is_listed: bool = False  # whether they are images that were decoded with `ragged`
    has_instances: bool = False  # whether it is a mask with a plane for each box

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
        channels = usual if len(shape) == 2 else shape[0] or usual
        return Form(self.kind, dtype, channels, self.is_flat(shape))

    @property
    def size(self) -> Size | None:
        height, width = (None, None, *self.image_shape)[-2:]
        return None if height is None or width is None else (height, width)

    @property
    def typical_size(self) -> Size:
        """The size of a square image with the bytes of the one that was measured."""
        frames = math.prod(size or 1 for size in self.field.shape[:-2])
        side = max(math.isqrt(self.field.size // frames), 1)
        return side, side

    def is_flat(self, shape: tuple[int | None, ...]) -> bool:
        return len(shape) == 2 and self.kind != "pil"

    def after_kernels(self, operation: Operation, form: Form) -> Field:
        """Return the field once `operation` has left its images in `form`."""
        before, clips = self.field, self.field.shape[: self.clip_axes]
        if self.kind == "boxes":
            one_shape = not before.ragged and not before.dtype.hasobject
            shape = before.shape if one_shape else (*clips, None, 4)
            return Field(form.dtype, shape, dimensions=before.dimensions)
        varies = len(self.image_shape) == 3 and self.image_shape[0] is None
        channels = () if form.flat else (None,) if varies else (form.channels,)
        shape = (*clips, *channels, *(operation.size_after(self.size) or (None, None)))
        stacked = None in shape and not self._stays_a_list(operation, shape)
        fixes_size = operation.size_after(None) is not None
        guessed = before.guessed and (not fixes_size or len(shape) > 2)  # channels may differ still
        result = Field(form.dtype, shape, guessed=guessed, stacked=stacked)
        growth = form.dtype.itemsize / before.dtype.itemsize
        return result.with_measured_size(before.size * growth) if result.ragged else result

    def _stays_a_list(self, operation: Operation, shape: tuple[int | None, ...]) -> bool:
        """Whether results of several sizes are what the user has asked for, and not an error."""
        if self.is_listed or self.field.stacked:
            return self.is_listed
        draws_sizes = self.field.ragged and operation.size_after(self.typical_size) is None
        return draws_sizes or None in shape[:-2]

    def after_python(self, seen: Field, sizes_vary: bool) -> Field:
        """Return the field after Python stages, given what they have made of one row.

        If their results' `sizes_vary`, images that came as a list stay one.
        """
        before, shape = self.field, list(seen.shape)
        if self.kind == "labels":  # the code may have given them other numbers
            is_same = before.dtype.hasobject or seen.dtype == before.dtype
            return replace(before, is_presumed=True) if is_same else Field(seen.dtype, before.shape)
        is_stack_of_masks = self.kind == "mask" and self.image_shape[:-2] == (None,)
        is_ragged = before.ragged or before.dtype.hasobject
        if (self.kind == "boxes" or is_stack_of_masks) and is_ragged and len(shape) > 1:
            shape[0] = None
        if self.kind == "boxes":
            return Field(seen.dtype, tuple(shape), guessed=True, dimensions=before.dimensions)
        if sizes_vary and (self.is_listed or is_stack_of_masks) and len(shape) > 1:
            shape[-2:] = None, None
        return replace(seen, shape=tuple(shape), guessed=True).with_measured_size(seen.size)

    def with_any_count(self) -> "TransformField":
        """Return a field of objects whose rows differ in length, since some may be dropped."""
        field, axis = self.field, self.clip_axes
        if self.kind == "boxes":
            field = replace(field, shape=(*field.shape[:axis], None, 4))
        elif len(field.shape) > axis and not (self.kind == "mask" and self.channels_last):
            field = replace(field, shape=(*field.shape[:axis], None, *field.shape[axis + 1 :]))
        return replace(self, field=field)


def describe_fields(
    step: Step, options: TransformOptions, expects_pil: bool, drops_boxes: bool, given: Batch | None
) -> list[TransformField]:
    """Return the fields of `step` that `options` name. The first image says which axes are frames.

    Decoded frames in a window are a tensor, unless the transform shows that it `expects_pil`.
    """
    clip_axes = max(len(step.schema.field(options.images[0]).shape) - 3, 0)
    images = [_image(step, name, options, expects_pil, clip_axes) for name in options.images]
    masks = [_mask(name, step.schema.field(name), images[0]) for name in options.masks]
    boxes = [TransformField(n, step.schema.field(n), "boxes", clip_axes) for n in options.boxes]
    names = [
        *options.labels,
        *(implied_labels(step.schema, options) if drops_boxes or options.labels else ()),
    ]
    labels = [TransformField(n, step.schema.field(n), "labels", clip_axes) for n in names]
    # Masks come as their images do.
    masks = [replace(x, is_listed=images[0].is_listed or _is_listed(step, x.name)) for x in masks]
    if drops_boxes or labels:
        stacks = instance_masks(step, options, given) if len(boxes) == 1 else []
        masks = [
            replace(x, has_instances=True).with_any_count() if x.name in stacks else x
            for x in masks
        ]
        boxes, labels = ([each.with_any_count() for each in some] for some in (boxes, labels))
    return [*images, *masks, *boxes, *labels]


def roles_of(fields: list[TransformField], options: TransformOptions) -> Roles:
    kinds = {k: tuple(n for n, x in enumerate(fields) if x.kind == k) for k in get_args(Kind)}
    instances = tuple(n for n, each in enumerate(fields) if each.has_instances)
    implied = len(fields) - len(options.names)
    names = tuple(each.name for each in fields)
    return Roles(names, kinds["mask"], kinds["boxes"], kinds["labels"], instances, implied)


def _image(
    step: Step, name: str, options: TransformOptions, expects_pil: bool, clip_axes: int
) -> TransformField:
    field = step.schema.field(name)
    has_pillows_mode = mode_of(field) in ("RGB", "L")
    is_whole = has_pillows_mode and field.kind == "item"
    kind: Kind = "tensor"
    if options.pil or is_whole or (has_pillows_mode and expects_pil and field.dtype == np.uint8):
        kind = "pil"
    elif options.masks or options.boxes:
        kind = "image"  # beside these, `fill=` and `ToDtype` know an image as `tv_tensors.Image`
    channels_last = options.channels_last and mode_of(field) is None
    decoder = _decoder_of(step, name) if is_whole else None
    is_listed = _is_listed(step, name)
    return TransformField(name, field, kind, clip_axes, channels_last, decoder, is_listed)


def _is_listed(step: Step, name: str) -> bool:
    field = step.schema.field(name)
    is_asked = (not each.schema.fields[each.name].stacked for each in decodes_of(step, name))
    return not field.stacked and (field.kind == "item" or any(is_asked))


def _mask(name: str, field: Field, image: TransformField) -> TransformField:
    channels_last = False
    if image.channels_last and len(field.shape) - image.clip_axes == 3:
        # Beside such images, masks are as often [objects, height, width].
        fits_only_so = field.shape[-3:-1] == image.size != field.shape[-2:]
        channels_last = fits_only_so or field.shape[-1] == 1
    return TransformField(name, field, "mask", image.clip_axes, channels_last)


def _decoder_of(step: Step, name: str) -> ImageDecoder | None:
    """Return the decoder of the steps that decode a field, if they all do it in one way."""
    media = [each.medium for each in decodes_of(step, name)]
    return media[0] if len(set(media)) == 1 and isinstance(media[0], ImageDecoder) else None
