"""A compiled callback for C libraries that list chunks one by one. Python takes 3 µs a chunk."""

from typing import Any

import numpy as np

from stoker.kernels.native import array_at, callback


@callback("int32(int64, uint32, int64, int64, int64)")
def note_chunk(origin: int, mask: int, offset: int, size: int, state: int) -> Any:
    """Append a chunk's filter mask, file offset, size and coordinates to a table.

    This is a callback for `H5Dchunk_iter`. `state` points at four int64s: the table's address, its
    number of rows, its width and how many rows are filled. Returns 0 to go on, or -1, which stops
    the iteration with an error, if the table is full.
    """
    header = array_at(state, 4, np.int64)
    if header[3] == header[1]:
        return -1
    row = array_at(header[0] + 8 * header[2] * header[3], header[2], np.int64)
    coordinates = array_at(origin, header[2] - 3, np.int64)
    row[0], row[1], row[2] = mask, offset, size
    for axis in range(len(coordinates)):
        row[3 + axis] = coordinates[axis]
    header[3] += 1
    return 0
