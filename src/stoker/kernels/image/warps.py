"""Passes for rotation, shear and perspective: as Pillow does them, and as `grid_sample` does.

Numbers: the eight coefficients that map the centre of a new pixel to a place in the source, in
Pillow's order, and then the index of a kind in `KINDS`. Constants: each channel's fill value.
Scratch: `scratch_size` bytes.
"""

import math
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.image.passes import (
    ADDRESS,
    CHANNELS,
    CONSTANTS,
    HEIGHT,
    ITEM,
    NEW_HEIGHT,
    NEW_WIDTH,
    NUMBERS,
    SCRATCH,
    TARGET,
    WIDTH,
    WRITTEN,
    image_pass,
    images,
    job_at,
    number,
)
from stoker.kernels.image.pixels import move_item
from stoker.kernels.native import array_at, inline, move, start_of

KINDS = ("affine", "perspective", "tensor", "tensor without fill")
_AFFINE, _PERSPECTIVE, _TENSOR, _UNFILLED = range(4)
_FIXED_RANGE = 32768  # the coordinates that Pillow's fixed point of 16.16 bits can hold
_MARGIN = 2  # pixels that bicubic reaches beyond an edge
_COLUMN_BYTES = 36  # of scratch: a place, an offset and up to four words of neighbours


def scratch_size(old: Ints, new: Ints, channels: int) -> int:
    """Return the bytes that a warp needs, for images with these heights and widths."""
    padded = (old + 2 * _MARGIN).prod(axis=1) * channels + 4
    return int((padded + _COLUMN_BYTES * new[:, 1]).max(initial=0))


@inline
def _places(job: Ints, y: int) -> Any:
    """Return the source's x and y for each pixel of a new row."""
    m = array_at(job[NUMBERS], 8, np.float64)
    a, b, c, d, e, f, g, h = m[0], m[1], m[2], m[3], m[4], m[5], m[6], m[7]
    xs = array_at(job[SCRATCH], job[NEW_WIDTH], np.float64)
    ys = array_at(job[SCRATCH] + xs.nbytes, len(xs), np.float64)
    for x in range(len(xs)):
        xs[x] = a * (np.int32(x) + 0.5) + b * (y + 0.5) + c
        ys[x] = d * (np.int32(x) + 0.5) + e * (y + 0.5) + f
    for x in range(len(xs) if g or h else 0):
        depth = g * (np.int32(x) + 0.5) + h * (y + 0.5) + 1
        xs[x], ys[x] = xs[x] / depth, ys[x] / depth
    return xs, ys


@inline
def _fixed(value: float) -> Any:
    return np.int32(math.floor(value * 65536.0 + 0.5))


@inline
def _fits_fixed(m: Array, width: int, height: int) -> Any:
    reach = 0.0
    for x, y in ((0, 0), (width, 0), (0, height), (width, height)):
        reach = max(reach, abs(x * m[0] + y * m[1] + m[2]), abs(x * m[3] + y * m[4] + m[5]))
    return reach < _FIXED_RANGE


@inline
def _offsets_in_fixed_point(m: Array, y: int, height: int, width: int, out: Array) -> None:
    x0 = _fixed(m[2] + m[0] * 0.5 + m[1] * 0.5) + y * _fixed(m[1])
    y0 = _fixed(m[5] + m[3] * 0.5 + m[4] * 0.5) + y * _fixed(m[4])
    dx, dy = _fixed(m[0]), _fixed(m[3])
    for x in range(len(out)):
        column, row = np.int32(np.int32(x0 + x * dx) >> 16), np.int32(np.int32(y0 + x * dy) >> 16)
        inside = (np.uint32(column) < np.uint32(width)) & (np.uint32(row) < np.uint32(height))
        out[x] = np.int32(row * width + column) if inside else np.int32(-1)


