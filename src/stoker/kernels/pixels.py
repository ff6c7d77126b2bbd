"""Pads, crops, flips, transposes and normalises a batch of images in one pass."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.copy import stream
from stoker.kernels.native import fence, inline, kernel, move, move_reversed, start_of

_TILE = 1024  # values that are converted at a time, in the CPU's first cache


@inline
def _copy_run(target: int, source: int, count: int, step: int) -> None:
    """At least 16 bytes, forwards or backwards, 16 at a time. The last of them may overlap."""
    at, last = 0, count - 16
    while True:
        if step == 1:
            move(target + at, source + at, 16)
        else:
            move_reversed(target + at, source - at - 15)
        if at == last:
            return
        at = min(at + 16, last)


@inline
def _scale(plane: Array, scale: float, shift: float, tile: Array) -> None:
    for u in range(np.uint64(len(plane))):
        tile[u] = plane[u] * scale + shift


@kernel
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
    size, flat = height * width, out.reshape(-1)
    plane, tile = np.empty(size, source.dtype), np.empty(_TILE, np.float32)
    offsets = np.empty(width, np.int64)
    for i in range(count):
        low, high = width, 0
        for x in range(width):
            offsets[x] = xs[places[i, 1, 0] + x * places[i, 1, 1]] * steps[3]
            if xs[places[i, 1, 0] + x * places[i, 1, 1]] >= 0:
                low, high = min(low, x), x + 1
        step = offsets[low + 1] - offsets[low] if high - low >= 16 else 0
        run = source.itemsize == 1 and abs(step) == 1
        for x in range(low + 1, high):
            run &= offsets[x] - offsets[x - 1] == step
        for c in range(channels):
            plane[:] = fill[c]
            for y in range(height):
                row = ys[places[i, 0, 0] + y * places[i, 0, 1]]
                line = i * steps[0] + c * steps[1] + row * steps[2]
                if row >= 0 and run:
                    start = start_of(source) + line + offsets[low]
                    _copy_run(start_of(plane) + y * width + low, start, high - low, step)
                elif row >= 0:
                    for x in range(low, high):
                        plane[np.uint64(y * width + x)] = source[
                            np.uint64(line + offsets[np.uint64(x)])
                        ]
            at = (i * channels + c) * size
            if lines.shape[1]:
                for first in range(0, size, _TILE):
                    _scale(plane[first : first + _TILE], lines[c, 0], lines[c, 1], tile)
                    target, made = (
                        start_of(flat) + 4 * (at + first),
                        start_of(tile),
                    )
                    stream(target, made, 4 * min(_TILE, size - first), made)
            elif table.shape[1]:
                for u in range(size):
                    flat[np.uint64(at + u)] = table[c, np.uint64(plane[np.uint64(u)])]
            else:
                move(
                    start_of(flat) + at * flat.itemsize,
                    start_of(plane),
                    size * flat.itemsize,
                )
    fence()


@kernel
def erase(images: Array, boxes: Ints, values: Array) -> None:
    """Each box is an image's number, top, left, height and width. `values` are by channel."""
    for i, top, left, height, width in boxes:
        for c in range(images.shape[1]):
            images[i, c, top : top + height, left : left + width] = values[c]
