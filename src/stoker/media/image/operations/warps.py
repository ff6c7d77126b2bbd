"""Rotation, affine maps and perspective. Each comes down to a matrix for each image.

Pillow truncates, so the last bit of a matrix can decide a byte. The formulas here therefore do
their arithmetic in the order that Pillow and torchvision do.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Array, ints
from stoker.errors import NoFastPath
from stoker.media.image.operations.containers import ByChance
from stoker.media.image.operations.operation import (
    Limits,
    Operation,
    Size,
    below,
    between,
    filter_of,
    is_v2,
    limits_of,
    own_fill,
)
from stoker.media.image.surface import Surface, Warp

Point = tuple[float, float]  # x and y


def warp_of(transform: Any) -> Warp:
    return Warp(filter_of(transform.interpolation), own_fill(transform), is_v2(transform))


def _center_of(transform: Any) -> Point | None:
    return None if transform.center is None else limits_of(transform.center)


def warp_by(surface: Surface, how: Warp, *coefficients: Any, sizes: Any = None) -> None:
    """Warp by Pillow's first six or all eight coefficients, each a scalar or one for each image."""
    sizes = surface.sizes.copy() if sizes is None else sizes
    matrices = np.zeros((len(sizes), 8))
    for column, values in enumerate(coefficients):
        matrices[:, column] = values
    surface.warp(matrices, sizes, how)


def _rounded(values: Array) -> Array:
    """Python's `round(value, 15)`. NumPy's differs where its own scaling lands on a half."""
    scaled = values * 1e15
    results: Array = np.rint(scaled) / 1e15
    ties = np.flatnonzero(scaled - np.floor(scaled) == 0.5)
    results[ties] = [round(value, 15) for value in values[ties].tolist()]
    return results


def rotate(surface: Surface, how: Warp, degrees: Array, center: Point | None = None) -> None:
    """Rotate counter-clockwise, as `Image.rotate` does."""
    heights, widths = (sizes := surface.sizes.copy()).T
    radians = -np.radians(degrees % 360.0)
    cos, sin = _rounded(np.cos(radians)), _rounded(np.sin(radians))
    x, y = center or (widths / 2, heights / 2)
    right, down = cos * -x + sin * -y + x, -sin * -x + cos * -y + y
    if how.expand:
        xs, ys = widths * np.c_[[0, 1, 1, 0]], heights * np.c_[[0, 0, 1, 1]]
        corners = np.stack([-sin * xs + cos * ys + down, cos * xs + sin * ys + right])
        bounds = ints((np.ceil(corners.max(axis=1)) - np.floor(corners.min(axis=1))).T)
        # A quarter turn is a transposition, which needs no margin.
        grown = np.where((cos == 0)[:, None], sizes[:, ::-1], bounds)
        y, x = -(grown - sizes).T / 2.0
        right, down, sizes = cos * x + sin * y + right, -sin * x + cos * y + down, grown
    warp_by(surface, how, cos, sin, right, -sin, cos, down, sizes=sizes)


def affine(
    surface: Surface,
    how: Warp,
    degrees: Any = 0.0,
    shift: Any = (0, 0),
    scale: Any = 1.0,
    shear: Any = (0.0, 0.0),
    center: Point | None = None,
) -> None:
    """Apply torchvision's `affine`. `shift` and `shear` are for x and then y."""
    angle, across, down = np.radians(degrees), np.radians(shear[0]), np.radians(shear[1])
    x, y = center or (surface.sizes[:, 1] * 0.5, surface.sizes[:, 0] * 0.5)
    cos, sin = np.cos(angle - down), np.sin(angle - down)
    a, c, slope = cos / np.cos(down), sin / np.cos(down), np.tan(across)
    leans = (
        (a * slope, c * slope)
        if how.v2
        else (cos * slope / np.cos(down), sin * slope / np.cos(down))
    )
    b, d = -leans[0] - np.sin(angle), np.cos(angle) - leans[1]
    a, b, c, d = d / scale, -b / scale, -c / scale, a / scale  # the inverse: its determinant is 1
    u, v = x + shift[0], y + shift[1]
    if how.v2:
        warp_by(surface, how, a, b, x - a * u - b * v, c, d, y - c * u - d * v)
    else:
        warp_by(surface, how, a, b, x - (a * u + b * v), c, d, y - (c * u + d * v))


