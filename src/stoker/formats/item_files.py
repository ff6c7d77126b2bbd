"""Files of a medium, such as images: a row each, labelled by their folders, and still encoded."""

from dataclasses import replace

import numpy as np

from stoker.arrays import Ints
from stoker.batch.box import Wanted
from stoker.batch.field import INDEX, TEXT, Decoding
from stoker.batch.values import Batch, FilePaths, take
from stoker.formats.folders.class_folders import labels_of
from stoker.formats.options import Options
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.paths import Paths


def open_source(paths: Paths, options: Options) -> Source:
    medium = options.format
    labels = None if options.fields == (medium,) else labels_of(paths, options)
    source = ItemFiles(paths, medium, *labels or ())
    picked = options.pick(source.fields, options.folder)
    source.fields = {name: source.fields[name] for name in picked}
    return source


class ItemFiles(Source):
    """A row for each file. The field that is named after the `medium` holds the files' paths."""

    def __init__(
        self,
        paths: Paths,
        medium: str,
        labels: Ints | None = None,
        classes: list[str] | None = None,
    ) -> None:
        self._paths, self._medium, self._labels = paths, medium, labels
        self.segments = Segments(paths, np.arange(len(paths) + 1))
        self.fields = {medium: replace(TEXT, decoding=Decoding(medium))}
        if labels is not None:
            self.fields["label"] = replace(INDEX, names=classes, is_label=True)

    def explain(self, name: str) -> str:
        return "a file a row" if name == self._medium else "numbered class folders"

    def contents(self) -> list[object]:
        return [self._labels, *map(File, self._paths)]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch: Batch = {}
        if "label" in wanted and self._labels is not None:
            batch["label"] = wanted["label"].cut(self._labels[rows])
        if self._medium in wanted:
            batch[self._medium] = take(FilePaths(self._paths.text, self._paths.starts), rows)
        return batch
