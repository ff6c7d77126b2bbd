"""Reads the arrays that are left to zarr-python, which gets their bytes through `storage`."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.arrays import Array
from stoker.batch.field import Field
from stoker.errors import DataError
from stoker.formats.arrays.zarr.metadata import Metadata
from stoker.formats.arrays.zarr.validation import damaged
from stoker.importing import import_extra
from stoker.runtime.once import Once
from stoker.sources.layouts import InChunks, InMemory, InSlices, Layout, SliceDecoder, in_object
from stoker.storage import limits
from stoker.storage.folder import Folder

# How much larger than its values a chunk can be: as JSON, or as a shard of single values.
_MOST_GROWTH, _HEADER_BYTES = 64, 1 << 14


def layout_of(metadata: Metadata, name: str, reason: str) -> Layout:
    codecs = [metadata.document.get(key) for key in ("filters", "compressor", "codecs")]
    if "pickle" in json.dumps(codecs).lower():
        message = "this array holds pickles, whose loading can run code. Leave it out with fields=."
        raise DataError(message, metadata.folder, name)
    slices = ZarrSlices(folder := Folder(metadata.folder), name, reason)
    array, how = slices.array, f"through zarr-python, since {reason}"
    dtype, shape = np.dtype(array.dtype), tuple(array.shape)
    chunk = tuple(array.chunks)
    limits.check_shape(shape, dtype.itemsize, metadata.folder, name, chunk)
    if not shape:
        return in_object(slices[()][()])
    if dtype.hasobject or dtype.kind == "T":
        item = Field(np.dtype(object), (), "text" if dtype.kind == "T" else "bytes")
        return InSlices(item.dtype, shape, slices, how, item, folder)
    if not all(shape):
        return InMemory(np.zeros(shape, dtype))
    if min(chunk) < 1:
        raise damaged(metadata.folder, f"its shards have chunks of {chunk}")
    return InChunks(dtype, shape, chunk, SliceDecoder(slices, dtype, chunk), how, folder)


@dataclass(frozen=True)
class ZarrSlices:
    """Gives slices of an array, with zarr-python's failures as `DataError`s."""

    folder: Folder
    name: str
    reason: str
    _array: Once[Any] = field(default_factory=Once)

    @property
    def array(self) -> Any:
        return self._array.get(self._open)

    def __getitem__(self, index: tuple[slice, ...]) -> Array:
        array = self.array
        with self._reporting(f"the chunks at {tuple(axis.start for axis in index)}"):
            found = np.asarray(array[index])
        return found.astype(object) if found.dtype.kind == "T" else found

    def _open(self) -> Any:
        zarr = import_extra("zarr", "zarr", f"{self.folder.path}: as {self.reason}, this array")
        from stoker.formats.arrays.zarr.store import FolderStore

        with self._reporting("this array"):
            array = zarr.open_array(store := FolderStore(self.folder), mode="r")
            # Its codecs inflate whatever they are given, and only then is the size compared.
            if (dtype := np.dtype(array.dtype)).kind not in "OT":
                size = math.prod(array.shards or array.chunks) * dtype.itemsize
                store.largest_read = _MOST_GROWTH * size + _HEADER_BYTES
        return array

    @contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except DataError:
            raise
        except Exception as error:  # each codec has its own
            message = (
                f"zarr-python cannot read {what} ({error!r}). Install the codec if one is lacking, "
                "or restore the store from a good copy."
            )
            raise DataError(message, self.folder.path, self.name) from error
