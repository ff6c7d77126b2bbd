"""Decodes images to the bytes that Pillow's `convert("RGB")` or `convert("L")` gives."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints
from stoker.codecs import foreign

MOST_PIXELS = 178_956_970  # where Pillow, too, calls an image a decompression bomb
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF", b"BM", *TIFF_SIGNATURES)
_CONTEXT_ROWS = 32  # rows below a pixel that are enough for its colour to be interpolated
_BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL = 258, 277  # TIFF's tags
_REMEDY = "Replace or remove it, or pass on_error='replace' to the loader."


class BadImage(Exception):
    """An image cannot be decoded. The message says why and what to do, but not which file it is.

    `place` is the image's index in its batch.
    """

    place = 0


@contextmanager
def open_image(data: Array) -> Iterator[Any]:
    """Open a file's bytes with Pillow. Any error inside the block becomes a `BadImage`."""
    from PIL import Image

    Image.init()
    # Pillow hands EPS to Ghostscript, which would run the program in it.
    formats = [name for name in Image.ID if name != "EPS"]
    try:
        with Image.open(io.BytesIO(data.data), formats=formats) as image:
            yield image
    except Exception as error:  # Pillow's plugins raise all kinds
        raise bad_image(data, error) from error


def bad_image(data: Array, error: Exception) -> BadImage:
    """Make the error for bytes that could not be decoded."""
    if isinstance(error, BadImage):
        return error
    if not len(data):
        return BadImage(f"it is empty. {_REMEDY}")
    if message := foreign.what_it_is(data[: foreign.HEAD].tobytes()):
        return BadImage(message)
    if type(error).__name__ != "UnidentifiedImageError":
        return BadImage(f"it is truncated, damaged or too large ({error}). {_REMEDY}")
    if data[:4].tobytes() in TIFF_SIGNATURES:
        import tifffile

        with suppress(Exception), tifffile.TiffFile(io.BytesIO(data.data)) as file:
            page = file.pages.first
            return BadImage(
                f"this TIFF has {page.samplesperpixel} bands of {page.dtype}, which Pillow cannot "
                "turn into RGB or grey. Pass mode='stored' to get them as they are."
            )
    return BadImage(f"this is no image that Pillow knows. {_REMEDY}")


def has_signature(data: Array) -> bool:
    """Whether bytes start like one of the common formats."""
    return data[:4].tobytes().startswith(_SIGNATURES)


def is_image_data(data: Array) -> bool:
    """Whether bytes are an image file, or the start of one."""
    with suppress(BadImage), open_image(data):
        return True
    return data[8:12].tobytes() == b"WEBP" or data[:4].tobytes() in TIFF_SIGNATURES


def read_headers(data: Array, offsets: Ints, mode: str) -> Ints:
    """Return a header for each file, as `kernels.headers` describes it, or raise `BadImage`.

    Its format is `OTHER` if the file must go through Pillow to give the right bytes in `mode`.
    """
    columns = kernels.headers
    headers = np.zeros((len(offsets) - 1, 5), np.int64)
    columns.read(data, offsets, MOST_PIXELS // 2, headers)  # above that, Pillow warns
    formats, channels = headers[:, columns.FORMAT], headers[:, columns.CHANNELS]
    # libjpeg can repeat grey as RGB, but its own grey is not Pillow's.
    formats[(channels != len(mode)) & ((formats == columns.PNG) | (mode == "L"))] = columns.OTHER
    for place in np.flatnonzero(formats == columns.OTHER).tolist():
        try:
            with open_image(data[offsets[place] : offsets[place + 1]]) as image:
                headers[place, columns.HEIGHT], headers[place, columns.WIDTH] = image.size[::-1]
        except BadImage as error:
            error.place = place
            raise
    return headers


def decode_into(out: Array, data: Array, header: list[int], rows: int) -> str | None:
    """Decode a file to `out`, [height, width, 3] or [height, width], or raise `BadImage`.

    Only the first `rows` rows are sure to be written. Returns a description of any data that the
    conversion discards, or None.
    """
    import imagecodecs

    file_format, height, _, _, height_at = header
    try:
        if file_format == kernels.headers.PNG:
            imagecodecs.png_decode(data, out=out)
            return None
        if file_format == kernels.headers.JPEG:
            part = out
            if rows + _CONTEXT_ROWS < height:  # with a lower height, libjpeg stops early
                data, part = data.copy(), out[: rows + _CONTEXT_ROWS]
                struct.pack_into(">H", data.data, height_at, len(part))
            space = "RGB" if out.ndim == 3 else "GRAYSCALE"
            imagecodecs.jpeg8_decode(data, outcolorspace=space, out=part)
            return None
    except (RuntimeError, ValueError):  # Pillow either gets further, or can say what is wrong
        if file_format == kernels.headers.JPEG and rows + _CONTEXT_ROWS < height:
            struct.pack_into(">H", data.data, height_at, height)
    with open_image(data) as image:
        out[...] = np.asarray(image.convert("RGB" if out.ndim == 3 else "L"))
        return _loss(image, data)


def _loss(image: Any, data: Array) -> str | None:
    """Say what an image holds that 8-bit RGB or grey cannot."""
    tags = getattr(image, "tag_v2", {})
    bits = data[24] if image.format == "PNG" else max(np.ravel(tags.get(_BITS_PER_SAMPLE, 8)))
    if image.mode == "F":
        return "floats, which are rounded and clipped to bytes"
    if image.mode.startswith("I") or bits > 8:
        return f"{max(bits, 16)}-bit values, which are clipped or cut to 8 bits"
    if getattr(image, "is_animated", False):
        return "several pages or frames, of which only the first is read"
    if image.mode in ("P", "PA"):
        return "palette indices, which become colours"
    if tags.get(_SAMPLES_PER_PIXEL, 0) > len(image.getbands()):
        return "more bands than three, which are left out"
    if image.mode in ("RGBA", "LA") and image.getchannel("A").getextrema()[0] < 255:
        return "an alpha channel or a fourth band, which is left out"
    return None