@image_pass()
def nearest(address: int) -> int:
    """Take the nearest value, of any type.

    Pillow finds it in three ways, which round differently: by adding up floats if the axes stay
    parallel, in fixed point for any other affine map, and by the formula for a perspective.
    """
    job = job_at(address)
    m, kind, item = array_at(job[NUMBERS], 8, np.float64), int(number(job, 8)), job[ITEM]
    height, width, new_height, new_width = job[HEIGHT], job[WIDTH], job[NEW_HEIGHT], job[NEW_WIDTH]
    parallel = kind == _AFFINE and m[1] == 0 and m[3] == 0
    fixed = kind == _AFFINE and not parallel and _fits_fixed(m, new_width, new_height)
    offsets = array_at(job[SCRATCH] + 16 * new_width, new_width, np.int32)
    columns, y_sum = array_at(job[SCRATCH], new_width, np.int32), m[5] + m[4] * 0.5
    for y in range(new_height):
        if fixed:
            _offsets_in_fixed_point(m, y, height, width, offsets)
        elif parallel:
            x_sum, start = m[2] + m[0] * 0.5, int(y_sum) * width if 0 <= y_sum < height else -1
            for x in range(new_width if y == 0 else 0):
                columns[x], x_sum = int(x_sum) if 0 <= x_sum < width else -1, x_sum + m[0]
            for x in range(new_width):
                offsets[x] = -1 if (start | columns[x]) < 0 else start + columns[x]
            y_sum += m[4]
        else:
            xs, ys = _places(job, y)
            for x in range(new_width):
                column = np.rint(xs[x] - 0.5) if kind >= _TENSOR else np.floor(xs[x])
                row = np.rint(ys[x] - 0.5) if kind >= _TENSOR else np.floor(ys[x])
                inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
                offsets[x] = np.int32(row * width + column if inside else -1.0)
        for c in range(job[CHANNELS]):
            plane, fill = job[ADDRESS] + c * height * width * item, job[CONSTANTS] + c * item
            out = job[TARGET] + (c * new_height + y) * new_width * item
            for x in range(new_width):
                move_item(
                    out + x * item, fill if offsets[x] < 0 else plane + offsets[x] * item, item
                )
    return WRITTEN


@inline
def _with_margin(job: Ints) -> Any:
    """Copy the source to scratch with its edges repeated, so that no neighbour needs a check."""
    source = images(job, np.uint8)[0]
    channels, height, width = source.shape
    shape = (channels, height + 2 * _MARGIN, width + 2 * _MARGIN)
    padded = array_at(job[SCRATCH] + _COLUMN_BYTES * job[NEW_WIDTH], shape, np.uint8)
    for c in range(channels):
        for y in range(shape[1]):
            row, out = source[c, min(max(y - _MARGIN, 0), height - 1)], padded[c, y]
            move(start_of(out) + _MARGIN, start_of(row), width)
            out[:_MARGIN], out[-_MARGIN:] = row[0], row[-1]
    return start_of(padded), shape[1] * shape[2], shape[2]


@inline
def _cells(job: Ints, y: int) -> Any:
    """Return where each pixel of a new row lies in the padded source.

    That is the offset of the pixel above and to the left, or -1 if it is outside, and how far right
    of and below that it is.
    """
    (xs, ys), height, width = _places(job, y), job[HEIGHT], job[WIDTH]
    offsets = array_at(job[SCRATCH] + 16 * len(xs), len(xs), np.int32)
    for x in range(len(xs)):
        inside = (xs[x] >= 0) & (xs[x] < width) & (ys[x] >= 0) & (ys[x] < height)
        left, top = np.floor(xs[x] - 0.5), np.floor(ys[x] - 0.5)
        offset = (top + _MARGIN) * (width + 2 * _MARGIN) + left + _MARGIN
        offsets[x] = np.int32(offset if inside else -1.0)
        xs[x], ys[x] = xs[x] - 0.5 - left, ys[x] - 0.5 - top
    return offsets, xs, ys


@inline
def _fetch(start: int, pitch: int, offsets: Array, rows: int, out: Array) -> None:
    """Copy four bytes of some rows from each offset, so that the arithmetic can be vectorised."""
    for x in range(len(offsets)):
        first = start + max(offsets[x], pitch + 1)  # any harmless place for a pixel that is outside
        for row in range(rows):
            move(start_of(out) + 4 * (row * len(offsets) + x), first + row * pitch, 4)


@inline
def _byte_of(word: Any, index: int) -> Any:
    return np.float64(np.int32(word >> 8 * index & 255))


