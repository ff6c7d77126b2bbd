"""Decodes images to what Pillow's `convert("RGB")` gives, as uint8 [height, width, 3]."""

import io
import struct
from typing import Any

import numpy as np

from stoker.arrays import Array

MOST_PIXELS = 178_956_970  # where Pillow, too, calls an image a decompression bomb


class BadImage(Exception):
    """Says what is wrong and what to do, but not where."""


def decode(data: Array) -> Array:
    """`data` is the bytes of a file."""
    if _is_plain_jpeg(data):
        import imagecodecs

        try:
            pixels: Array = imagecodecs.jpeg8_decode(data, outcolorspace="RGB")
            return pixels
        except (RuntimeError, ValueError):
            pass
    try:
        with _opened(data) as image:
            return np.array(image.convert("RGB"))
    except Exception as error:  # Pillow's plugins raise all kinds
        raise _bad(error) from error


def size_of(data: Array) -> tuple[int, int]:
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
    reason = (
        f"it is truncated, damaged or too large ({error})"
        if known
        else "this is no image that Pillow knows"
    )
    return BadImage(f"{reason}. Replace or remove it, or pass on_error='replace' to the loader.")


def _is_plain_jpeg(data: Array) -> bool:
    """Grey or three channels of 8 bits, and whole: libjpeg fills a truncated image with grey."""
    view = data.data
    if bytes(view[:3]) != b"\xff\xd8\xff" or bytes(view[-2:]) != b"\xff\xd9":
        return False
    at = 2
    while at + 10 <= len(view):
        lead, marker, length, bits, height, width, channels = struct.unpack_from(
            ">BBHBHHB", view, at
        )
        if lead != 0xFF or marker in (0xDA, 0xFF):
            return False
        if marker in (0xC0, 0xC1, 0xC2):
            return bits == 8 and channels in (1, 3) and 0 < height * width <= MOST_PIXELS // 2
        at += 2 + length
    return False
