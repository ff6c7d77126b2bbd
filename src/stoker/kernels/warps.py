"""Passes for rotation, shear and perspective: as Pillow does them, and as `grid_sample` does.

Numbers: the eight coefficients that map the centre of a new pixel to a place in the source, in
Pillow's order, and then the index of a kind in `KINDS`. Constants: each channel's fill value.
Scratch: 24 bytes for each new column.
"""

import math
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import array_at, inline
from stoker.kernels.passes import (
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
from stoker.kernels.pixels import move_item

KINDS = ("affine", "perspective", "tensor", "tensor without fill")
_AFFINE, _PERSPECTIVE, _TENSOR, _UNFILLED = range(4)
_FIXED_RANGE = 32768  # the coordinates that Pillow's fixed point of 16.16 bits can hold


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
    y_sum = m[5] + m[4] * 0.5
    for y in range(new_height):
        if fixed:
            _offsets_in_fixed_point(m, y, height, width, offsets)
        else:
            xs, ys = _places(job, y)
            x_sum = m[2] + m[0] * 0.5
            for x in range(new_width):
                column, row = (x_sum, y_sum) if parallel else (xs[x], ys[x])
                if kind >= _TENSOR:
                    column, row = np.rint(column - 0.5), np.rint(row - 0.5)
                inside = 0 <= column < width and 0 <= row < height
                offsets[x], x_sum = int(row) * width + int(column) if inside else -1, x_sum + m[0]
            y_sum += m[4]
        for c in range(job[CHANNELS]):
            plane, fill = job[ADDRESS] + c * height * width * item, job[CONSTANTS] + c * item
            out = job[TARGET] + (c * new_height + y) * new_width * item
            for x in range(new_width):
                move_item(
                    out + x * item, fill if offsets[x] < 0 else plane + offsets[x] * item, item
                )
    return WRITTEN


@inline
def _clamped(position: int, size: int) -> Any:
    return np.uint64(min(max(position, 0), size - 1))


@inline
def _line(a: Any, b: Any, d: float) -> Any:
    return np.float64(a) + (np.float64(b) - np.float64(a)) * d


@image_pass()
def bilinear(address: int) -> int:
    job = job_at(address)
    source, target = images(job, np.uint8)
    channels, height, width = source.shape
    fill = array_at(job[CONSTANTS], channels, np.uint8)
    for y in range(job[NEW_HEIGHT]):
        xs, ys = _places(job, y)
        for x in range(len(xs)):
            if not (0 <= xs[x] < width and 0 <= ys[x] < height):
                for c in range(channels):
                    target[c, y, x] = fill[c]
                continue
            left, top = math.floor(xs[x] - 0.5), math.floor(ys[x] - 0.5)
            dx, dy = xs[x] - 0.5 - left, ys[x] - 0.5 - top
            x0, x1 = _clamped(left, width), _clamped(left + 1, width)
            y0, y1 = _clamped(top, height), _clamped(top + 1, height)
            for c in range(channels):
                upper = _line(source[c, y0, x0], source[c, y0, x1], dx)
                lower = _line(source[c, y1, x0], source[c, y1, x1], dx)
                target[c, y, x] = np.int32(_line(upper, lower, dy))
    return WRITTEN


@inline
def _cubic(a: Any, b: Any, c: Any, d: Any, t: float) -> Any:
    return b + t * (-a + c + t * (2 * (a - b) + c - d + t * (-a + b - c + d)))


@inline
def _cubic_in_row(source: Array, c: int, y: Any, xs: Any, t: float) -> Any:
    first, second = np.int64(source[c, y, xs[0]]), np.int64(source[c, y, xs[1]])
    return _cubic(first, second, np.int64(source[c, y, xs[2]]), np.int64(source[c, y, xs[3]]), t)


@inline
def _around(position: int, size: int) -> Any:
    before, at = _clamped(position - 1, size), _clamped(position, size)
    return before, at, _clamped(position + 1, size), _clamped(position + 2, size)


@image_pass()
def bicubic(address: int) -> int:
    job = job_at(address)
    source, target = images(job, np.uint8)
    channels, height, width = source.shape
    fill = array_at(job[CONSTANTS], channels, np.uint8)
    for y in range(job[NEW_HEIGHT]):
        xs, ys = _places(job, y)
        for x in range(len(xs)):
            if not (0 <= xs[x] < width and 0 <= ys[x] < height):
                for c in range(channels):
                    target[c, y, x] = fill[c]
                continue
            left, top = math.floor(xs[x] - 0.5), math.floor(ys[x] - 0.5)
            dx, dy = xs[x] - 0.5 - left, ys[x] - 0.5 - top
            columns, rows = _around(left, width), _around(top, height)
            for c in range(channels):
                value = _cubic(
                    _cubic_in_row(source, c, rows[0], columns, dx),
                    _cubic_in_row(source, c, rows[1], columns, dx),
                    _cubic_in_row(source, c, rows[2], columns, dx),
                    _cubic_in_row(source, c, rows[3], columns, dx),
                    dy,
                )
                target[c, y, x] = min(max(np.int32(value), 0), 255)
    return WRITTEN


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
