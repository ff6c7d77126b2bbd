"""A callback for C libraries that list chunks one by one. In Python it takes 3 µs a chunk."""

from typing import Any

import numpy as np

from stoker.kernels.native import array_at, callback


@callback("int32(int64, uint32, int64, int64, int64)")
def note_chunk(origin: int, mask: int, offset: int, size: int, notes: int) -> Any:
    """`notes` points at a table's address, its rows, its width and how many rows are filled."""
    head = array_at(notes, 4, np.int64)
    if head[3] == head[1]:
        return -1
    row = array_at(head[0] + 8 * head[2] * head[3], head[2], np.int64)
    place = array_at(origin, head[2] - 3, np.int64)
    row[0], row[1], row[2] = mask, offset, size
    for axis in range(len(place)):
        row[3 + axis] = place[axis]
    head[3] += 1
    return 0
