"""The features that Hugging Face declares for Arrow columns: class labels, images and JSON."""

import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Ints
from stoker.batch.field import Field
from stoker.batch.values import Values, as_array, objects
from stoker.codecs.images import BadImage, open_image
from stoker.errors import DataError
from stoker.formats.frames.source import ColumnReader
from stoker.runtime.notices import notice
from stoker.storage.files import File

Features = dict[str, Any]  # as `datasets.Features.to_dict` gives them

_ORIENTATION = 0x0112  # the EXIF tag
_MAY_BE_ORIENTED = (b"Exif", b"EXIF", b"eXIf", b"exif", b"Orientation")
_OBJECTS = Field(np.dtype(object), (), "object")


def in_schema(schema: Any) -> Features:
    """Return the features that `datasets` has written into an Arrow schema, if any."""
    with suppress(ValueError, LookupError, TypeError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def apply(
    columns: dict[str, ColumnReader], by_file: Sequence[Features], paths: Sequence[str], length: int
) -> dict[str, ColumnReader]:
    """Return the readers with what the features of their files add."""
    readers = {}
    for name, column in columns.items():
        feature = by_file[0].get(name, {})
        for features, path in zip(by_file, paths, strict=True):
            if _class_names(features.get(name, {})) != _class_names(feature):
                message = f"its class names differ from those in {paths[0]}."
                raise DataError(f"{message} Open the files apart, and use .lookup.", path, name)
        readers[name] = _with_feature(name, column, feature, length)
    return readers


def _with_feature(name: str, column: ColumnReader, feature: Any, length: int) -> ColumnReader:
    if (names := _class_names(feature)) is not None:
        return _Described(column, replace(column.field, names=names, is_label=True))
    if not isinstance(feature, dict) or not feature.get("decode", True):
        return column
    if (kind := feature.get("_type")) == "Image":
        return _UprightImages(column, "L" if feature.get("mode") == "L" else "RGB", length)
    if kind == "Json":
        return _ParsedJson(column)
    if found := re.search(r"'_type': '(Image|Audio|Video|Pdf|Nifti|Mesh)'", repr(feature)):
        notice(
            f"The {found[1]} feature in {name!r} is left as stored, in records of bytes and path."
        )
    return column


def _class_names(feature: Any) -> list[str] | None:
    """Return the names of a `ClassLabel`, also of one in lists."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if feature.get("_type") in ("List", "LargeList", "Sequence"):
        return _class_names(feature["feature"])
    return list(feature["names"]) if feature.get("_type") == "ClassLabel" else None


@dataclass(frozen=True)
class _Described:
    column: ColumnReader
    field: Field

    @property
    def how(self) -> str:
        return self.column.how

    def take(self, rows: Ints) -> Values:
        return self.column.take(rows)


@dataclass(frozen=True)
class _ParsedJson:
    column: ColumnReader
    field = _OBJECTS
    how = "parsed as JSON a batch at a time"

    def take(self, rows: Ints) -> Values:
        texts = as_array(self.column.take(rows))
        return objects(None if text is None else json.loads(text) for text in texts)


class _UprightImages:
    """Records of bytes or a path, with each image turned as its EXIF tag says, as `datasets` does.

    The field's `mode` tells `stoker.open` to decode it.
    """

    how = "records of encoded images"

    def __init__(self, column: ColumnReader, mode: str, length: int) -> None:
        self._column, self.field = column, replace(column.field, mode=mode)
        self._is_upright = np.zeros(length, bool)  # for the rows that have been looked at

    def take(self, rows: Ints) -> Values:
        records = as_array(self._column.take(rows))
        for row, record in zip(rows.tolist(), records, strict=True):
            if record and not self._is_upright[row]:
                if (turned := _turned(record)) is None:
                    self._is_upright[row] = True
                else:
                    record["bytes"] = turned
        return records


def _turned(record: dict[str, Any]) -> bytes | None:
    """Return a lossless file of the upright image, or None if it is upright or unreadable."""
    from PIL import ImageOps

    with suppress(BadImage, DataError, TypeError):  # decoding will say what is wrong
        data = record["bytes"] or (file := File(record["path"])).head(file.size)
        if any(mark in data for mark in _MAY_BE_ORIENTED):
            with open_image(np.frombuffer(data, np.uint8)) as image:
                if image.getexif().get(_ORIENTATION, 1) != 1:
                    ImageOps.exif_transpose(image).save(
                        out := io.BytesIO(), "TIFF", compression="raw"
                    )
                    return out.getvalue()
    return None
