"""Pads, crops, flips, transposes and normalises a batch of images in one pass."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import array_at, fence, inline, kernel, move, start_of
from stoker.kernels.vectors import move_stepping, stream_scaled


@inline
def _source_offsets(positions: Ints, walk: Ints, step: int, offsets: Ints) -> tuple[int, int]:
    """Fill in the source offsets along one axis of an image. Return the range without padding."""
    low, high = len(offsets), 0
    for at in range(len(offsets)):
        position = positions[np.uint64(walk[0] + at * walk[1])]
        offsets[at] = position * step
        if position >= 0:
            low, high = min(low, at), at + 1
    return low, high


@inline
def _even_step(offsets: Ints, low: int, high: int) -> int:
    """Return the distance between offsets if there are 16 or more, evenly spaced, and else 0."""
    if high - low < 16:
        return 0
    step, differences = offsets[low + 1] - offsets[low], 0
    for at in range(low + 1, high):
        differences |= offsets[np.uint64(at)] - offsets[np.uint64(at - 1)] - step
    return 0 if differences else step


@inline
def _copy_rows(target: int, width: int, source: int, rows: Ints, count: int, step: int) -> None:
    """Copy `count` bytes that lie `step` apart from each row, 16 at a time.

    `count` is at least 16, and the last 16 may overlap the ones before.
    """
    for y in range(len(rows)):
        row, done = source + rows[y], 0
        while done < count:
            at, done = min(done, count - 16), done + 16
            to_address, from_address = target + y * width + at, row + at * step
            # `move_stepping` needs its step at compile time.
            if step == 1:
                move_stepping(to_address, from_address, 1)
            elif step == -1:
                move_stepping(to_address, from_address, -1)
            elif step == 3:
                move_stepping(to_address, from_address, 3)
            else:
                move_stepping(to_address, from_address, -3)


@inline
def _scale(plane: Array, scale: float, shift: float, out: Array) -> None:
    """Write `plane * scale + shift` to `out` as float32, bypassing the caches for whole lines.

    The scale is split so that a byte times its first 16 bits is exact in float32. That is as quick
    as one product, and makes `ToTensor` give exactly the values that dividing by 255 gives.
    """
    # Veltkamp's split: multiplying by 2**8 + 1 leaves the upper 16 of 24 bits in `coarse`.
    wide = np.float32(scale) * np.float32(257)
    coarse = wide - (wide - np.float32(scale))
    coefficients = (coarse, np.float32(scale - coarse), np.float32(shift))
    head = min(-start_of(out) % 64 // 4, len(out))
    tail = head + (len(out) - head) // 16 * 16
    for at in range(head, tail, 16):
        stream_scaled(start_of(out) + 4 * at, start_of(plane) + at, coefficients)
    for start, stop in ((0, head), (tail, len(out))):
        for at in range(start, stop):
            x = np.float32(plane[at])
            out[at] = x * coefficients[0] + (x * coefficients[1] + coefficients[2])


def remap(
    source: Array,
    strides: Ints,
    ys: Ints,
    xs: Ints,
    walks: Ints,
    fill: Array,
    table: Array,
    affine: Array,
    out: Array,
) -> None:
    """Fill `out`, [images, channels, height, width], with pixels that are picked from `source`.

    `source` is flat, and `strides` are those of its four axes, in elements. `ys` and `xs` give the
    source row and column of each position, or -1 for `fill`. Image `i` starts at `walks[i, axis,
    0]` in them, and moves on by `walks[i, axis, 1]`, which is -1 for a flip.

    Each value then goes through its channel's row of `affine` (a scale and a shift, to float32) or
    else of the lookup `table`. Either may be empty.
    """
    count, channels, height, width = out.shape
    planes = out.reshape(count, channels, height * width)
    offsets = np.empty(height, np.int64), np.empty(width, np.int64)
    plane = np.empty(height * width, source.dtype)
    _remap(source, strides, ys, xs, walks, fill, table, affine, planes, plane, *offsets)


@kernel
def _remap(
    source: Array,
    strides: Ints,
    ys: Ints,
    xs: Ints,
    walks: Ints,
    fill: Array,
    table: Array,
    affine: Array,
    planes: Array,
    plane: Array,
    rows: Ints,
    columns: Ints,
) -> None:
    """Run `remap`. `plane`, `rows` and `columns` are scratch space for one channel of one image."""
    count, channels, _ = planes.shape
    height, width = len(rows), len(columns)
    for i in range(count):
        top, bottom = _source_offsets(ys, walks[i, 0], strides[2], rows)
        left, right = _source_offsets(xs, walks[i, 1], strides[3], columns)
        step = _even_step(columns, left, right) if source.itemsize == 1 else 0
        for c in range(channels):
            start = i * strides[0] + c * strides[1]
            if (bottom - top, right - left) != (height, width):
                plane[:] = fill[c]
            # A step of 1 is a planar image, 3 is interleaved RGB, and a negative one is a flip.
            if abs(step) in (1, 3):
                target, first = start_of(plane) + top * width + left, start + columns[left]
                inside = rows[top:bottom]
                _copy_rows(target, width, start_of(source) + first, inside, right - left, step)
            else:
                for y in range(top, bottom):
                    for x in range(left, right):
                        at = start + rows[y] + columns[np.uint64(x)]
                        plane[np.uint64(y * width + x)] = source[np.uint64(at)]
            if affine.size:
                floats = array_at(start_of(planes[i, c]), len(plane), np.float32)
                _scale(plane, affine[c, 0], affine[c, 1], floats)
            elif table.size:
                for at in range(len(plane)):
                    planes[i, c, at] = table[c, np.uint64(plane[at])]
            else:
                move(start_of(planes[i, c]), start_of(plane), plane.nbytes)
    fence()


@kernel
def erase(images: Array, boxes: Ints, values: Array) -> None:
    """Fill each box (image, top, left, height, width) in place, with one value for each channel."""
    for i, top, left, height, width in boxes:
        for c in range(images.shape[1]):
            images[i, c, top : top + height, left : left + width] = values[c]
