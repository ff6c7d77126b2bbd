"""Decides how one dataset is read: in place, by our own decoders, or by h5py."""

import math
import sys
from typing import Any

import h5py
import numpy as np

from stoker.batch.field import Field
from stoker.codecs.filters import ChunkFilter
from stoker.errors import DataError
from stoker.formats.arrays.hdf5.access import Slices, filters_of, missing_filters
from stoker.formats.arrays.hdf5.chunks import ChunkDecoder
from stoker.sources.layouts import (
    InChunks,
    InMemory,
    InSlices,
    Layout,
    SliceDecoder,
    in_file,
    in_object,
)
from stoker.storage import limits
from stoker.storage.files import File

# Filters are identified by the numbers that HDF5 has registered for them.
_SHUFFLE = 2
_FILTERS = {
    1: "deflate",
    _SHUFFLE: "shuffle",
    3: "fletcher32",
    32000: "lzf",
    32001: "blosc",
    32015: "zstd",
}
_SLICE = 1 << 18  # bytes that h5py is asked for at a time where there are no chunks


def layout_of(dataset: Any, file: File | None = None) -> Layout:
    """Choose how a dataset is read, and return its layout.

    `file` is the file that holds it, or None if that is unknown, as behind an external link.
    """
    path, name = dataset.file.filename, dataset.name
    if dataset.shape is None:
        raise DataError("this dataset has no shape. Leave it out with fields=.", path, name)
    dtype, shape = dataset.dtype.base, (*dataset.shape, *dataset.dtype.shape)
    if not dataset.shape:
        return _scalar(dataset)
    chunk = (*dataset.chunks, *dataset.dtype.shape) if dataset.chunks else None
    limits.check_shape(shape, dtype.itemsize, path, name, chunk or ())
    if not dataset.size:
        return InMemory(np.zeros(shape, dtype), _item_field(dtype))
    if file is None and is_plain_file(dataset.file):
        file = File(path)
    slices = Slices(file, name, None if file else dataset)
    if dtype.hasobject:
        how = "through h5py, since its items vary in length"
        return InSlices(dtype, shape, slices, how, _item_field(dtype), file)

    reason = _needs_h5py(dataset) if file else "the file is open for writing or has its own driver"
    if file and not reason and not chunk:
        return in_file(file, dataset.id.get_offset(), dtype, shape)
    if file and not reason and chunk:
        filters = [
            ChunkFilter(_FILTERS[code], values[0] if code == _SHUFFLE else 1)
            for code, values, _ in filters_of(dataset)
        ]
        decoder = ChunkDecoder(SliceDecoder(slices, dtype, chunk), file, name, shape, filters)
        how = " + ".join(step.name for step in filters) or "uncompressed"
        # A dataset that is larger than its file has chunks that were never written.
        is_plain = not filters and math.prod(shape) * dtype.itemsize <= file.size
        offsets = decoder.offsets if is_plain else None
        return InChunks(dtype, shape, chunk, decoder, how, file, chunk_offsets=offsets)
    how = f"through h5py, since {reason}"
    if not chunk and file is None:
        return InSlices(dtype, shape, slices, how)
    chunk = chunk or _default_chunk(shape, dtype.itemsize)
    sole = None if dataset.is_virtual or dataset.external else file
    return InChunks(dtype, shape, chunk, SliceDecoder(slices, dtype, chunk), how, sole, bool(file))


def _scalar(dataset: Any) -> Layout:
    missing_filters(dataset)  # registers the plugins that it may need
    value, dtype = dataset[()], dataset.dtype.base
    if isinstance(value, bytes) and dtype.hasobject:
        return InMemory(np.array(value, object), _item_field(dtype))
    return in_object(value)


def is_plain_file(handle: Any) -> bool:
    """Whether the file on disk is the one that is open, and all that there is to it."""
    if handle.mode != "r" or handle.swmr_mode or handle.driver not in ("sec2", "windows"):
        return False
    if sys.platform == "win32":  # where an open file cannot be replaced
        return True
    try:
        return File(handle.filename).is_open_as(handle.id.get_vfd_handle())
    except (OSError, DataError):
        return False


def _needs_h5py(dataset: Any) -> str | None:
    """Why only h5py can read a dataset, if that is so."""
    properties = dataset.id.get_create_plist()
    # `dtype` is the type in memory: 12-bit integers show as int16, and bfloat16 as float32.
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        return "its stored type needs converting"
    if properties.get_layout() == h5py.h5d.CHUNKED:
        # Here HDF5 lists chunks under wrong coordinates, which sampling could miss. Only the newer
        # object headers can have the index that is at fault.
        late_axis = dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None
        if late_axis and h5py.h5o.get_info(dataset.id).hdr.version > 1:
            return "its one unlimited axis is not the first"
        for code, values, name in filters_of(dataset):
            if code not in _FILTERS or (code == _SHUFFLE and not (values and values[0])):
                return f"it has the filter {name or code}"
        return None
    if properties.get_layout() != h5py.h5d.CONTIGUOUS or properties.get_external_count():
        return "its layout is compact, virtual or external"
    # After a user block, a dataset that was never written has an offset all the same.
    if dataset.id.get_storage_size() != dataset.size * dataset.dtype.itemsize:
        return "it was never written"
    return None


def _item_field(dtype: np.dtype[Any]) -> Field | None:
    """The field of one item, for strings and arrays of varying length."""
    if dtype != object:
        return None
    inner = h5py.check_vlen_dtype(dtype)
    if inner in (str, bytes):
        return Field(np.dtype(object), (), "text")
    return None if inner is None else Field(np.dtype(inner).newbyteorder("="), (None,))


def _default_chunk(shape: tuple[int, ...], item: int) -> tuple[int, ...]:
    """A shape to use as the chunk of a dataset that has none."""
    sizes: list[int] = []
    for size in reversed(shape):
        sizes.insert(0, min(size, max(_SLICE // (item * math.prod(sizes)), 1)))
    return tuple(sizes)
