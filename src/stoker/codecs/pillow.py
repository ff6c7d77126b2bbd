"""Opens bytes with Pillow, and says what is wrong with those that it cannot decode."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stoker.arrays import Array
from stoker.codecs import foreign
from stoker.errors import REPLACE_IT, BadItem

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# The most pixels that a byte can stand for. A JPEG spends a bit on each block of 64, and a lossy
# WebP three on 256. Deflate shrinks bytes 1,032 times and LZW 2,731 times, and a byte may have 8
# pixels. Lossless WebP, AVIF and JPEG 2000 have no such bound.
_PIXELS_PER_BYTE = {"JPEG": 512, "MPO": 512, "WEBP VP8 ": 1024, "PNG": 8 * 1032, "PPM": 8}
_PIXELS_PER_BYTE |= {"GIF": 2731, "BMP": 2731, "TIFF raw": 8, "TIFF packbits": 8 * 64}
_PIXELS_PER_BYTE |= {"TIFF tiff_lzw": 8 * 2731, "TIFF tiff_adobe_deflate": 8 * 1032}
_PIXELS_PER_BYTE |= {"TIFF jpeg": 512}
_FEW_PIXELS = 1 << 22  # so many are left to Pillow, since a GIF need not fill its canvas
_ARITHMETIC_FRAME = re.compile(rb"\xff[\xc9\xca]\0.\x08", re.DOTALL)  # of a JPEG, with no bound
_WEBP_FRAME = re.compile(rb"ANMF.{10}(...)(...)", re.DOTALL)  # its width and height, less one
_MOST_CANVAS = 1000


@contextmanager
def open_image(data: Array, checks_size: bool = True) -> Iterator[Any]:
    """Open a file's bytes with Pillow. Any error inside the block becomes a `BadItem`."""
    from PIL import Image

    Image.init()
    # Pillow hands EPS to Ghostscript, which would run the program in it.
    formats = [name for name in Image.ID if name != "EPS"]
    try:
        with Image.open(io.BytesIO(data.data), formats=formats) as image:
            if checks_size and image.width * image.height > _FEW_PIXELS:
                _check_room(image, data)
            yield image
    except Exception as error:  # Pillow's plugins raise all kinds
        raise bad_image(data, error) from error


def _check_room(image: Any, data: Array) -> None:
    """Decoders allocate what a header claims, and some fill in whatever the file then lacks."""
    from PIL import ImageFile

    codecs = {"TIFF": image.info.get("compression"), "WEBP": data[12:16].tobytes().decode("latin1")}
    kind = f"{image.format} {codecs[image.format]}" if image.format in codecs else image.format
    if kind == "WEBP VP8X":
        _check_canvas(image.width * image.height, data)
    if kind not in _PIXELS_PER_BYTE or ImageFile.LOAD_TRUNCATED_IMAGES:
        return
    if image.width * image.height > _PIXELS_PER_BYTE[kind] * len(data):
        if kind not in ("JPEG", "TIFF jpeg") or not _ARITHMETIC_FRAME.search(data.data):
            raise BadItem(
                f"it is truncated or damaged: its {len(data):,} bytes cannot hold the "
                f"{image.width:,} x {image.height:,} pixels that it claims. {REPLACE_IT}"
            )


def _check_canvas(pixels: int, webp: Array) -> None:
    """Each frame of an animation is decoded to the whole canvas, however small it is."""
    sides = ([int.from_bytes(n, "little") + 1 for n in x] for x in _WEBP_FRAME.findall(webp.data))
    if pixels > _MOST_CANVAS * max(map(math.prod, sides), default=pixels):
        raise BadItem(
            f"its canvas of {pixels:,} pixels is beyond the limit of {_MOST_CANVAS:,} times its "
            f"largest frame. {REPLACE_IT}"
        )


def bad_image(data: Array, error: Exception) -> BadItem:
    """Make the error for bytes that could not be decoded."""
    if isinstance(error, BadItem):
        return error
    if not len(data):
        return BadItem(f"it is empty. {REPLACE_IT}")
    if message := foreign.what_it_is(data[: foreign.HEAD].tobytes()):
        return BadItem(message)
    if type(error).__name__ != "UnidentifiedImageError":
        return BadItem(f"it is truncated, damaged or too large ({error}). {REPLACE_IT}")
    if data[:4].tobytes() in TIFF_SIGNATURES:
        import tifffile

        with suppress(Exception), tifffile.TiffFile(io.BytesIO(data.data)) as file:
            page = file.pages.first
            return BadItem(
                f"this TIFF has {page.samplesperpixel} bands of {page.dtype}, which Pillow cannot "
                "turn into 'RGB' or grey. Pass mode='stored' to stoker.open or .decode."
            )
    return BadItem(f"this is no image that Pillow knows. {REPLACE_IT}")
