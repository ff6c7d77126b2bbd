"""Files of any kind: a row each, with their bytes as they are."""

from contextlib import suppress

import numpy as np

from stoker.arrays import Ints, address, ints, offsets_of, spread
from stoker.batch import buffers
from stoker.batch.box import Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, Blobs
from stoker.errors import DataError
from stoker.formats.folders.class_folders import labels_of
from stoker.formats.item_files import ItemFiles
from stoker.formats.options import Options
from stoker.storage import small_files
from stoker.storage.files import File
from stoker.storage.paths import Paths


def open_source(paths: Paths, options: Options) -> "WholeFiles":
    sizes = small_files.versions(paths.take(ints(spread(len(paths)))))[:, 0].clip(0)
    fields = {"data": Field(np.dtype(object), (), "bytes").with_measured_size(sizes.mean())}
    labels = None
    if "label" in (options.fields or ()) or "classes" in options.extra:
        labels = labels_of(paths, options)
    elif options.fields is None:
        with suppress(DataError):  # folders of any files are as often patients or days as classes
            labels = labels_of(paths, options)
    return WholeFiles(paths, fields, labels, options)


class WholeFiles(ItemFiles):
    effort = 1 << 16

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        batch = super().read(rows, {name: box for name, box in wanted.items() if name != "data"})
        if "data" in wanted:
            batch["data"] = wanted["data"].cut(self._bytes_of(rows))
        return batch

    def _bytes_of(self, rows: Ints) -> Blobs:
        paths = self._paths.take(rows)
        sizes = ints(small_files.versions(paths)[:, 0])
        for missing in np.flatnonzero(sizes < 0).tolist():
            sizes[missing] = File(paths[missing]).size  # which says why it is not found
        offsets = offsets_of(sizes)
        data = buffers.empty((int(offsets[-1]),), np.dtype(np.uint8))
        if len(rows):
            small_files.read_each(paths, np.zeros_like(sizes), sizes, address(data) + offsets[:-1])
        return Blobs(data, offsets)
