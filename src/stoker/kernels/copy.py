"""Copies boxes of bytes between strided arrays that are given by address."""

import numpy as np

from stoker.arrays import Ints
from stoker.kernels.native import fence, inline, kernel, move, prefetch
from stoker.kernels.vectors import stream_line

_AHEAD = 3  # boxes between a prefetch and its copy
_FAR = 8  # the same for looking up its pages, which takes longer
_PAGE = 4096
_LONG, _MUCH = 1024, 1 << 20  # bytes of a piece, and of all, from which on a copy is streamed


@inline
def fold(extents: Ints, source: Ints, target: Ints, item: int, loops: Ints) -> tuple[int, int]:
    """Reduce a box, given both sides' strides, to the fewest loops round one contiguous piece.

    Returns the number of loops and the size of the piece. Each row of `loops`, innermost first,
    becomes: count, source step, target step, counter.
    """
    depth, size = 0, item
    for axis in range(len(extents) - 1, -1, -1):
        count = extents[axis]
        if count == 1:
            continue
        if depth == 0 and source[axis] == size and target[axis] == size:
            size *= count
        else:
            loops[depth, 0], loops[depth, 1], loops[depth, 2] = count, source[axis], target[axis]
            loops[depth, 3] = 0
            depth += 1
    for level in range(1, depth):
        if loops[0, 0] * size < 64 and loops[level, 0] > loops[0, 0]:  # too short to pay its way
            for column in range(3):
                loops[0, column], loops[level, column] = loops[level, column], loops[0, column]
    return depth, size


@inline
def _pieces(target: int, source: int, loops: Ints, size: int) -> None:
    count, source_step, target_step = loops[0, 0], loops[0, 1], loops[0, 2]
    for i in range(count):
        move(target + i * target_step, source + i * source_step, size)


@inline
def copy_box(target: int, source: int, loops: Ints, depth: int, size: int) -> None:
    """Run the loops that `fold` made."""
    if depth == 0:
        move(target, source, size)
        return
    while True:
        # A constant size turns the call of memcpy into a single move.
        if size == 1:
            _pieces(target, source, loops, 1)
        elif size == 2:
            _pieces(target, source, loops, 2)
        elif size == 4:
            _pieces(target, source, loops, 4)
        elif size == 8:
            _pieces(target, source, loops, 8)
        else:
            _pieces(target, source, loops, size)
        level = 1
        while level < depth and loops[level, 3] == loops[level, 0] - 1:
            source -= loops[level, 3] * loops[level, 1]
            target -= loops[level, 3] * loops[level, 2]
            loops[level, 3] = 0
            level += 1
        if level == depth:
            return
        loops[level, 3] += 1
        source += loops[level, 1]
        target += loops[level, 2]


@inline
def _stream(target: int, source: int, size: int, coming: int) -> None:
    """For much more than the caches hold: they need not load what is about to be overwritten."""
    head = min(-target % 64, size)
    tail = head + (size - head) // 64 * 64
    move(target, source, head)
    for at in range(head, tail, 64):
        prefetch(coming + at)
        stream_line(target + at, source + at)
    move(target + tail, source + tail, size - tail)


@kernel
def locate(
    bases: Ints, shapes: Ints, strides: Ints, segments: Ints, starts: Ints, extents: Ints, out: Ints
) -> bool:
    """Find where each box starts. False if one reaches outside the array of its segment."""
    for i in range(len(segments)):
        segment = segments[i]
        place = bases[segment]
        for axis in range(len(extents)):
            start = starts[i, axis]
            if start < 0 or start + extents[axis] > shapes[segment, axis]:
                return False
            place += start * strides[segment, axis]
        out[i] = place
    return True


def gather(
    sources: Ints,
    strides: Ints,
    segments: Ints,
    extents: Ints,
    targets: Ints,
    target_strides: Ints,
    item: int,
) -> None:
    """Copy a box of `extents` from each source, with its segment's strides, to each target."""
    loops = np.empty((len(extents), 4), np.int64)
    _gather(sources, strides, segments, extents, targets, target_strides, item, loops)


@kernel
def _gather(
    sources: Ints,
    strides: Ints,
    segments: Ints,
    extents: Ints,
    targets: Ints,
    target_strides: Ints,
    item: int,
    loops: Ints,
) -> None:
    segment, depth, size = -1, 0, 0
    for i in range(len(sources)):
        if segments[i] != segment:
            segment = segments[i]
            depth, size = fold(extents, strides[segment], target_strides, item, loops)
        coming = sources[min(i + _AHEAD, len(sources) - 1)]
        if depth <= 1 and size >= _LONG and size * len(sources) >= _MUCH:
            far = sources[min(i + _FAR, len(sources) - 1)]
            prefetch(far)
            prefetch(far + size - 1)
            count, source_step, target_step = 1, 0, 0
            if depth:
                count, source_step, target_step = loops[0, 0], loops[0, 1], loops[0, 2]
            for j in range(count):
                source = sources[i] + j * source_step
                ahead = source + _PAGE if size > 2 * _PAGE else coming + j * source_step
                _stream(targets[i] + j * target_step, source, size, ahead)
        else:
            for line in range(0, min(size, 256), 64):
                prefetch(coming + line)
            copy_box(targets[i], sources[i], loops, depth, size)
    fence()


@kernel
def copy_ranges(sources: Ints, sizes: Ints, targets: Ints) -> None:
    for i in range(len(sources)):
        if i + _AHEAD < len(sources):
            prefetch(sources[i + _AHEAD])
        move(targets[i], sources[i], sizes[i])
