"""Image files, a row each, labelled by their folders. `steps/decode/step.py` turns them into pixels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stoker.arrays import Ints
from stoker.batch.box import Wanted
from stoker.batch.field import INDEX, TEXT
from stoker.batch.values import Batch, FilePaths, take
from stoker.codecs.images import is_image_data
from stoker.formats.folders.class_folders import labels_of
from stoker.formats.options import Options
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.paths import Paths


def open_source(paths: Paths, options: Options) -> Source:
    labels = None if options.fields == ("image",) else labels_of(paths, options)
    fields = options.pick(["image"] if labels is None else ["image", "label"], options.folder)
    codes, names = labels or (None, None)
    return ItemFiles(paths, codes, fields, names)


def is_image(file: File) -> bool:
    """Whether a file starts like an image."""
    return is_image_data(np.frombuffer(file.head(1 << 20), np.uint8))


class ItemFiles(Source):
    """A table with a row for each image file. Its field "image" holds the files' paths."""

    def __init__(
        self,
        paths: Paths,
        labels: Ints | None,
        fields: Sequence[str],
        classes: list[str] | None = None,
    ) -> None:
        self._paths, self._labels = paths, labels
        self.segments = Segments(paths, np.arange(len(paths) + 1))
        label = replace(INDEX, names=classes, is_label=True)
        self.fields = {name: TEXT if name == "image" else label for name in fields}

    def explain(self, name: str) -> str:
        return "a file a row" if name == "image" else "numbered class folders"

    def contents(self) -> list[object]:
        return [self._labels, *map(File, self._paths)]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch: Batch = {}
        if "label" in wanted and self._labels is not None:
            batch["label"] = wanted["label"].cut(self._labels[rows])
        if "image" in wanted:
            batch["image"] = take(FilePaths(self._paths.text, self._paths.starts), rows)
        return batch
