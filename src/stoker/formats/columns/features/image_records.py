"""Turns and converts the images in records of bytes and path, as `datasets` does."""

import io
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.codecs.pillow import open_image
from stoker.errors import BadItem, DataError
from stoker.storage.files import File

Record = dict[str, Any]

_ORIENTATION = 0x0112  # the EXIF tag
_MAY_BE_ORIENTED = (b"Exif", b"EXIF", b"eXIf", b"exif", b"Orientation")


def decode(mode: str | None, record: Record) -> Any:
    """Return the upright image as one of Pillow's, or raise `BadItem`."""
    from PIL import ImageOps

    with open_image(np.frombuffer(_bytes_of(record), np.uint8)) as stored:
        image = ImageOps.exif_transpose(stored)
        return image.convert(mode) if mode and mode != image.mode else image


def rewrite(mode: str | None, record: Record) -> bytes | None:
    """Return a lossless file of the upright image, or None if its own file will do."""
    with suppress(BadItem, DataError):  # decoding will say what is wrong
        if mode or _is_turned(_bytes_of(record)):
            decode(mode, record).save(out := io.BytesIO(), "TIFF", compression="raw")
            return out.getvalue()
    return None


def _bytes_of(record: Record) -> bytes:
    if record["bytes"] is None and record["path"] is not None:
        return (file := File(record["path"])).head(file.size)
    return record["bytes"] or b""


def _is_turned(data: bytes) -> bool:
    metadata = _without_pixels(data)
    if not any(mark in metadata for mark in _MAY_BE_ORIENTED):
        return False
    with open_image(np.frombuffer(data, np.uint8)) as image:
        return bool(image.getexif().get(_ORIENTATION, 1) != 1)


def _without_pixels(data: bytes) -> bytes:
    """Leave out the bulk of a JPEG or PNG file, which would take long to search."""
    if data.startswith(b"\xff\xd8"):
        at = 2  # a segment is a marker and a length, and the pixels follow the marker DA
        while b"\xff\xc0" <= (marker := data[at : at + 2]) < b"\xff\xff":
            if marker == b"\xff\xda":
                return data[:at]
            at += 2 + int.from_bytes(data[at + 2 : at + 4], "big")
    elif data.startswith(b"\x89PNG"):
        at, chunks = 8, []  # a chunk is a length, a type, its data and a checksum
        while at < len(data):
            start, at = at, at + 12 + int.from_bytes(data[at : at + 4], "big")
            if data[start + 4 : start + 8] != b"IDAT":
                chunks.append(data[start:at])
        return b"".join(chunks)
    return data
