"""Bounding boxes that follow the geometry of their images, as torchvision's `BoundingBoxes` do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arrays import Array, DType, Ints, ints, offsets_of, ranges
from stoker.batch.tensors import from_tensor, to_torch
from stoker.batch.values import objects
from stoker.media.image.pixels import Form
from stoker.media.image.surface import Fill, Resampling, Surface, Warp


class BoundingBoxes(Surface):
    """The XYXY boxes of each image, in pixels. `sizes` are those of the images.

    As in torchvision, boxes are clipped to the image after each crop and warp, and integer ones
    are truncated after each step.
    """

    def __init__(self, rows: Sequence[Array], dtype: DType, sizes: Ints) -> None:
        super().__init__(Form("boxes", dtype, 4), sizes)
        self._shapes = [row.shape if row.size else (0, 4) for row in rows]
        self._counts = ints([row.size // 4 for row in rows])
        self._offsets = offsets_of(self._counts)
        flat = [np.empty((0, 4), dtype), *(row.reshape(-1, 4) for row in rows)]
        self._boxes = np.concatenate(flat, dtype=dtype, casting="unsafe")
        self._origins: Ints | None = None  # once some are dropped, where each was in its row
        self.chosen_windows: list[Ints] = []  # see `Surface.windows_of_boxes`

    @staticmethod
    def of(items: Sequence[Any], form: Form) -> "BoundingBoxes":
        """Wrap torchvision's `BoundingBoxes`."""
        sizes = ints([item.canvas_size for item in items]).reshape(-1, 2)
        return BoundingBoxes(list(map(from_tensor, items)), form.dtype, sizes)

    def arrays(self) -> Array:
        rows = zip(np.split(self._boxes, self._offsets[1:-1]), self._shapes, strict=False)
        return objects(row.reshape(shape) for row, shape in rows)

    def items(self) -> list[Any]:
        from torchvision import tv_tensors

        return [
            tv_tensors.BoundingBoxes(to_torch(row), format="XYXY", canvas_size=tuple(size))
            for row, size in zip(self.arrays(), self._sizes.tolist(), strict=True)
        ]

    @property
    def counts(self) -> Ints:
        """The number of boxes in each chosen image."""
        return self._counts[self._chosen]

    def kept(self) -> list[Ints] | None:
        """Return which of its boxes each image still has, or None if all have all."""
        return None if self._origins is None else np.split(self._origins, self._offsets[1:-1])

    def keep_valid(self, min_size: float, min_area: float) -> None:
        """Drop the boxes that `SanitizeBoundingBoxes` would."""
        corners = self._boxes[indices := self._indices()].reshape(-1, 2, 2)
        sides = corners[:, 1] - corners[:, 0]
        is_inside = ((corners >= 0) & (corners <= self._for_corners(self.sizes))).all(axis=(1, 2))
        is_valid = is_inside & (sides >= min_size).all(axis=1) & (sides.prod(axis=1) >= min_area)
        stays = np.delete(np.arange(len(self._boxes)), indices[~is_valid])
        if self._origins is None:
            self._origins = ranges(np.zeros_like(self._counts), self._counts)
        self._boxes, self._origins = self._boxes[stays], self._origins[stays]
        self._offsets = ints(np.searchsorted(stays, self._offsets))
        self._counts = np.diff(self._offsets)
        self._shapes = [(count, 4) for count in self._counts.tolist()]

    def clear_outside(self, starts: Ints, sizes: Ints) -> None:
        """Make zeros of the boxes whose centres are not inside a rectangle."""
        centres = self.corners().mean(axis=1, keepdims=True)
        low, high = self._for_corners(starts), self._for_corners(starts + sizes)
        self._boxes[self._indices()[~((low < centres) & (centres < high)).all(axis=(1, 2))]] = 0

    def cast(self, dtype: DType) -> None:
        self._boxes = self._boxes.astype(dtype)
        self.form = replace(self.form, dtype=dtype)

    def crop(self, starts: Ints, sizes: Ints) -> None:
        self._set(self.corners() - self._for_corners(starts), sizes, clip=True)

    def window(self, starts: Ints, sizes: Ints, mode: str, fill: Fill) -> None:
        self.crop(starts, sizes)

    def flip(self, axis: int) -> None:
        corners, x = self.corners(), 1 - axis
        corners[..., x] = self._for_corners(self.sizes)[..., x] - corners[:, ::-1, x]
        self._set(corners, self.sizes, clip=False)

    def resize(self, sizes: Ints, how: Resampling) -> None:
        ratios = self._for_corners(sizes / self.sizes).astype(np.float32)
        corners = self.corners()
        # torch multiplies ints in float32, which decides how they are truncated.
        corners = corners if self.form.dtype == np.float64 else corners.astype(np.float32)
        self._set(corners * ratios, sizes, clip=False)

    def warp(self, matrices: Array, sizes: Ints, how: Warp) -> None:
        forward = np.linalg.inv(
            np.column_stack([matrices, np.ones(len(matrices))]).reshape(-1, 3, 3)
        )
        moved = _bounds(self.corners(), np.repeat(forward, self.counts, axis=0))
        if how.expand:  # torchvision puts the image's own corner at 0, where its pixels are centred
            whole = np.stack([0 * self.sizes, self.sizes[:, ::-1]], axis=1)
            moved -= self._for_corners(_bounds(whole, forward)[:, 0, ::-1])
        # Rounding off the error of the inverse keeps whole numbers from being truncated.
        self._set(moved.round(9), sizes, clip=True)

    def _indices(self) -> Ints:
        return ranges(self._offsets[:-1][self._chosen], self.counts)

    def corners(self) -> Array:
        """Return [boxes, 2, 2]: the x and y of both corners of the chosen images' boxes."""
        return self._boxes[self._indices()].reshape(-1, 2, 2).astype(np.float64)

    def _for_corners(self, pairs: Array) -> Array:
        """Repeat each chosen image's (y, x) as an (x, y) for each of its boxes."""
        counts = self.counts
        return np.repeat(np.broadcast_to(pairs, (len(counts), 2)), counts, axis=0)[:, None, ::-1]

    def _set(self, corners: Array, sizes: Ints, clip: bool) -> None:
        corners = corners.clip(0, self._for_corners(sizes)) if clip else corners
        self._boxes[self._indices()] = corners.reshape(-1, 4)
        self._sizes[self._chosen] = sizes


def link_to_boxes(surfaces: Sequence[Surface]) -> list[int]:
    """Let a lone field of boxes choose crops for the others. Return the order to run them in."""
    boxes = [each for each in surfaces if isinstance(each, BoundingBoxes)]
    for surface in surfaces if len(boxes) == 1 else ():
        surface.windows_of_boxes = iter(boxes[0].chosen_windows)
    return sorted(range(len(surfaces)), key=lambda number: surfaces[number] not in boxes)


def _bounds(corners: Array, matrices: Array) -> Array:
    """Return the upright box round each box, after its matrix has moved it."""
    xs, ys = corners[:, [0, 1, 1, 0], 0], corners[:, [0, 0, 1, 1], 1]
    moved = matrices @ np.stack([xs, ys, np.ones_like(xs)], axis=1)
    points = moved[:, :2] / moved[:, 2:]
    return np.stack([points.min(axis=2), points.max(axis=2)], axis=1)