@inline
def _line(a: Any, b: Any, t: float) -> Any:
    return a + (b - a) * t


@image_pass()
def bilinear(address: int) -> int:
    job = job_at(address)
    target, (start, plane_size, pitch) = images(job, np.uint8)[1], _with_margin(job)
    fills = array_at(job[CONSTANTS], len(target), np.uint8)
    words = array_at(job[SCRATCH] + 20 * job[NEW_WIDTH], (2, job[NEW_WIDTH]), np.uint32)
    for y in range(job[NEW_HEIGHT]):
        offsets, dx, dy = _cells(job, y)
        for c in range(len(target)):
            _fetch(start + c * plane_size, pitch, offsets, 2, words)
            out, fill = target[c, y], fills[c]
            for x in range(len(out)):
                upper = _line(_byte_of(words[0, x], 0), _byte_of(words[0, x], 1), dx[x])
                lower = _line(_byte_of(words[1, x], 0), _byte_of(words[1, x], 1), dx[x])
                value = np.uint8(np.int32(_line(upper, lower, dy[x])))
                out[x] = fill if offsets[x] < 0 else value
    return WRITTEN


@inline
def _cubic(a: Any, b: Any, c: Any, d: Any, t: float) -> Any:
    return b + t * (-a + c + t * (2 * (a - b) + c - d + t * (-a + b - c + d)))


@inline
def _cubic_in_word(word: Any, t: float) -> Any:
    return _cubic(_byte_of(word, 0), _byte_of(word, 1), _byte_of(word, 2), _byte_of(word, 3), t)


@image_pass()
def bicubic(address: int) -> int:
    job = job_at(address)
    target, (start, plane_size, pitch) = images(job, np.uint8)[1], _with_margin(job)
    fills = array_at(job[CONSTANTS], len(target), np.uint8)
    words = array_at(job[SCRATCH] + 20 * job[NEW_WIDTH], (4, job[NEW_WIDTH]), np.uint32)
    for y in range(job[NEW_HEIGHT]):
        offsets, dx, dy = _cells(job, y)
        for c in range(len(target)):
            _fetch(start + c * plane_size - pitch - 1, pitch, offsets, 4, words)
            out, fill = target[c, y], fills[c]
            for x in range(len(out)):
                a, b = _cubic_in_word(words[0, x], dx[x]), _cubic_in_word(words[1, x], dx[x])
                d, e = _cubic_in_word(words[2, x], dx[x]), _cubic_in_word(words[3, x], dx[x])
                value = np.uint8(np.int32(min(max(_cubic(a, b, d, e, dy[x]), 0.0), 255.0)))
                out[x] = fill if offsets[x] < 0 else value
    return WRITTEN


@inline
def _clamped(position: int, size: int) -> Any:
    return np.uint64(min(max(position, 0), size - 1))


@inline
def _neighbours(place: float, size: int) -> Any:
    """Return the two pixels around a place and their weights, which are 0 outside the image."""
    low = math.floor(min(max(place - 0.5, -2.0), size + 1.0))
    share = place - 0.5 - low
    weights = (1 - share if 0 <= low < size else 0.0), (share if -1 <= low < size - 1 else 0.0)
    return _clamped(low, size), _clamped(low + 1, size), weights[0], weights[1]


@image_pass()
def bilinear_floats(address: int) -> int:
    """Sample with zeros outside. With a fill, torchvision then fades the result into that."""
    job = job_at(address)
    source, target = images(job, np.float32)
    channels, height, width = source.shape
    fill, fades = array_at(job[CONSTANTS], channels, np.float32), number(job, 8) != _UNFILLED
    for y in range(job[NEW_HEIGHT]):
        xs, ys = _places(job, y)
        for x in range(len(xs)):
            x0, x1, left, right = _neighbours(xs[x], width)
            y0, y1, up, down = _neighbours(ys[x], height)
            covered = (left + right) * (up + down) if fades else 1.0
            for c in range(channels):
                upper = source[c, y0, x0] * left + source[c, y0, x1] * right
                lower = source[c, y1, x0] * left + source[c, y1, x1] * right
                value = (upper * up + lower * down - fill[c]) * covered + fill[c]
                target[c, y, x] = value if covered else fill[c]
    return WRITTEN
