"""Decodes images to what Pillow's `convert("RGB")` gives, as uint8 [height, width, 3]."""

import io
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.arrays import Array

MOST_PIXELS = 178_956_970  # where Pillow, too, calls an image a decompression bomb
_FRAME = struct.Struct(">BBHBHHB")
_CONTEXT = 32  # rows below a pixel that are enough for its colour to be interpolated

Reach = Callable[[int, int], int]  # from an image's height and width, how many top rows are needed


class BadImage(Exception):
    """Says what is wrong and what to do, but not where."""


def decode_image(data: Array, reach: Reach | None = None) -> Array:
    """`data` is the bytes of a file. Rows beyond `reach` may be left undefined."""
    if (at := _plain_frame(data)) is not None:
        with suppress(RuntimeError, ValueError):
            return _decode_jpeg(data, at, reach)
    try:
        with _opened(data) as image:
            return np.array(image.convert("RGB"))
    except Exception as error:  # Pillow's plugins raise all kinds
        raise _bad(error) from error


def image_size(data: Array) -> tuple[int, int]:
    try:
        with _opened(data) as image:
            return image.height, image.width
    except Exception as error:
        raise _bad(error) from error


def _opened(data: Array) -> Any:
    from PIL import Image

    Image.init()
    # Pillow hands EPS to Ghostscript, which would run the program in it.
    return Image.open(io.BytesIO(data.data), formats=[name for name in Image.ID if name != "EPS"])


def _bad(error: Exception) -> BadImage:
    known = type(error).__name__ != "UnidentifiedImageError"
    damaged = f"it is truncated, damaged or too large ({error})"
    reason = damaged if known else "this is no image that Pillow knows"
    return BadImage(f"{reason}. Replace or remove it, or pass on_error='replace' to the loader.")


def _plain_frame(data: Array) -> int | None:
    """Where a JPEG's height stands, if it is grey or has three channels, has 8 bits, and is whole.

    libjpeg would fill a truncated image with grey.
    """
    view = data.data
    if bytes(view[:3]) != b"\xff\xd8\xff" or bytes(view[-2:]) != b"\xff\xd9":
        return None
    at = 2
    while at + _FRAME.size <= len(view):
        lead, marker, length, bits, height, width, channels = _FRAME.unpack_from(view, at)
        if lead != 0xFF or marker in (0xDA, 0xFF):
            return None
        if marker in (0xC0, 0xC1, 0xC2):
            plain = bits == 8 and channels in (1, 3) and 0 < height * width <= MOST_PIXELS // 2
            return at + 5 if plain else None
        at += 2 + length
    return None


def _decode_jpeg(data: Array, at: int, reach: Reach | None) -> Array:
    """Told a smaller height, libjpeg stops early and skips the rest."""
    import imagecodecs

    height, width = struct.unpack_from(">HH", data.data, at)
    rows = height if reach is None else min(reach(height, width) + _CONTEXT, height)
    if rows < height:
        data = data.copy()
        struct.pack_into(">H", data.data, at, rows)
    pixels = np.empty((height, width, 3), np.uint8)
    imagecodecs.jpeg8_decode(data, outcolorspace="RGB", out=pixels[:rows])
    return pixels
