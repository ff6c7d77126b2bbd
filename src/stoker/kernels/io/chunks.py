"""Finds the chunks of a grid that boxes touch, and copies decoded chunks into those boxes.

Boxes share their extents. Except for `cut`, they are sorted by their start on axis 0.
"""

import numpy as np

from stoker.arrays import Ints
from stoker.kernels.io.copy import copy_box, fold
from stoker.kernels.native import kernel

# The addresses of blocks, where each starts in the array, and the extents and strides of all.
_Grid = tuple[Ints, Ints, Ints, Ints]


def touched(starts: Ints, extents: Ints, chunk: Ints, grid: Ints) -> Ints:
    """Return the numbers, in C order, of the chunks that the boxes overlap.

    `chunk` is the shape of a chunk, and `grid` the number of chunks on each axis. A box that
    overlaps the same chunks as the box before it adds none, but other duplicates remain.
    """
    first, last = np.empty((2, len(extents)), np.int64)
    arguments = (starts, extents, chunk, grid, first, last)
    # A kernel cannot allocate, so the first call only counts.
    chunks = np.empty(_touched(*arguments, np.empty(0, np.int64)), np.int64)
    _touched(*arguments, chunks)
    return chunks


@kernel
def _touched(
    starts: Ints, extents: Ints, chunk: Ints, grid: Ints, first: Ints, last: Ints, out: Ints
) -> int:
    """Count the chunks, and write their numbers to `out` as far as it has room."""
    axes, found = len(extents), 0
    for box in range(len(starts)):
        same, count = box > 0, 1
        for axis in range(axes):
            low = starts[box, axis] // chunk[axis]
            high = (starts[box, axis] + extents[axis] - 1) // chunk[axis]
            same = same and low == first[axis] and high == last[axis]
            first[axis], last[axis] = low, high
            count *= high - low + 1
        if same:
            continue
        for i in range(min(count, len(out) - found)):
            number, weight, rest = 0, 1, i
            for axis in range(axes - 1, -1, -1):
                width = last[axis] - first[axis] + 1
                number += (first[axis] + rest % width) * weight
                weight *= grid[axis]
                rest //= width
            out[found + i] = number
        found += count
    return found


def scatter(chunks: _Grid, boxes: _Grid, shape: Ints, spans: Ints, item: int) -> None:
    """Copy decoded chunks into the boxes that they overlap.

    Chunk `i` may overlap the boxes in `range(*spans[i])`. What lies outside the array's `shape` is
    left out, and `item` is the size of an element in bytes. Chunks with the same start on axis 0
    fill a box together, while its memory is still in the CPU's cache.
    """
    loops, overlap = np.empty((len(shape), 4), np.int64), np.empty(len(shape), np.int64)
    _scatter(chunks, boxes, shape, spans, item, loops, overlap)


@kernel
def _scatter(
    chunks: _Grid, boxes: _Grid, shape: Ints, spans: Ints, item: int, loops: Ints, overlap: Ints
) -> None:
    sources, origins, chunk, strides = chunks
    targets, starts, extents, target_strides = boxes
    axes, first = len(extents), 0
    while first < len(sources):
        stop = first + 1
        while stop < len(sources) and origins[stop, 0] == origins[first, 0]:
            stop += 1
        for box in range(spans[first, 0], spans[first, 1]):
            for i in range(first, stop):
                source, target, overlaps = sources[i], targets[box], True
                for axis in range(axes):
                    origin, start = origins[i, axis], starts[box, axis]
                    low = max(origin, start)
                    high = min(origin + chunk[axis], start + extents[axis], shape[axis])
                    overlap[axis] = high - low
                    overlaps = overlaps and high > low
                    source += (low - origin) * strides[axis]
                    target += (low - start) * target_strides[axis]
                if overlaps:
                    depth, size = fold(overlap, strides, target_strides, item, loops)
                    copy_box(target, source, loops, depth, size)
        first = stop


@kernel
def cut(
    arrays: tuple[Ints, Ints, Ints],
    offsets: Ints,
    boxes: tuple[Ints, Ints, Ints, Ints],
    height: int,
    target_step: int,
    pieces: Ints,
) -> int:
    """Cut boxes where they cross from one chunk of whole rows to the next. Count the pieces.

    For each array, `arrays` has the number of its first chunk, and the rows and bytes of a chunk.
    `offsets` has each chunk's place in its file. For each box, `boxes` has its array, its starts,
    its offset in that array as if contiguous, and its target. Each column of `pieces` gets an
    array, the file offsets of the chunk and of the piece, a target and a height.
    """
    firsts, heights, sizes = arrays
    segments, starts, places, targets = boxes
    count = 0
    for i in range(len(segments)):
        segment, done = segments[i], 0
        while done < height:
            chunk, top = divmod(starts[i, 0] + done, heights[segment])
            start = offsets[firsts[segment] + chunk]
            rows = min(heights[segment] - top, height - done)
            place = places[i] + done * (sizes[segment] // heights[segment])
            pieces[0, count], pieces[1, count] = segment, start
            pieces[2, count] = start + place - chunk * sizes[segment]
            pieces[3, count], pieces[4, count] = targets[i] + done * target_step, rows
            count, done = count + 1, done + rows
    return count
