"""Chooses the windows of `RandomIoUCrop`, by trial and error as torchvision does."""

from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, Keys
from stoker.kernels.native import inline, kernel
from stoker.kernels.shuffle import mix

# torchvision tries for ever if no option leaves an image as it is and no window will do.
_MOST_ROUNDS = 1000


@inline
def _fraction(key: Any, draw: int) -> Any:
    return np.float64(mix(key, np.uint64(draw)) >> np.uint64(11)) * 2.0**-53


@inline
def _best_overlap(boxes: Array, left: int, top: int, right: int, bottom: int) -> Any:
    """Return the highest IoU with a box whose centre is in the window, or -1 if there is none."""
    best = -1.0
    for i in range(len(boxes)):
        x1, y1, x2, y2 = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        if left < (x1 + x2) / 2 < right and top < (y1 + y2) / 2 < bottom:
            width, height = min(x2, right) - max(x1, left), min(y2, bottom) - max(y1, top)
            shared = max(width, 0.0) * max(height, 0.0)
            union = (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared
            best = max(best, shared / union if union else 0.0)
    return best


@kernel
def choose_windows(
    keys: Keys,
    sizes: Ints,
    boxes: Array,
    offsets: Ints,
    limits: Array,
    overlaps: Array,
    trials: int,
    out: Ints,
) -> None:
    """Write each image's top, left, height and width to `out`, or leave its zeros for no crop.

    `limits` has the least and the greatest scale, and then aspect ratio. Each round wants one of
    the `overlaps`, and one of 1 or more stands for no crop.
    """
    for i in range(len(keys)):
        key, draw, own = keys[i], 0, boxes[offsets[i] : offsets[i + 1]]
        for _ in range(_MOST_ROUNDS if len(own) else 0):
            least, draw = overlaps[int(_fraction(key, draw) * len(overlaps))], draw + 1
            for _ in range(trials if least < 1 else 0):
                span, draw = limits[1] - limits[0], draw + 4
                width = int(sizes[i, 1] * (limits[0] + span * _fraction(key, draw - 4)))
                height = int(sizes[i, 0] * (limits[0] + span * _fraction(key, draw - 3)))
                if not width or not height or not limits[2] <= width / height <= limits[3]:
                    continue
                left = int((sizes[i, 1] - width) * _fraction(key, draw - 2))
                top = int((sizes[i, 0] - height) * _fraction(key, draw - 1))
                if _best_overlap(own, left, top, left + width, top + height) >= max(least, 0.0):
                    out[i, 0], out[i, 1], out[i, 2], out[i, 3] = top, left, height, width
                    break
            if least >= 1 or out[i, 2]:
                break
