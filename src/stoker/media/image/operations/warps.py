"""Rotation, affine maps and perspective. Each comes down to a matrix for each image.

Pillow truncates, so the last bit of a matrix can decide a byte. The formulas here therefore do
their arithmetic in the order that Pillow and torchvision do.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.errors import NoFastPath
from stoker.media.image.draws import Draws, Limits, Numbers
from stoker.media.image.operations.containers import ByChance
from stoker.media.image.operations.operation import Operation, Size
from stoker.media.image.operations.options import (
    fill_in_use,
    filter_of,
    is_v2,
    limits_of,
)
from stoker.media.image.surface import Surface, Warp

Point = tuple[float, float]  # x and y


def warp_of(transform: Any) -> Warp:
    return Warp(filter_of(transform.interpolation), fill_in_use(transform), is_v2(transform))


def _pair_or_none(option: Any) -> tuple[float, float] | None:
    return None if option is None else limits_of(option)


def warp_by(surface: Surface, how: Warp, *coefficients: Numbers, sizes: Ints | None = None) -> None:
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
    degrees: Numbers = 0.0,
    shift: Sequence[Numbers] = (0, 0),
    scale: Numbers = 1.0,
    shear: Sequence[Numbers] = (0.0, 0.0),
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

    is_random = True

    @staticmethod
    def of(transform: Any) -> Operation:
        if transform.expand and transform.center is not None:
            raise NoFastPath("it has both expand and center")
        how = replace(warp_of(transform), expand=bool(transform.expand))
        return RandomRotation(how, limits_of(transform.degrees), _pair_or_none(transform.center))

    def run(self, surface: Surface, draws: Draws) -> None:
        rotate(surface, self.how, draws.uniform(*self.degrees), self.center)

    def size_after(self, size: Size | None) -> Size | None:
        return None if self.how.expand else size


@dataclass(frozen=True)
class RandomAffine(Operation):
    how: Warp
    degrees: Limits
    translate: Point | None  # the largest shift, as a share of the width and of the height
    scale: Limits | None
    shear: tuple[float, ...]  # none, the limits for x, or those and the limits for y
    center: Point | None

    is_random = True

    @staticmethod
    def of(transform: Any) -> Operation:
        return RandomAffine(
            warp_of(transform),
            limits_of(transform.degrees),
            _pair_or_none(transform.translate),
            _pair_or_none(transform.scale),
            tuple(map(float, transform.shear or ())),
            _pair_or_none(transform.center),
        )

    def run(self, surface: Surface, draws: Draws) -> None:
        degrees = draws.uniform(*self.degrees)
        shift: list[Numbers] = [0.0, 0.0]
        if self.translate is not None:
            furthest = (surface.sizes[:, ::-1] * self.translate).T
            shift = [np.rint(draws.uniform(-most, most)) for most in furthest]
        scale = 1.0 if self.scale is None else draws.uniform(*self.scale)
        shear_x = draws.uniform(*self.shear[:2]) if self.shear else 0.0
        shear_y = draws.uniform(*self.shear[2:]) if len(self.shear) == 4 else 0.0
        affine(surface, self.how, degrees, shift, scale, (shear_x, shear_y), self.center)


@dataclass(frozen=True)
class RandomPerspective(Operation):
    how: Warp
    distortion: float

    is_random = True

    @staticmethod
    def of(transform: Any) -> Operation:
        how = replace(warp_of(transform), perspective=True)
        return ByChance(transform.p, RandomPerspective(how, transform.distortion_scale))

    def run(self, surface: Surface, draws: Draws) -> None:
        extents = surface.sizes[:, None, ::-1]
        is_far = ints([[0, 0], [1, 0], [1, 1], [0, 1]])  # x and y of the corners, clockwise
        choices = ints(self.distortion * (extents[:, 0] // 2)) + 1
        drawn = [[draws.below(each) for each in choices.T] for _ in is_far]
        moved = is_far * (extents - choices[:, None]) + np.moveaxis(np.array(drawn), 2, 0)
        warp_by(surface, self.how, *_homographies(moved, is_far * (extents - 1)).T)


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
