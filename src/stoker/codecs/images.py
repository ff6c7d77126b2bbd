"""Decodes images to what Pillow's `convert("RGB")` gives, as uint8 [height, width, 3]."""

import io
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.arrays import Array

MOST_PIXELS = 178_956_970  # where Pillow, too, calls an image a decompression bomb
# A JPEG frame header: 0xFF, marker, length, bits per sample, height, width and channels.
_FRAME_HEADER = struct.Struct(">BBHBHHB")
_CONTEXT_ROWS = 32  # rows below a pixel that are enough for its colour to be interpolated

RowsNeeded = Callable[
    [int, int], int
]  # from an image's height and width, how many top rows are needed


class BadImage(Exception):
    """An image cannot be decoded. The message says why and what to do, but not which file it is."""


def decode_image(data: Array, reach: RowsNeeded | None = None) -> Array:
    """Decode the bytes of an image file to RGB, or raise `BadImage`.

    If `reach` is given, the rows below those that it asks for may be left undefined.
    """
    if (offset := _jpeg_height_offset(data)) is not None:
        with suppress(RuntimeError, ValueError):
            return _decode_jpeg(data, offset, reach)
    try:
        with _open_with_pillow(data) as image:
            return np.array(image.convert("RGB"))
    except Exception as error:  # Pillow's plugins raise all kinds
        raise _bad_image(error) from error


def image_size(data: Array) -> tuple[int, int]:
    """Return an image's height and width without decoding its pixels, or raise `BadImage`."""
    try:
        with _open_with_pillow(data) as image:
            return image.height, image.width
    except Exception as error:
        raise _bad_image(error) from error


def _open_with_pillow(data: Array) -> Any:
    from PIL import Image

    Image.init()
    # Pillow hands EPS to Ghostscript, which would run the program in it.
    return Image.open(io.BytesIO(data.data), formats=[name for name in Image.ID if name != "EPS"])


def _bad_image(error: Exception) -> BadImage:
    known = type(error).__name__ != "UnidentifiedImageError"
    damaged = f"it is truncated, damaged or too large ({error})"
    reason = damaged if known else "this is no image that Pillow knows"
    return BadImage(f"{reason}. Replace or remove it, or pass on_error='replace' to the loader.")


def _jpeg_height_offset(data: Array) -> int | None:
    """Return the offset of the height in a JPEG's header, or None if Pillow must decode the file.

    The JPEG must have 8 bits and one or three channels. It must also end in the end-of-image
    marker, because libjpeg would fill a truncated image with grey.
    """
    view = data.data
    if bytes(view[:3]) != b"\xff\xd8\xff" or bytes(view[-2:]) != b"\xff\xd9":
        return None
    offset = 2
    while offset + _FRAME_HEADER.size <= len(view):
        lead, marker, length, bits, height, width, channels = _FRAME_HEADER.unpack_from(
            view, offset
        )
        # 0xDA starts the image data, and 0xFF is a fill byte. Neither can be skipped by its length.
        if lead != 0xFF or marker in (0xDA, 0xFF):
            return None
        # Baseline, extended and progressive frames. Pillow warns above half of `MOST_PIXELS`.
        if marker in (0xC0, 0xC1, 0xC2):
            plain = bits == 8 and channels in (1, 3) and 0 < height * width <= MOST_PIXELS // 2
            return offset + 5 if plain else None
        offset += 2 + length
    return None


def _decode_jpeg(data: Array, offset: int, reach: RowsNeeded | None) -> Array:
    """Decode a JPEG with libjpeg, down to the last row that `reach` needs.

    The height at `offset` is lowered in a copy of the file, so that libjpeg stops early.
    """
    import imagecodecs

    height, width = struct.unpack_from(">HH", data.data, offset)
    rows = height if reach is None else min(reach(height, width) + _CONTEXT_ROWS, height)
    if rows < height:
        data = data.copy()
        struct.pack_into(">H", data.data, offset, rows)
    pixels = np.empty((height, width, 3), np.uint8)
    imagecodecs.jpeg8_decode(data, outcolorspace="RGB", out=pixels[:rows])
    return pixels
