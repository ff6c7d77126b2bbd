"""Opens bytes with Pillow, and says what is wrong with those that it cannot decode."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stoker.arrays import Array
from stoker.codecs import foreign
from stoker.errors import REPLACE_IT, BadItem

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@contextmanager
def open_image(data: Array) -> Iterator[Any]:
    """Open a file's bytes with Pillow. Any error inside the block becomes a `BadItem`."""
    from PIL import Image

    Image.init()
    # Pillow hands EPS to Ghostscript, which would run the program in it.
    formats = [name for name in Image.ID if name != "EPS"]
    try:
        with Image.open(io.BytesIO(data.data), formats=formats) as image:
            yield image
    except Exception as error:  # Pillow's plugins raise all kinds
        raise bad_image(data, error) from error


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
