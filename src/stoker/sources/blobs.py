"""Reads a run of bytes for each row: an image, a member of an archive, or a line of text."""

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, offsets_of
from stoker.batch import buffers
from stoker.batch.values import Blobs
from stoker.storage.file_sets import Files


def read_blobs(
    store: Files | Array, numbers: Ints, starts: Ints, sizes: Ints, end: bytes = b""
) -> Blobs:
    """Read `sizes` bytes from `starts`, in the files `numbers` or in an array in memory.

    `end` is empty, or one byte to put after each blob. Ranges in memory are not bounds-checked.
    """
    offsets = offsets_of(sizes + len(end))
    data = buffers.empty((int(offsets[-1]),), np.dtype(np.uint8))
    targets = address(data) + offsets[:-1]
    if isinstance(store, Files):
        store.read(numbers, starts, sizes, targets)
    else:
        kernels.io.copy.copy_ranges(address(store) + starts, ints(sizes), targets)
    if end:
        data[offsets[1:] - 1] = ord(end)
    return Blobs(data, offsets)
