"""Decodes a batch of images just before their passes run, unless they are in the cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, DType, Ints, address, offsets_of
from stoker.batch import buffers
from stoker.batch.values import Blobs, Values
from stoker.codecs.images import UNSET_MODE, Loss, decode_into, open_image, read_headers
from stoker.errors import BadItem
from stoker.media.encoded import EncodedItems
from stoker.media.image.canvas import Canvas
from stoker.media.image.pixel_cache import PixelCache
from stoker.media.image.pixels import Form, Infos
from stoker.media.image.stored import decode_stored
from stoker.runtime.notices import notice
from stoker.runtime.threads import parallel_map
from stoker.storage.page_cache import ColdDetector

MODES = ("RGB", "L", "stored")
BYTES = np.dtype(np.uint8)
# Costs are given as the number of bytes that could be copied in the same time.
_DECODE_COST = 4  # of decoding one byte
_CALL_COST = 1 << 16  # of opening a file and calling a decoder


@dataclass
class ImageDecoder:
    """Decodes the images of the field `name`.

    It `refuses` images for which `mode` means certain kinds of `Loss`, and `tells` of others.
    """

    name: str
    mode: str
    refuses: tuple[str, ...] = ()
    tells: bool = False
    salt: int = 0  # keeps apart the keys of pipelines that share a cache
    as_stored: bool = False  # whether only files that already have the mode are accepted
    turns_tiffs: bool = False  # whether "stored" follows a TIFF's orientation, as other modes do
    failed: set[int] = field(default_factory=set)  # the first words of bad images' keys
    _told: set[str] = field(default_factory=set)
    _cold: ColdDetector | None = None

    @staticmethod
    def of(name: str, mode: str | None) -> "ImageDecoder":
        """Return the decoder for a user's `mode`. Without one, only photos become RGB."""
        if mode is None or mode == UNSET_MODE:
            return ImageDecoder(name, "RGB", refuses=("values",), tells=True)
        if mode not in MODES:
            raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
        return ImageDecoder(name, mode)

    @property
    def form(self) -> Form:
        return Form("pil", BYTES, len(self.mode))

    def read(self, images: EncodedItems, versions: Ints) -> Blobs:
        if self._cold is None:
            self._cold = ColdDetector(images.path(0) or "", cold=False)
        return images.read(versions, self._cold)

    def check(self, loss: Loss, path: str | None) -> None:
        """Raise `BadItem` for a loss that it refuses."""
        remedy = "Pass mode='stored' to stoker.open or .decode to get what the file holds"
        if loss.kind in self.refuses:
            other = ", or mode='RGB' to convert it as Pillow does" * (self.mode == "RGB")
            raise BadItem(f"it has {loss.description}. {remedy}{other}.")
        if self.tells and loss.kind not in self._told:
            self._told.add(loss.kind)
            notice(f"{path or f'An image in {self.name!r}'} has {loss.description}. {remedy}.")

    def stored(self, values: Values, cache: PixelCache | None, dtype: DType | None) -> list[Array]:
        """Return each image as its file holds it, as [pages, channels, height, width].

        The arrays may be the cache's own memory. Only images of `dtype` are cached, and their
        entries hold a shape and a size in bytes where other entries hold a view.
        """
        images = EncodedItems.of(values)
        versions = images.versions()
        keys = images.keys(versions)
        views = cache.find(keys) if cache else np.zeros((len(images), 7), np.int64)
        missing = np.flatnonzero(views[:, 0] == 0)
        with _places_among(missing):
            files = self.read(images.take(missing), versions[missing]) if len(missing) else None

        def load(place: int) -> Array:
            start, *shape, size = views[place, :6].tolist()
            if cache and start and dtype is not None:
                return cache.at(start, size).view(dtype).reshape(shape)
            assert files is not None
            with _places_among(np.array([place])):
                array = decode_stored(
                    _blob(files, int(np.searchsorted(missing, place))), self.turns_tiffs
                )
            if (
                cache
                and array.dtype == dtype
                and (start := cache.claim(np.array([array.nbytes]))[0])
            ):
                cache.at(start, array.nbytes).view(dtype).reshape(array.shape)[...] = array
                cache.publish(keys[[place]], np.array([[start, *array.shape, array.nbytes, 0]]))
            return array

        return parallel_map(load, range(len(images)))


@contextmanager
def _places_among(places: Ints) -> Iterator[None]:
    """Change the `place` of a `BadItem` from an index of `places` to an index in the batch."""
    try:
        yield
    except BadItem as error:
        error.position = int(places[error.position])
        raise


def _blob(blobs: Blobs, number: int) -> Array:
    return blobs.values[blobs.offsets[number] : blobs.offsets[number + 1]]  # type: ignore[no-any-return]


def _interleaved(sizes: Ints, channels: int) -> Ints:
    views = np.empty((len(sizes), 7), np.int64)
    views[:, 0], views[:, 1], views[:, 2:4] = 0, channels, sizes
    views[:, 4], views[:, 5], views[:, 6] = 1, sizes[:, 1] * channels, channels
    return views


def _make_room(views: Ints, cache: PixelCache | None) -> tuple[Array, Array]:
    """Allocate memory for images of bytes, and write each address into its view.

    Returns a mask of the images that got room in the cache, and the buffer that holds the others.
    """
    sizes = views[:, 1:4].prod(axis=1)
    claimed = cache.claim(sizes) if cache else np.zeros_like(sizes)
    offsets = offsets_of(sizes * (claimed == 0))
    scratch = buffers.scratch(int(offsets[-1]))
    views[:, 0] = np.where(claimed, claimed, address(scratch) + offsets[:-1])
    return claimed != 0, scratch


