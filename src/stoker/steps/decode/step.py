"""`decode`: a field of paths or of encoded bytes becomes a field of images."""

import copy
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, slices
from stoker.batch import buffers, generators
from stoker.batch.box import LOOSE, Box, Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, FilePath, FilePaths, Values, as_array, objects
from stoker.errors import BadItem, DataError
from stoker.media.encoded import EncodedItems
from stoker.media.image.canvas import Canvas
from stoker.media.image.decoding import BYTES, ImageDecoder, LazyImages
from stoker.media.image.pixel_cache import PixelCache
from stoker.query import plan
from stoker.query.shapes import fit
from stoker.query.step import Needs, Reading, Request, Step, rewritten
from stoker.sources.segments import HIDDEN
from stoker.steps.decode.clips import Clips
from stoker.steps.decode.encoded_fields import ENCODED, can_hold_images, is_decoded
from stoker.steps.decode.root import Root
from stoker.steps.probing import TRIES
from stoker.storage.listing import absolute

_EFFORT = 2  # for each byte. Decoding takes more, but most epochs find their pixels cached.


class Decode(Step):
    """Decodes a field, or passes it on encoded to a step that would rather decode it itself.

    Text is taken as a path under `root`. Without a `root`, text is an error unless the input gives
    `FilePaths`. With `ragged`, a batch may hold images of several sizes. A field that an earlier
    step decodes is taken from that step still encoded.
    """

    def __init__(
        self,
        inner: Step,
        decoder: ImageDecoder,
        root: Root | None = None,
        given: Batch | None = None,
        ragged: bool = False,
    ) -> None:
        self.inputs, self._decoder, self._name, self._root = (inner,), decoder, decoder.name, root
        before = inner.schema.field(self._name)
        if before.kind == "image" and (earlier := decodes_of(inner, self._name)):
            lead, ragged = before.shape[: earlier[0]._axes], ragged or not before.stacked
            self._asked, self._root = ENCODED, None  # the earlier steps make the paths whole
            if root and root.is_given:
                moved: dict[Step, Step] = {each: each._under(root) for each in earlier}
                self.inputs = (rewritten(inner, lambda step: moved.get(step, step)),)
        elif can_hold_images(before):
            lead = before.shape[:-1] if before.dtype == np.uint8 else before.shape
            self._asked = LOOSE
        else:
            message = f"expected paths, bytes or records of them, found {before}."
            raise DataError(f"{message} It needs no .decode.", field=self._name)
        self._axes: int = len(lead)
        self._bytes_are_paths = False
        with generators.preserve_rng_state():
            first = self._first_image(given)
        pages, channels = first.shape[:2]
        self._has_pages = pages > 1
        shape = (*lead, *[None] * self._has_pages, channels, None, None)
        frames = int(np.prod([size or 1 for size in lead]))
        field = Field(first.dtype, shape, "image", stacked=not ragged, mode=decoder.mode)
        field = replace(field, guessed=before.guessed and bool(lead))
        schema = inner.schema.changing(
            {self._name: field.with_measured_size(first.nbytes * frames)},
            hidden=inner.schema.hidden - ({self._name} if self._name in HIDDEN else set()),
            effort=inner.schema.effort + _EFFORT * first.nbytes * frames,
        )
        # The depth seeds the draws of later steps. Decoding leaves it alone, so that a seed gives
        # the same results in every release.
        self.schema = replace(schema, depth=inner.schema.depth)
        keeps = given is None and not inner.schema.random
        self._cache = PixelCache(schema.length * frames, first.nbytes) if keeps else None

    @property
    def decoder(self) -> ImageDecoder:
        return self._decoder

    def read(self, request: Request) -> Reading:
        box = request.wanted.get(self._name)
        if box is None:
            [batch] = yield Needs([(self.inputs[0], request)])
            return batch
        passes_on = box.form == "encoded" and box.whole
        asked = request.of(request.wanted | {self._name: self._asked})
        [batch] = yield Needs([(self.inputs[0], asked)], bulky=not passes_on)
        values = self._with_paths(self._still_encoded(batch[self._name]))
        batch[self._name] = values if passes_on else self._decoded(values, box, request)
        return batch

    def describe(self, wanted: Wanted) -> str:
        if self._name not in wanted:
            return ""
        return "decoded on all cores" + ", and kept as far as the budget allows" * bool(self._cache)

    def parameters(self) -> object:
        decoder = self._decoder
        return (
            self._name,
            decoder.mode,
            decoder.refuses,
            decoder.turns_tiffs,
            self._root and self._files_now(),
        )

    def for_one_pass(self) -> Step:
        step = copy.copy(self)
        step._cache = None
        return step

    def how_to_allow_shapes(self, name: str) -> str | None:
        if name != self._name:
            return super().how_to_allow_shapes(name)
        return (
            f"pass ragged=True to .decode or ragged=[{name!r}] to stoker.open, whichever decodes it"
        )

    def refusing(self, losses: tuple[str, ...]) -> "Decode":
        """Return a copy that refuses these kinds of loss. It keeps nothing that this one took."""
        step = copy.copy(self)
        step._decoder = ImageDecoder(self._name, self._decoder.mode, losses)
        step._cache = copy.copy(self._cache)  # which starts empty
        return step

    def _under(self, root: Root) -> "Decode":
        step = copy.copy(self)
        step._root = root
        return step

    def _still_encoded(self, values: Values) -> Values:
        if self._asked.form == "encoded" and any(map(is_decoded, as_array(values[:1]))):
            raise decoded_too_early(self._name)
        return values

    def _files_now(self) -> str:
        """Return a hash of the files that the rows name, which no source knows of."""
        digest, rows = hashlib.blake2b(), np.arange(self.schema.length)
        for part in slices(len(rows), 1024):
            values = as_array(
                self._with_paths(plan.read_field(self.inputs[0], self._name, rows[part], LOOSE))
            )
            frames = Clips.apart(values, self._axes)[0]
            images = EncodedItems.of(objects(x for x in frames if isinstance(x, FilePath)))
            digest.update(images.lasting_keys().tobytes())
        return digest.hexdigest()

    def _with_paths(self, values: Values) -> Values:
        """Turn whatever names a file into a `FilePath`."""
        if self._root is None or isinstance(values, FilePaths):
            return values
        field = self.inputs[0].schema.fields[self._name]
        if (
            field.kind in ("bytes", "array")
            and field.dtype.kind != "U"
            and not self._bytes_are_paths
        ):
            return values
        array = as_array(values)
        return objects(map(self._as_path, array.ravel().tolist())).reshape(array.shape)

    def _as_path(self, item: Any) -> Any:
        if isinstance(item, list):
            return list(map(self._as_path, item))
        if isinstance(item, dict) and item.get("bytes") is None:
            item = item.get("path", item)
        if isinstance(item, str | os.PathLike) or (
            self._bytes_are_paths and isinstance(item, bytes)
        ):
            path = os.path.expanduser(os.fsdecode(item))
            return item if "\0" in path or not self._root else FilePath(self._root.join(path))
        return item

    def _decoded(self, values: Values, box: Box, request: Request) -> Values:
        frames, clips = Clips.apart(values, self._axes) if self._axes else (values, None)
        if not len(frames):
            return fit(objects([]), box, self, request, self._name)
        cache = None if request.probe else self._cache
        with locating(self.inputs[0], self._name, request, frames, clips.rows if clips else None):
            if self._decoder.mode == "stored":
                images = self._stored(frames, cache)
            else:
                source = LazyImages(EncodedItems.of(frames), self._decoder, cache)
                if box.form == "shape" and clips is None:
                    return box.cut_shapes(np.insert(source.sizes, 0, source.form.channels, axis=1))
                images = Canvas(source).render().values
        if clips is not None:
            images = joined_clips(clips, images, self, request, self._name)
        return fit(images, box, self, request, self._name)

    def _stored(self, frames: Values, cache: PixelCache | None) -> Array:
        field = self.schema.fields[self._name]
        images = self._decoder.stored(frames, cache, field.dtype)
        for place, image in enumerate(images):
            (pages, channels), expected = image.shape[:2], field.shape[-3]
            if (image.dtype, channels) != (field.dtype, expected) or pages > 1 > self._has_pages:
                error = BadItem(
                    f"it has {pages} page(s) of {channels} channel(s) of {image.dtype}, but the "
                    f"first image has {'several pages' if self._has_pages else 'one page'} of "
                    f"{expected} of {field.dtype}. Open the two kinds apart, or pass mode='L' or "
                    "'RGB' to stoker.open or .decode."
                )
                error.position = place
                raise error
        images = [image if self._has_pages else image[0] for image in images]
        if len({image.shape for image in images}) > 1:
            return objects(np.array(image, order="C") for image in images)
        return np.stack(images, out=buffers.empty((len(images), *images[0].shape), field.dtype))

    def _first_image(self, given: Batch | None) -> Array:
        """Return the first readable image as [pages, channels, height, width], or a stand-in.

        Bad files are skipped here, so that they fail when their rows are read and `on_error`
        applies.
        """
        inner, mode = self.inputs[0], self._decoder.mode
        errors: list[DataError] = []
        values: Values | None = None
        for row in range(min(inner.schema.length, TRIES)):
            request = Request(np.array([row]), {self._name: self._asked}, probe=True, given=given)
            try:
                values = self._still_encoded(plan.read(inner, request)[self._name])
                self._bytes_are_paths = self._root is not None and _is_path_as_bytes(values)
                frames = self._with_paths(values)
                frames = Clips.apart(frames, self._axes)[0][:1] if self._axes else frames
                with locating(inner, self._name, request, frames):
                    if len(frames) and mode == "stored":
                        return self._decoder.stored(frames, None, None)[0]
                    if len(frames):
                        size = LazyImages(EncodedItems.of(frames), self._decoder, None).sizes[0]
                        return np.broadcast_to(np.uint8(0), (1, len(mode), *size))
            except DataError as error:
                errors.append(error)
        field = inner.schema.fields[self._name]
        is_declared = isinstance(values, FilePaths) or (field.mode and field.kind != "image")
        if errors and (mode == "stored" or not is_declared):
            raise errors[0]
        return np.zeros((1, 1 if mode == "L" else 3, 256, 256), BYTES)


