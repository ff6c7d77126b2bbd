"""Decodes an image to what its file holds: palette indices, 16 bits, floats, bands and pages."""

import io
import math
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.codecs.pillow import TIFF_SIGNATURES, bad_image, open_image
from stoker.errors import BadItem
from stoker.media.image.converted import MOST_PIXELS, PPM_HEADER, bits_of
from stoker.storage import limits

_MOST_VALUES = 16 * MOST_PIXELS  # in all pages and bands, against decompression bombs
_ORIENTATION = 274  # TIFF's tag. From 5 on, rows and columns are swapped before these axes flip.
_FLIPS = {2: (-1,), 3: (-1, -2), 4: (-2,), 6: (-1,), 7: (-1, -2), 8: (-2,)}
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # by the colour type in the header


def decode_stored(data: Array, turns_tiffs: bool = False) -> Array:
    """Return [pages, channels, height, width] in any strides, or raise `BadItem`."""
    if data[:4].tobytes() in TIFF_SIGNATURES:
        try:
            return _decode_tiff(data, turns_tiffs)
        except Exception as error:  # tifffile and its codecs raise all kinds
            raise bad_image(data, error) from error
    from PIL import ImageSequence

    with open_image(data) as image:
        if bits_of(image, data) > 8:
            pages = [np.atleast_3d(_decode_deep(image, data))]
        elif image.format == "MPO":  # a JPEG whose further images are previews
            pages = [np.atleast_3d(image)]
        else:
            count = getattr(image, "n_frames", 1)
            _check_size(count * len(image.getbands()) * math.prod(image.size))
            # Each frame of a GIF may have its own palette, so only colours can be stacked.
            as_colours = image.format == "GIF" and count > 1
            frames = ImageSequence.Iterator(image)
            pages = [
                np.atleast_3d(np.asarray(each.convert("RGBA") if as_colours else each))
                for each in frames
            ]
        return _stacked(pages).transpose(0, 3, 1, 2)


def _decode_deep(image: Any, data: Array) -> Array:
    """Decode more than 8 bits a value, which Pillow would cut or scale."""
    import imagecodecs

    if image.format == "PNG":  # libpng turns a transparent colour into a channel of its own
        return np.atleast_3d(imagecodecs.png_decode(data))[..., : _PNG_CHANNELS[data[25]]]
    if header := PPM_HEADER.match(data[:4096].tobytes()):
        return np.ndarray((image.height, image.width, 3), ">u2", data, header.end())
    return np.asarray(imagecodecs.jpeg2k_decode(data) if image.format == "JPEG2000" else image)


def _decode_tiff(data: Array, turns: bool) -> Array:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data.data)) as file:
        _check_size(sum(series.size for series in file.series))
        pages: list[Array] = []
        for series in file.series:
            if not series.keyframe.is_reduced:  # else a thumbnail, or a level of a pyramid
                _check_complete(series, len(data))
                array, axes = series.asarray(maxworkers=1), series.axes
                bands = (
                    np.moveaxis(array, axes.index("S"), -3)
                    if "S" in axes
                    else array[..., None, :, :]
                )
                pages.extend(bands.reshape(-1, *bands.shape[-3:]))
        orientation = file.pages.first.tags.valueof(_ORIENTATION, 1) if turns else 1
    stored = _stacked(pages)
    return np.flip(
        stored.swapaxes(-1, -2) if orientation > 4 else stored, _FLIPS.get(orientation, ())
    )


def _check_complete(series: Any, stored: int) -> None:
    """tifffile gives zeros for the strips, tiles and pages that a file claims and does not list."""
    if len(series.keyframe.dataoffsets) < math.prod(series.keyframe.chunked):
        raise ValueError(f"it has too few strips or tiles for the shape {series.shape}")
    # OME-TIFF may rightly leave out some pages.
    if limits.is_beyond_limit(series.nbytes, stored) and any(page is None for page in series):
        raise ValueError(f"it has too few pages for the shape {series.shape}")


def _stacked(pages: list[Array]) -> Array:
    if len({(page.shape, page.dtype) for page in pages}) != 1:
        raise BadItem("its pages differ in size or type. Save each as a file of its own.")
    array = pages[0][None] if len(pages) == 1 else np.stack(pages)
    if array.dtype == bool:  # Pillow stores True as 255, which torch does not take for a bool
        return array.view(np.uint8).astype(bool)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _check_size(values: int) -> None:
    if values > _MOST_VALUES:
        raise BadItem(f"it is too large, with {values:,} values. Cut it into tiles.")
