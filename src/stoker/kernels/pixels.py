"""Pads, crops, flips, transposes and normalises a batch of images in one pass."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import array_at, fence, inline, kernel, move, start_of
from stoker.kernels.vectors import move_stepping, stream_scaled


@inline
def _follow(positions: Ints, place: Ints, step: int, offsets: Ints) -> tuple[int, int]:
    """Find the source offsets along one axis of an image. Returns the range that is not padding."""
    low, high = len(offsets), 0
    for at in range(len(offsets)):
        position = positions[np.uint64(place[0] + at * place[1])]
        offsets[at] = position * step
        if position >= 0:
            low, high = min(low, at), at + 1
    return low, high


@inline
def _even_step(offsets: Ints, low: int, high: int) -> int:
    """The distance between neighbouring offsets, if 16 or more are evenly spaced; else 0."""
    if high - low < 16:
        return 0
    step, differences = offsets[low + 1] - offsets[low], 0
    for at in range(low + 1, high):
        differences |= offsets[np.uint64(at)] - offsets[np.uint64(at - 1)] - step
    return 0 if differences else step


@inline
def _copy_rows(target: int, width: int, source: int, rows: Ints, count: int, step: int) -> None:
    """Of each row, `count` bytes that lie `step` apart, 16 at a time. The last 16 may overlap."""
    for y in range(len(rows)):
        row, done = source + rows[y], 0
        while done < count:
            at, done = min(done, count - 16), done + 16
            there, here = target + y * width + at, row + at * step
            if step == 1:
                move_stepping(there, here, 1)
            elif step == -1:
                move_stepping(there, here, -1)
            elif step == 3:
                move_stepping(there, here, 3)
            else:
                move_stepping(there, here, -3)


@inline
def _scale(plane: Array, scale: float, shift: float, out: Array) -> None:
    """Whole cache lines are streamed, and what lies before and after them is stored as usual.

    The scale is split so that a byte times its first 16 bits is exact in float32. That is as quick
    as one product, and makes `ToTensor` give the very values that dividing by 255 gives.
    """
    wide = np.float32(scale) * np.float32(257)
    coarse = wide - (wide - np.float32(scale))
    line = (coarse, np.float32(scale - coarse), np.float32(shift))
    head = min(-start_of(out) % 64 // 4, len(out))
    tail = head + (len(out) - head) // 16 * 16
    for at in range(head, tail, 16):
        stream_scaled(start_of(out) + 4 * at, start_of(plane) + at, line)
    for start, stop in ((0, head), (tail, len(out))):
        for at in range(start, stop):
            x = np.float32(plane[at])
            out[at] = x * line[0] + (x * line[1] + line[2])


def remap(
    source: Array,
    steps: Ints,
    ys: Ints,
    xs: Ints,
    places: Ints,
    fill: Array,
    table: Array,
    lines: Array,
    out: Array,
) -> None:
    """Make each image of `out` from that of `source`, which is flat and has `steps` for its axes.

    `ys` and `xs` give the source of each position, or -1 for `fill`. Image `i` starts at
    `places[i, axis, 0]` in them, and moves on by `places[i, axis, 1]`. Each value then goes through
    its channel's row of `lines` (a scale and a shift, to float32) or of `table`, if either has any.
    """
    count, channels, height, width = out.shape
    planes = out.reshape(count, channels, height * width)
    offsets = np.empty(height, np.int64), np.empty(width, np.int64)
    plane = np.empty(height * width, source.dtype)
    _remap(source, steps, ys, xs, places, fill, table, lines, planes, plane, *offsets)


@kernel
def _remap(
    source: Array,
    steps: Ints,
    ys: Ints,
    xs: Ints,
    places: Ints,
    fill: Array,
    table: Array,
    lines: Array,
    planes: Array,
    plane: Array,
    rows: Ints,
    columns: Ints,
) -> None:
    """`plane`, `rows` and `columns` are scratch space for one channel of one image."""
    count, channels, _ = planes.shape
    height, width = len(rows), len(columns)
    for i in range(count):
        top, bottom = _follow(ys, places[i, 0], steps[2], rows)
        left, right = _follow(xs, places[i, 1], steps[3], columns)
        step = _even_step(columns, left, right) if source.itemsize == 1 else 0
        for c in range(channels):
            start = i * steps[0] + c * steps[1]
            if (bottom - top, right - left) != (height, width):
                plane[:] = fill[c]
            if abs(step) in (1, 3):
                target, first = start_of(plane) + top * width + left, start + columns[left]
                inside = rows[top:bottom]
                _copy_rows(target, width, start_of(source) + first, inside, right - left, step)
            else:
                for y in range(top, bottom):
                    for x in range(left, right):
                        at = start + rows[y] + columns[np.uint64(x)]
                        plane[np.uint64(y * width + x)] = source[np.uint64(at)]
            if lines.size:
                floats = array_at(start_of(planes[i, c]), len(plane), np.float32)
                _scale(plane, lines[c, 0], lines[c, 1], floats)
            elif table.size:
                for at in range(len(plane)):
                    planes[i, c, at] = table[c, np.uint64(plane[at])]
            else:
                move(start_of(planes[i, c]), start_of(plane), plane.nbytes)
    fence()


@kernel
def erase(images: Array, boxes: Ints, values: Array) -> None:
    """Each box is an image's number, top, left, height and width. `values` are by channel."""
    for i, top, left, height, width in boxes:
        for c in range(images.shape[1]):
            images[i, c, top : top + height, left : left + width] = values[c]