def decodes_of(step: Step, name: str) -> list[Decode]:
    """Return the steps that have last decoded a field, under whatever name."""
    if isinstance(step, Decode) and step.decoder.name == name:
        return [step]
    return [found for inner, old in step.fields_behind(name) for found in decodes_of(inner, old)]


def decoded_too_early(name: str) -> DataError:
    message = (
        "an earlier step, such as .cache, .crop or .map, has taken it as colours. To keep a mask's "
        "classes, pass mode='stored' to stoker.open, or call .decode(field, 'stored') before that."
    )
    return DataError(message, field=name)


def _is_path_as_bytes(values: Values) -> bool:
    """Whether the first value is a path in bytes, as HDF5 holds text, and not an image."""
    item = next(iter(as_array(values).flat), None)
    item = item[0] if isinstance(item, list) and item else item
    if not isinstance(item, bytes):
        return False
    return item.decode("utf-8", "replace").isprintable() and 0 < len(item) < 4096


@contextmanager
def locating(
    step: Step, name: str, request: Request, frames: Values, rows: Ints | None = None
) -> Iterator[None]:
    """Turn a `BadItem` into a `DataError` with its file and row. `rows` has each frame's row."""
    try:
        yield
    except BadItem as bad:
        place = bad.position if rows is None else int(rows[bad.position])
        error = plan.error_at(step, request, place, name, str(bad))
        [item] = as_array(frames[bad.position : bad.position + 1])
        if isinstance(item, FilePath) and item != error.tagged_path:
            listed = f" (It is listed in {error.path}.)" if error.path else ""
            error = DataError(f"{bad}{listed}", absolute(item), name, error.row)
        raise error from bad


def joined_clips(clips: Clips, frames: Array, step: Step, request: Request, name: str) -> Array:
    if (odd := clips.odd_row(frames)) is not None:
        message = "its frames differ in size. Give them one with Resize in .transform."
        raise plan.error_at(step, request, odd, name, message)
    return clips.together(frames)
