"""Pads, crops, flips, transposes and normalises a batch of images in one pass."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import kernel


@kernel
def remap(
    source: Array, steps: Ints, ys: Ints, xs: Ints, table: Array, fill: Array, out: Array
) -> None:
    """`out[i, c, y, x]` becomes `table[c, source[i, c, ys[i, y], xs[i, x]]]`.

    `source` is flat, with `steps` for its four axes. Where `ys` or `xs` is negative, the result is
    `fill[c]`. A table without columns leaves values as they are.
    """
    count, channels, height, width = out.shape
    flat, offsets = out.reshape(-1), np.empty(width, np.uint64)
    for i in range(count):
        low, high = width, 0
        for x in range(width):
            offsets[x] = max(xs[i, x], 0) * steps[3]
            if xs[i, x] >= 0:
                low, high = min(low, x), x + 1
        holes = False
        for x in range(low, high):
            holes |= xs[i, x] < 0
        for c in range(channels):
            values, blank = table[c], fill[c]
            for y in range(height):
                at = np.uint64(((i * channels + c) * height + y) * width)
                first, last = (low, high) if ys[i, y] >= 0 and low < high else (0, 0)
                line = np.uint64(i * steps[0] + c * steps[1] + max(ys[i, y], 0) * steps[2])
                for x in range(first):
                    flat[at + np.uint64(x)] = blank
                if table.shape[1]:
                    for u in range(np.uint64(first), np.uint64(last)):
                        flat[at + u] = values[np.uint64(source[line + offsets[u]])]
                else:
                    for u in range(np.uint64(first), np.uint64(last)):
                        flat[at + u] = source[line + offsets[u]]
                for x in range(last, width):
                    flat[at + np.uint64(x)] = blank
                for x in range(width if holes else 0):
                    if xs[i, x] < 0:
                        flat[at + np.uint64(x)] = blank


@kernel
def erase(images: Array, boxes: Ints, values: Array) -> None:
    """Each box is an image's number, top, left, height and width. `values` are by channel."""
    for i, top, left, height, width in boxes:
        for c in range(images.shape[1]):
            images[i, c, top : top + height, left : left + width] = values[c]
