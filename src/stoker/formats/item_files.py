"""Files of a medium, such as images: a row each, labelled by their folders, and still encoded."""

from dataclasses import replace

import numpy as np

from stoker.arrays import Ints
from stoker.batch.box import Wanted
from stoker.batch.field import INDEX, TEXT, Decoding, Field
from stoker.batch.values import Batch, FilePaths, take
from stoker.formats import registry
from stoker.formats.folders.class_folders import Labels, labels_of
from stoker.formats.options import Options
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.paths import Paths


def open_source(paths: Paths, options: Options) -> "ItemFiles":
    medium = options.format
    name, *attributes = registry.named(medium).fields
    fields = {name: replace(TEXT, decoding=Decoding(medium))}
    for attribute in (each for each in attributes if each in (options.fields or ())):
        fields[attribute] = replace(TEXT, decoding=Decoding(medium, {"attribute": attribute[1:]}))
    needs_labels = options.fields is None or not set(options.fields) <= fields.keys()
    return ItemFiles(paths, fields, labels_of(paths, options) if needs_labels else None, options)


class ItemFiles(Source):
    """A row for each file. The fields that are to be decoded hold the files' paths."""

    def __init__(
        self, paths: Paths, fields: dict[str, Field], labels: Labels | None, options: Options
    ) -> None:
        if labels:
            fields = fields | {"label": replace(INDEX, names=labels.names, is_label=True)}
        self.fields = {name: fields[name] for name in options.pick(fields, options.folder)}
        self._paths, self.labels = paths, labels.codes if labels else None
        self.segments = Segments(paths, np.arange(len(paths) + 1))

    def explain(self, name: str) -> str:
        return "numbered class folders" if name == "label" else "a file a row"

    def contents(self) -> list[object]:
        return [self.labels, *map(File, self._paths)]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch: Batch = {}
        for name, box in wanted.items():
            if name == "label" and self.labels is not None:
                batch[name] = box.cut(self.labels[rows])
            else:
                batch[name] = take(FilePaths(self._paths.text, self._paths.starts), rows)
        return batch