@dataclass(frozen=True)
class RandomRotation(Operation):
    how: Warp
    degrees: Limits
    center: Point | None

    draws = 1

    @staticmethod
    def of(transform: Any) -> Operation:
        if transform.expand and transform.center is not None:
            raise NoFastPath("it has both expand and center")
        how = replace(warp_of(transform), expand=bool(transform.expand))
        return RandomRotation(how, limits_of(transform.degrees), _center_of(transform))

    def run(self, surface: Surface, draws: Array) -> None:
        rotate(surface, self.how, between(self.degrees, draws[:, 0]), self.center)

    def size_after(self, size: Size | None) -> Size | None:
        return None if self.how.expand else size


@dataclass(frozen=True)
class RandomAffine(Operation):
    how: Warp
    degrees: Limits
    translate: Point  # the largest shift, as a share of the width and of the height
    scale: Limits
    shear: tuple[float, ...]  # the limits for x, and then those for y
    center: Point | None

    draws = 6

    @staticmethod
    def of(transform: Any) -> Operation:
        return RandomAffine(
            warp_of(transform),
            limits_of(transform.degrees),
            limits_of(transform.translate or (0, 0)),
            limits_of(transform.scale or (1, 1)),
            (*map(float, transform.shear or ()), 0.0, 0.0, 0.0, 0.0)[:4],
            _center_of(transform),
        )

    def run(self, surface: Surface, draws: Array) -> None:
        shift = np.rint(surface.sizes[:, ::-1] * self.translate * (2 * draws[:, 1:3] - 1))
        shear = between(self.shear[:2], draws[:, 4]), between(self.shear[2:], draws[:, 5])
        degrees, scale = between(self.degrees, draws[:, 0]), between(self.scale, draws[:, 3])
        affine(surface, self.how, degrees, shift.T, scale, shear, self.center)


@dataclass(frozen=True)
class RandomPerspective(Operation):
    how: Warp
    distortion: float

    draws = 8

    @staticmethod
    def of(transform: Any) -> Operation:
        how = replace(warp_of(transform), perspective=True)
        return ByChance(transform.p, RandomPerspective(how, transform.distortion_scale))

    def run(self, surface: Surface, draws: Array) -> None:
        extents = surface.sizes[:, None, ::-1]
        is_far = ints([[0, 0], [1, 0], [1, 1], [0, 1]])  # x and y of the corners, clockwise
        inwards = below(ints(self.distortion * (extents // 2)) + 1, draws[:, :8].reshape(-1, 4, 2))
        corners = is_far * (extents - 1)
        warp_by(surface, self.how, *_homographies(corners + inwards * (1 - 2 * is_far), corners).T)


def _homographies(new: Array, old: Array) -> Array:
    """Return the coefficients that map four `new` points to four `old` ones, for each image."""
    equations: Array = np.zeros((len(new), 4, 2, 8))
    for axis in (0, 1):
        equations[:, :, axis, 3 * axis : 3 * axis + 2], equations[:, :, axis, 3 * axis + 2] = new, 1
        equations[:, :, axis, 6:] = -old[:, :, axis, None] * new
    equations, targets = equations.reshape(-1, 8, 8), old.reshape(-1, 8, 1).astype(float)
    # Corners that meet or lie on a line have no solution. Those images stay as they are.
    x, y = np.moveaxis(np.roll(new, 1, axis=1) - new, 2, 0)
    flat = (x * np.roll(y, 1, axis=1) == y * np.roll(x, 1, axis=1)).any(axis=1)
    flat |= np.linalg.det(equations) == 0
    equations[flat], targets[flat] = np.eye(8), np.c_[[1, 0, 0, 0, 1, 0, 0, 0]]
    return np.linalg.solve(equations, targets)[..., 0].astype(np.float32)  # as torchvision rounds
