"""A file for each image, with labels from class folders."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.batch import buffers
from stoker.batch.box import Box, Wanted
from stoker.batch.field import INDEX, Field
from stoker.batch.values import Batch, Blobs, Values, objects
from stoker.codecs.images import BadImage, decode_image, image_size
from stoker.errors import DataError
from stoker.formats.options import Options
from stoker.runtime.threads import parallel_map
from stoker.sources.blobs import read_blobs
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File, Files
from stoker.storage.listing import is_data, list_folder
from stoker.storage.page_cache import ColdDetector
from stoker.storage.paths import Paths

Result = TypeVar("Result")

IMAGE = Field(np.dtype(np.uint8), (3, None, None), "image", stacked=True)


def open_source(paths: Paths, options: Options) -> Source:
    labels = _labels(paths, options.folder)
    names = options.pick(["image"] if labels is None else ["image", "label"], options.folder)
    return Images(paths, labels, names, "image" in options.ragged)


def is_image(file: File) -> bool:
    """Whether a file starts like an image."""
    head = np.frombuffer(file.head(1 << 20), np.uint8)
    try:
        return bool(image_size(head))
    except BadImage:
        return head[8:12].tobytes() == b"WEBP"


class Images(Source):
    """Image files as a table with a row for each file."""

    effort = 1 << 20
    per_batch = True

    def __init__(
        self, paths: Paths, labels: Ints | None, names: Sequence[str], ragged: bool = False
    ) -> None:
        self._paths, self._labels, self._ragged = paths, labels, ragged
        self._cold = ColdDetector(paths[0] if len(paths) else "", cold=False)
        self.segments = Segments(paths, np.arange(len(paths) + 1))
        image = Field(IMAGE.dtype, IMAGE.shape, "image") if ragged else IMAGE
        with suppress(DataError, IndexError):  # a bad file fails when it is read
            image = image.with_measured_size(3 * math.prod(self._decode_file(0, image_size)))
        self.fields = {name: image if name == "image" else INDEX for name in names}

    def explain(self, name: str) -> str:
        return "a file a row, decoded on all cores" if name == "image" else "numbered class folders"

    def contents(self) -> list[object]:
        return [self._labels, *map(File, self._paths)]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch: Batch = {}
        if "label" in wanted and self._labels is not None:
            batch["label"] = wanted["label"].cut(self._labels[rows])
        if "image" in wanted:
            batch["image"] = self._read_images(rows.tolist(), wanted["image"])
        return batch

    def _read_images(self, rows: list[int], box: Box) -> Values:
        if box.form == "encoded" and box.whole:
            return self._read_bytes(rows)
        if box.form == "shape":
            sizes = parallel_map(lambda row: (3, *self._decode_file(row, image_size)), rows)
            return box.cut_shapes(ints(sizes).reshape(-1, 3))
        images = parallel_map(
            lambda row: self._decode_file(row, decode_image).transpose(2, 0, 1), rows
        )
        if not box.whole and None not in box.shape(IMAGE.shape):
            return box.cut(objects(images))
        odd = [place for place, image in enumerate(images) if image.shape != images[0].shape]
        if self._ragged or not rows or (odd and box.form != "dense"):
            return box.cut(objects(map(np.ascontiguousarray, images)))
        if odd:
            message = (
                f"this image is {images[odd[0]].shape[1:]}, but {self._paths[rows[0]]} in the same "
                f"batch is {images[0].shape[1:]}. Give them one size: .transform('image', "
                "Resize((h, w)))."
            )
            raise DataError(message, self._paths[rows[odd[0]]], "image", 0)
        out = buffers.empty((len(rows), *images[0].shape), IMAGE.dtype)
        return box.cut(np.stack(images, out=out))

    def _read_bytes(self, rows: list[int]) -> Blobs:
        if not rows:
            return Blobs.of([])
        files = Files([File(self._paths[row]) for row in rows], self._cold)
        numbers, sizes = np.arange(len(rows)), ints([file.size for file in files.files])
        return read_blobs(files, numbers, np.zeros_like(numbers), sizes)

    def _decode_file(self, row: int, decode: Callable[[Array], Result]) -> Result:
        try:
            return decode(self._read_bytes([row]).values)
        except BadImage as error:
            raise DataError(str(error), self._paths[row], "image", 0) from error


def _labels(paths: Paths, folder: str | None) -> Ints | None:
    """Number the classes as `ImageFolder` does, by the sorted names of the top-level folders.

    Returns None if any image is outside those folders.
    """
    root = os.path.join(folder or os.path.commonpath(set(map(os.path.dirname, paths))), "")
    seen: dict[str, int] = {}
    codes = np.empty(len(paths), np.int64)
    for number, path in enumerate(paths):
        name, inside, _ = path[len(root) :].partition(os.sep)
        if not inside:
            return None
        codes[number] = seen.setdefault(name, len(seen))
    # A folder without images keeps its number, so that training and validation folders agree.
    names = set(seen)
    if folder:
        names |= {
            name for name, is_folder in list_folder(root).items() if is_folder and is_data(name)
        }
    numbers = {name: number for number, name in enumerate(sorted(names))}
    return ints([numbers[name] for name in seen])[codes]
