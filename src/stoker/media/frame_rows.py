"""`rows=0` for a medium: each frame of each file is a row."""

from dataclasses import replace
from functools import reduce

import numpy as np

from stoker.arrays import Ints, distinct
from stoker.batch.box import LOOSE, Box, Wanted
from stoker.batch.field import Field, unify
from stoker.batch.values import Batch, FilePath, Values, as_array, no_rows, objects
from stoker.errors import REPLACE_IT, BadItem, DataError
from stoker.formats import item_files
from stoker.formats.options import Options, for_each_file
from stoker.media.each_item import open_batch
from stoker.media.encoded import EncodedItems
from stoker.media.medium import Header
from stoker.media.registry import MEDIA
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File
from stoker.storage.paths import Paths

_EFFORT = 20  # for each byte of a frame, since others are decoded on the way to it


def open_source(paths: Paths, options: Options) -> Source:
    if options.rows != 0:
        raise ValueError(
            f"rows={options.rows} does not apply to {options.format}. Frames are rows=0."
        )
    return FrameRows(paths, options)


class FrameRows(Source):
    """Reads all headers when it is made, since they say how many rows there are."""

    has_recordings = True

    def __init__(self, paths: Paths, options: Options) -> None:
        self._name, self._medium = options.format, MEDIA[options.format].of()
        self._by_file = item_files.open_source(paths, options)  # has the paths and the labels
        self._files, headers = zip(*for_each_file(self._parse, paths, parallel=True), strict=True)
        self._shapes = np.array([header.shape for header in headers], np.int64)
        self._item = headers[0].field
        self.segments = Segments.of(paths, self._shapes[:, 0])
        frames = dict.fromkeys(Field(header.dtype, header.shape[1:]) for header in headers)
        frame = reduce(lambda first, second: unify(first, second) or first, frames)
        frame = replace(frame, stacked=self._name not in options.ragged)
        self.fields = {
            name: frame if name == self._name else field
            for name, field in self._by_file.fields.items()
        }
        self.effort = _EFFORT * frame.size

    def explain(self, name: str) -> str:
        if name == self._name:
            return "a frame a row, decoded once for all rows of a job"
        return self._by_file.explain(name)

    def contents(self) -> list[object]:
        return [self._by_file.labels, *self._files]

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        files, frames = self.segments.locate(rows)
        others = {name: box for name, box in wanted.items() if name != self._name}
        batch = self._by_file.read(files, others)
        if box := wanted.get(self._name):
            if box.form == "shape":
                batch[self._name] = box.cut_shapes(self._shapes[files, 1:])
            elif not len(rows):
                field = self.fields[self._name]
                batch[self._name] = no_rows(box.shape(field.shape), field.dtype)
            else:
                self._check_sizes(rows, files, box)
                batch[self._name] = box.cut(self._decode(rows, files, frames))
        return batch

    def _check_sizes(self, rows: Ints, files: Ints, box: Box) -> None:
        if box.form == "dense" and self.fields[self._name].stacked:
            shapes = box.cut_shapes(self._shapes[files, 1:]).tolist()
            for row, shape in zip(rows.tolist(), shapes, strict=True):
                if shape != shapes[0]:
                    message = (
                        f"its shape is {tuple(shape)}, but another row of the batch has "
                        f"{tuple(shapes[0])}. Give them one size with Resize in .transform, or "
                        f"pass ragged=[{self._name!r}] to stoker.open."
                    )
                    raise self.segments.error_at(message, row, self._name)

    def _parse(self, path: str) -> tuple[File, Header]:
        file = File(path)
        try:
            return file, self._medium.read_header(
                EncodedItems.of(objects([FilePath(path)])).first()
            )
        except BadItem as error:
            message = str(error).replace(REPLACE_IT, "Replace or remove it.")  # it has no rows yet
            raise DataError(message, path, self._name) from error

    def _decode(self, rows: Ints, files: Ints, frames: Ints) -> Values:
        needed = distinct(files)
        for number in needed.tolist():
            self._files[number].check()
        paths = self._by_file.read(needed, {self._name: LOOSE})[self._name]
        batch = open_batch(self._medium, EncodedItems.of(paths), self._item, None)
        try:
            found = batch.read(np.searchsorted(needed, files), Box((range(1),), frames[:, None]))
        except BadItem as error:
            *others, last = np.flatnonzero(files == needed[error.position]).tolist()
            for one in others:  # one of them may be at fault, and then raises its own error
                self._decode(rows[[one]], files[[one]], frames[[one]])
            raise self.segments.error_at(str(error), int(rows[last]), self._name) from error
        array = as_array(found)
        return objects(clip[0] for clip in array) if array.dtype == object else array[:, 0]
