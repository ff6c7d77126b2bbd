"""Copies boxes (rectangular slices) between strided arrays that are given by address.

Strides, and `item`, the size of an element, are in bytes.
"""

import math

import numpy as np

from stoker.arrays import Ints
from stoker.kernels.native import array_at, fence, inline, kernel, move, prefetch
from stoker.kernels.vectors import stream_line

_PREFETCH_AHEAD = 3  # boxes between a prefetch and its copy
_PAGE_PREFETCH_AHEAD = 8  # the same for looking up its pages, which takes longer
_PAGE = 4096
# A copy bypasses the CPU's caches if each contiguous piece, and the total, has so many bytes.
_STREAM_PIECE, _STREAM_TOTAL = 512, 1 << 20


@inline
def fold(extents: Ints, source: Ints, target: Ints, item: int, loops: Ints) -> tuple[int, int]:
    """Plan the copy of a box as nested loops around one contiguous piece.

    `source` and `target` are the strides of the two sides. Returns the number of loops and the size
    of the piece. Each row of `loops`, innermost first, becomes: count, source step, target step,
    counter.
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
        # An innermost loop over less than a cache line is mostly overhead, so swap in a longer one.
        if loops[0, 0] * size < 64 and loops[level, 0] > loops[0, 0]:
            for column in range(3):
                loops[0, column], loops[level, column] = loops[level, column], loops[0, column]
    return depth, size


@inline
def _copy_pieces(target: int, source: int, loops: Ints, size: int) -> None:
    count, source_step, target_step = loops[0, 0], loops[0, 1], loops[0, 2]
    for i in range(count):
        move(target + i * target_step, source + i * source_step, size)


@inline
def copy_box(target: int, source: int, loops: Ints, depth: int, size: int) -> None:
    """Copy one box by running the loops that `fold` planned."""
    if depth == 0:
        move(target, source, size)
        return
    while True:
        # A constant size turns the call of memcpy into a single move.
        if size == 1:
            _copy_pieces(target, source, loops, 1)
        elif size == 2:
            _copy_pieces(target, source, loops, 2)
        elif size == 4:
            _copy_pieces(target, source, loops, 4)
        elif size == 8:
            _copy_pieces(target, source, loops, 8)
        else:
            _copy_pieces(target, source, loops, size)
        # Advance the outer loops. Their counters end at zero, so `loops` can be used again.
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
def _stream_copy(target: int, source: int, size: int, upcoming: int) -> None:
    """Copy with non-temporal stores, and prefetch as many bytes from `upcoming`.

    An ordinary store first loads the cache line that it is about to overwrite, which is wasted when
    the copy is much larger than the caches.
    """
    # Non-temporal stores write whole aligned cache lines. Both ends are copied as usual.
    head = min(-target % 64, size)
    tail = head + (size - head) // 64 * 64
    move(target, source, head)
    for at in range(head, tail, 64):
        prefetch(upcoming + at)
        stream_line(target + at, source + at)
    move(target + tail, source + tail, size - tail)


@kernel
def locate(
    bases: Ints, shapes: Ints, strides: Ints, segments: Ints, starts: Ints, extents: Ints, out: Ints
) -> bool:
    """Write the address of each box to `out`. Return False if a box is out of bounds.

    Box `i` starts at `starts[i]` in array number `segments[i]`. `bases`, `shapes` and `strides`
    have an entry for each array.
    """
    for i in range(len(segments)):
        segment = segments[i]
        address = bases[segment]
        for axis in range(len(extents)):
            start = starts[i, axis]
            if start < 0 or start + extents[axis] > shapes[segment, axis]:
                return False
            address += start * strides[segment, axis]
        out[i] = address
    return True


def gather(
    sources: Ints,
    strides: Ints,
    segments: Ints,
    extents: Ints,
    targets: Ints,
    target_strides: Ints,
    item: int,
    heights: Ints | None = None,
) -> None:
    """Copy a box of `extents` from each source, with its segment's strides, to each target.

    With `heights`, each box has an extent of its own on axis 0.
    """
    # Most boxes are one run of bytes on both sides. Their kernel takes far less time to compile.
    sizes = extents.tolist()
    is_alike = strides.tobytes() == strides[0].tobytes() * len(strides)  # in all segments
    sides = strides[0].tolist(), target_strides.tolist()
    if heights is None and is_alike and all(_is_one_run(sizes, side, item) for side in sides):
        _gather_runs(sources, targets, item * math.prod(sizes))
        return
    loops = np.empty((len(extents), 4), np.int64)
    heights = np.full(len(sources), extents[0]) if heights is None else heights
    boxes = segments, heights, extents.copy(), targets, target_strides
    _gather(sources, strides, *boxes, item, loops)


def _is_one_run(sizes: list[int], strides: list[int], item: int) -> bool:
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size > 1 and stride != item:
            return False
        item *= size
    return True


@kernel
def _gather_runs(sources: Ints, targets: Ints, size: int) -> None:
    last = len(sources) - 1
    for i in range(len(sources)):
        upcoming = sources[min(i + _PREFETCH_AHEAD, last)]
        if size >= _STREAM_PIECE and size * len(sources) >= _STREAM_TOTAL:
            far = sources[min(i + _PAGE_PREFETCH_AHEAD, last)]
            prefetch(far)
            prefetch(far + size - 1)
            ahead = sources[i] + _PAGE if size > 2 * _PAGE else upcoming
            _stream_copy(targets[i], sources[i], size, ahead)
        else:
            for line in range(0, min(size, 256), 64):
                prefetch(upcoming + line)
            move(targets[i], sources[i], size)
    fence()


@kernel
def _gather(
    sources: Ints,
    strides: Ints,
    segments: Ints,
    heights: Ints,
    extents: Ints,
    targets: Ints,
    target_strides: Ints,
    item: int,
    loops: Ints,
) -> None:
    segment, depth, size = -1, 0, 0
    for i in range(len(sources)):
        if segments[i] != segment or heights[i] != extents[0]:
            segment, extents[0] = segments[i], heights[i]
            depth, size = fold(extents, strides[segment], target_strides, item, loops)
        upcoming = sources[min(i + _PREFETCH_AHEAD, len(sources) - 1)]
        if depth <= 1 and size >= _STREAM_PIECE and size * len(sources) >= _STREAM_TOTAL:
            far = sources[min(i + _PAGE_PREFETCH_AHEAD, len(sources) - 1)]
            prefetch(far)
            prefetch(far + size - 1)
            count, source_step, target_step = 1, 0, 0
            if depth:
                count, source_step, target_step = loops[0, 0], loops[0, 1], loops[0, 2]
            for j in range(count):
                source = sources[i] + j * source_step
                ahead = source + _PAGE if size > 2 * _PAGE else upcoming + j * source_step
                _stream_copy(targets[i] + j * target_step, source, size, ahead)
        else:
            for line in range(0, min(size, 256), 64):
                prefetch(upcoming + line)
            copy_box(targets[i], sources[i], loops, depth, size)
    fence()


@kernel
def copy_ranges(sources: Ints, sizes: Ints, targets: Ints) -> None:
    """Copy `sizes[i]` bytes from the address `sources[i]` to `targets[i]`, for each `i`."""
    for i in range(len(sources)):
        if i + _PREFETCH_AHEAD < len(sources):
            prefetch(sources[i + _PREFETCH_AHEAD])
        move(targets[i], sources[i], sizes[i])


@inline
def _offset_at(source: int, index: int, width: int) -> int:
    if width == 4:
        return int(array_at(source, index + 1, np.int32)[np.uint64(index)])
    return int(array_at(source, index + 1, np.int64)[np.uint64(index)])


@kernel
def join_offsets(
    sources: Ints, counts: Ints, width: int, lows: Ints, highs: Ints, out: Ints
) -> bool:
    """Write the offsets that ranges of ragged rows have end to end. Return whether all ascend.

    Range `i` has `counts[i]` rows, and so one more offset of `width` bytes at `sources[i]`. The
    first and the last of those go to `lows` and `highs`.
    """
    at, ascend, out[0] = 0, True, 0
    for i in range(len(sources)):
        lows[i] = last = _offset_at(sources[i], 0, width)
        shift = out[at] - last
        for row in range(1, counts[i] + 1):
            offset = _offset_at(sources[i], row, width)
            ascend &= offset >= last
            out[np.uint64(at + row)], last = offset + shift, offset
        highs[i] = last
        at += counts[i]
    return ascend
