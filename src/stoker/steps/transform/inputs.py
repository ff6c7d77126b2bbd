"""Turns a table's values into the inputs of a program, and its results back into rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, Ints, ints
from stoker.batch.rows import from_rows
from stoker.batch.tensors import from_tensor, to_torch
from stoker.batch.values import Values, as_array, objects
from stoker.media.encoded import EncodedItems
from stoker.media.image.bounding_boxes import BoundingBoxes
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import ImageDecoder, LazyImages
from stoker.media.image.pixels import Form, Pixels, as_kind
from stoker.media.item_cache import KeptItems
from stoker.steps.decode.encoded_fields import is_decoded
from stoker.steps.transform.boxes import check_boxes
from stoker.steps.transform.fields import TransformField
from stoker.steps.transform.stretches import Input, Result, Stretch

Images = Input | list[Any]  # Python objects if they have no form in common


@dataclass(frozen=True)
class Keeping:
    """The first stages of a transform for an encoded field, and where their result is kept."""

    head: Stretch
    kept: KeptItems | None


def images_of(field: TransformField, values: Values, keeping: Keeping | None) -> Images:
    """Return a field of images or masks. Encoded ones are decoded when they are rendered."""
    if field.decoder is not None and _are_encoded(values):
        return _lazily_decoded(field.decoder, values, keeping)
    rows = as_array(values)
    if field.kind == "pil" and field.field.dtype.hasobject:  # for a dataset's loader to open
        return list(rows)
    if rows.dtype == object and _are_pil_images(rows):
        if field.kind != "mask":
            return list(rows)
        field = replace(field, channels_last=False)
        rows = objects(map(as_planes, rows))
    return _from_arrays(field, rows)


def boxes_of(field: TransformField, values: Values, images: Images) -> Input:
    """Return a field of bounding boxes, which lie in `images`."""
    check_boxes(values)
    assert field.form is not None
    dtype = field.form.dtype
    rows = [np.asarray(row, dtype) for row in as_array(values)]
    return Input(BoundingBoxes(rows, dtype, sizes_of(images)))


def sizes_of(images: Images) -> Ints:
    if isinstance(images, Input):
        return images.source.sizes
    frames = (each[0] if isinstance(each, list) else each for each in images)
    return ints([each.shape[-2:] if hasattr(each, "shape") else each.size[::-1] for each in frames])


def as_rows(result: Result) -> Array:
    """Return what a program has made as the rows of a table."""
    if not isinstance(result, list):
        return result.arrays()
    return as_array(from_rows(list(map(as_planes, result))))


def labels_as_rows(field: TransformField, result: Result) -> Array:
    """Like `as_rows`. Text stays in lists, and an empty list shows no type."""
    assert isinstance(result, list)
    rows = [from_tensor(row) if isinstance(row, torch.Tensor) else row for row in result]
    if (dtype := field.field.dtype).hasobject:
        return objects(rows)
    return objects(
        np.asarray(row, None if np.size(row) else getattr(row, "dtype", dtype)) for row in rows
    )


def _are_encoded(values: Any) -> bool:
    """Whether all values are still encoded. Values from `.cache`, for example, are not."""
    if not isinstance(values, np.ndarray):
        return not (isinstance(values.values, np.ndarray) and values.values.ndim > 1)
    return not any(map(is_decoded, values if values.dtype == object else values[:1]))


def _are_pil_images(rows: Array) -> bool:
    """Whether the rows are Pillow's images, or lists of them."""
    from PIL import Image

    items = (item for row in rows for item in (row if isinstance(row, list) else [row]))
    return isinstance(next((item for item in items if item is not None), None), Image.Image)


def _lazily_decoded(decoder: ImageDecoder, values: Values, keeping: Keeping | None) -> Input:
    items = EncodedItems.of(values)
    if keeping is None or not keeping.head.stop:
        return Input(LazyImages(items, decoder, keeping.kept if keeping else None))
    head = keeping.head
    source = LazyImages(items, decoder, keeping.kept, head.operation, head.forms[0])
    if not head.keeps_info:
        source.infos = None
    return Input(source, skip=head.stop, original=decoder.form)


def _from_arrays(field: TransformField, rows: Array) -> Images:
    if rows.dtype == object:
        images = objects(_channels_first(field, _decoded(field, row), 0) for row in rows)
        are_alike = len({(image.dtype, image.ndim, image.shape[:-2]) for image in images}) == 1
    else:
        images = _channels_first(field, rows, 1)
        are_alike = True
    first = images[0]
    if not are_alike or first.ndim not in (2, 3):
        return [as_kind(to_torch(np.array(image, order="C")), field.kind) for image in images]
    if first.ndim == 2:
        images = objects(x[None] for x in images) if images.dtype == object else images[:, None]
    if not first.dtype.isnative:
        images = objects(image.astype(image.dtype.newbyteorder("=")) for image in images)
    form = Form(field.kind, images[0].dtype, len(images[0]), field.is_flat(first.shape))
    return Input(Pixels(images, form))


def _decoded(field: TransformField, row: Any) -> Array:
    """For a batch in which only some rows are still encoded."""
    if field.decoder is None or is_decoded(row):
        return np.asarray(row)
    source = LazyImages(EncodedItems.of(objects([row])), field.decoder, None)
    return Canvas(source).render().values[0]  # type: ignore[no-any-return]


def _channels_first(field: TransformField, array: Array, batch_axes: int) -> Array:
    has_channels = field.channels_last and array.ndim - batch_axes > 2
    return np.moveaxis(array, -1, -3) if has_channels else array


def as_planes(item: Any) -> Array:
    """Return what a transform takes or makes as an array, with a PIL image's channels first."""
    from PIL import Image

    if isinstance(item, Image.Image):
        return np.moveaxis(np.atleast_3d(np.array(item)), -1, 0)
    if isinstance(item, torch.Tensor | np.ndarray):
        return from_tensor(item) if isinstance(item, torch.Tensor) else item
    if isinstance(item, list | tuple) and item:
        views = [as_planes(view) for view in item]
        if len({(view.shape, view.dtype) for view in views}) == 1:
            return np.stack(views)
    raise TypeError(
        f"the transform returned a {type(item).__name__}, not one image or several of one shape. "
        "Use .map, or give the field several names with .select and transform each."
    )
