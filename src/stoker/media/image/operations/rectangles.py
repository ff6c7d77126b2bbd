"""Draws a rectangle of a random area and shape in each image, for crops and for erasing."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.arrays import Array, Ints, ints
from stoker.media.image.draws import Draws, Limits
from stoker.media.image.operations.options import is_v2, limits_of

_ATTEMPTS = 10  # as in torchvision


class Rectangles(NamedTuple):
    """A top and left, and a height and width, for each image. All are 0 unless one was `found`."""

    starts: Ints
    sizes: Ints
    found: Array


@dataclass(frozen=True)
class RandomRectangle:
    """`scale` is its share of the image's area, and `log_ratio` the logarithm of its shape.

    A crop's ratio is its width to its height, and it may fill the image. One `for_erasing` has the
    inverse ratio, and must be smaller than the image on both axes, but may be empty.
    """

    scale: Limits
    log_ratio: Limits
    for_erasing: bool = False

    @staticmethod
    def of(transform: Any, for_erasing: bool = False) -> "RandomRectangle":
        # v2 keeps the logarithm, which does not follow a later assignment to `ratio`.
        if is_v2(transform):
            log_ratio = transform._log_ratio
        else:
            log_ratio = torch.tensor(transform.ratio, device="cpu").log()
        return RandomRectangle(limits_of(transform.scale), limits_of(log_ratio), for_erasing)

    def draw(self, image_sizes: Ints, draws: Draws) -> Rectangles:
        sizes = np.zeros_like(image_sizes)
        found = np.zeros(len(sizes), bool)
        waiting = np.arange(len(sizes))
        for _ in range(_ATTEMPTS):
            tried, fits = self._attempt(image_sizes[waiting], draws[waiting])
            sizes[waiting[fits]] = tried[fits]
            found[waiting[fits]] = True
            if not len(waiting := waiting[~fits]):
                break
        choices = np.where(found[:, None], image_sizes - sizes + 1, 1)
        tops = draws.below(choices[:, 0], where=found)
        lefts = draws.below(choices[:, 1], where=found)
        return Rectangles(np.column_stack([tops, lefts]), sizes, found)

    def _attempt(self, image_sizes: Ints, draws: Draws) -> tuple[Ints, Array]:
        """Return a size for each image, and whether it fits."""
        heights, widths = image_sizes.T
        areas = heights * widths * draws.uniform(*self.scale)
        ratios = draws.log_uniform(*self.log_ratio)
        sides = ints(np.rint(np.sqrt([areas / ratios, areas * ratios])))
        if self.for_erasing:
            columns, rows = sides
            return sides[::-1].T, (rows < heights) & (columns < widths)
        rows, columns = sides
        return sides.T, (rows > 0) & (rows <= heights) & (columns > 0) & (columns <= widths)