class _Undecoded:
    """An `ImageSource` of the images at `places` in a batch. Making it reads files and headers.

    An image is decoded straight into `cache`, under its key, if that has room. Otherwise it is
    decoded only down to the last row that is needed.
    """

    infos: Infos | None = None

    def __init__(self, batch: "LazyImages", places: Ints, cache: PixelCache | None) -> None:
        self._images, self._decoder = batch.images.take(places), batch.decoder
        self._places, self._keys, self._cache = places, batch.keys[places], cache
        with _places_among(places):
            self._files = self._decoder.read(self._images, batch.versions[places])
            self._headers = read_headers(
                self._files.values, self._files.offsets, self._decoder.mode
            )
        self.form = self._decoder.form
        is_plain = self._headers[:, kernels.image.headers.FORMAT] != kernels.image.headers.OTHER
        is_plain &= self._headers[:, kernels.image.headers.CHANNELS] == self.form.channels
        if self._decoder.as_stored and not is_plain.all():
            raise BadItem(f"it is not a plain JPEG or PNG in {self._decoder.mode}")
        self.sizes = self._headers[
            :, kernels.image.headers.HEIGHT : kernels.image.headers.WIDTH + 1
        ]

    def cost(self) -> Ints | int:
        return _DECODE_COST * self.form.channels * self.sizes[:, 0] * self.sizes[:, 1] + _CALL_COST

    def load(self, part: slice, rows_needed: Ints) -> tuple[Ints, object]:
        channels, cache, data = self.form.channels, self._cache, self._files.values
        views = _interleaved(self.sizes[part], channels)
        # Room that is claimed for a bad image is lost, so each gets only one try.
        if cache and not self._decoder.failed.isdisjoint(self._keys[part, 0].tolist()):
            cache = None
        kept, scratch = _make_room(views, cache)
        rows = np.where(kept, views[:, 2], rows_needed).tolist()
        offsets = self._files.offsets[part.start : part.stop + 1].tolist()
        memories = scratch, cache.memory if cache else scratch
        starts = (views[:, 0] - np.where(kept, address(memories[1]), address(scratch))).tolist()
        for number, (header, is_kept) in enumerate(
            zip(self._headers[part].tolist(), kept.tolist(), strict=True)
        ):
            shape = (*header[1:3], 3) if channels == 3 else header[1:3]
            out: Array = np.ndarray(shape, BYTES, memories[is_kept], starts[number])
            try:
                loss = decode_into(
                    out, data[offsets[number] : offsets[number + 1]], header, rows[number]
                )
                if loss:
                    self._decoder.check(loss, self._images.path(part.start + number))
            except BadItem as error:
                error.position = int(self._places[part.start + number])
                self._decoder.failed.add(int(self._keys[part.start + number, 0]))
                raise
        if cache:
            cache.publish(self._keys[part][kept], views[kept])
        return views, scratch


class LazyImages:
    """An `ImageSource` that decodes only the images that are not in the cache.

    `head` runs the deterministic operations at the start of a transform. If it is given, its
    results, which have the form `form`, are cached and returned in place of the decoded images.
    """

    def __init__(
        self,
        images: EncodedItems,
        decoder: ImageDecoder,
        cache: PixelCache | None,
        head: Callable[[Canvas], None] | None = None,
        form: Form | None = None,
    ) -> None:
        self.images, self.decoder, self._cache = images, decoder, cache
        self.form = form or decoder.form
        self.versions = images.versions()
        self.infos: Infos | None = partial(_read_infos, images, decoder, self.versions)
        self.keys = images.keys(self.versions) ^ decoder.salt if cache else self.versions
        self._views = cache.find(self.keys) if cache else np.zeros((len(images), 7), np.int64)
        self.sizes = self._views[:, 2:4]
        self._missing = missing = np.flatnonzero(self._views[:, 0] == 0)
        if len(missing) and head:
            head(canvas := Canvas(_Undecoded(self, missing, None)))
            canvas.render()  # first, since room that is claimed for a bad image would be lost
            fresh = canvas.contiguous_views()
            kept, self._scratch = _make_room(fresh, cache)
            canvas.render_to(fresh[:, 0].copy())
            if cache:
                cache.publish(self.keys[missing[kept]], fresh[kept])
            self._views[missing], self._missing = fresh, missing[:0]
        elif len(missing):
            self._undecoded = _Undecoded(self, missing, cache)
            self.sizes[missing] = self._undecoded.sizes

    def cost(self) -> Ints:
        cost = np.zeros(len(self.sizes), np.int64)
        if len(self._missing):
            cost[self._missing] = self._undecoded.cost()
        return cost

    def load(self, part: slice, rows_needed: Ints) -> tuple[Ints, object]:
        first, stop = np.searchsorted(self._missing, [part.start, part.stop]).tolist()
        if first == stop:
            return self._views[part], None
        views, places = self._views[part].copy(), self._missing[first:stop] - part.start
        views[places], owner = self._undecoded.load(slice(first, stop), rows_needed[places])
        return views, owner


def _read_infos(
    images: EncodedItems, decoder: ImageDecoder, versions: Ints
) -> list[dict[Any, Any]]:
    files, infos = decoder.read(images, versions), []
    for place in range(len(files)):
        with _places_among(np.array([place])), open_image(_blob(files, place)) as image:
            if image.mode != decoder.mode:
                image.info.pop("transparency", None)  # it is of the mode that the file has
            infos.append(image.info)
    return infos
