"""Resizing: to a size, by the short side, or of a random part."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.errors import NoFastPath
from stoker.media.image.operations.containers import OneOf
from stoker.media.image.operations.operation import (
    ATTEMPTS,
    Limits,
    Operation,
    Size,
    below,
    between,
    filter_of,
    is_v2,
    limits_of,
    ratio_of,
    size_of,
)
from stoker.media.image.surface import Resampling, Surface


def _resamplings(transform: Any) -> list[Resampling]:
    """Return how a transform resizes. timm's may have several filters, to pick one at random."""
    given, antialias = transform.interpolation, getattr(transform, "antialias", True) is True
    filters = given if isinstance(given, tuple | list) else [given]
    return [Resampling(filter_of(each), antialias, is_v2(transform)) for each in filters]


def _any_of(operations: list[Operation]) -> Operation:
    return operations[0] if len(operations) == 1 else OneOf(tuple(operations))


@dataclass(frozen=True)
class Resize(Operation):
    """Resizes to `size`, or else the short side to `short`, with the long one at most `longest`."""

    how: Resampling
    size: Size | None
    short: int | None = None
    longest: int | None = None

    @staticmethod
    def of(transform: Any) -> Operation:
        [how], size = _resamplings(transform), np.ravel(transform.size).tolist()
        if len(size) == 2 and transform.max_size is None:
            return Resize(how, size_of(transform))
        [short] = size
        if short is not None and not (
            type(short) is int and 0 < short < (transform.max_size or np.inf)
        ):
            raise NoFastPath(f"it has size={transform.size!r} and max_size={transform.max_size}")
        return Resize(how, None, short, transform.max_size)

    def run(self, surface: Surface, draws: Array) -> None:
        surface.resize(ints(self.size) if self.size else self._scaled(surface.sizes), self.how)

    def size_after(self, size: Size | None) -> Size | None:
        return self.size or (size and tuple(self._scaled(ints([size]))[0].tolist()))

    def _scaled(self, sizes: Ints) -> Ints:
        short, long = sizes.min(axis=1), sizes.max(axis=1)
        if self.short is not None:
            short, long = np.full_like(short, self.short), ints(self.short * long / short)
        if self.longest is not None:
            capped = (long > self.longest) | (self.short is None)
            short = np.where(capped, ints(self.longest * short / long), short)
            long = np.where(capped, self.longest, long)
        upright: Ints = np.column_stack([long, short])
        return np.where(sizes[:, 1:] <= sizes[:, :1], upright, upright[:, ::-1])


@dataclass(frozen=True)
class RandomResizedCrop(Operation):
    how: Resampling
    size: Size
    scale: Limits
    ratio: Limits

    draws = 2 + 2 * ATTEMPTS  # top and left; then an area and a ratio for each attempt

    @staticmethod
    def of(transform: Any) -> Operation:
        options = size_of(transform), limits_of(transform.scale), ratio_of(transform)
        return _any_of([RandomResizedCrop(how, *options) for how in _resamplings(transform)])

    def run(self, surface: Surface, draws: Array) -> None:
        sizes, draws = surface.sizes, draws[:, : self.draws]
        areas = sizes[:, :1] * sizes[:, 1:] * between(self.scale, draws[:, 2::2])
        ratios = np.exp(between(np.log(self.ratio), draws[:, 3::2]))
        tried = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=2)))
        fits = ((tried > 0) & (tried <= sizes[:, None])).all(axis=2)
        parts = ints(tried[np.arange(len(tried)), fits.argmax(axis=1)])
        starts = below(sizes - parts + 1, draws[:, :2])
        if len(failed := np.flatnonzero(~fits.any(axis=1))):
            parts[failed] = self.central(sizes[failed])
            starts[failed] = (sizes[failed] - parts[failed]) // 2
        if parts.min(initial=1) < 1:
            raise NoFastPath("an image is too thin for these ratios")
        surface.crop(starts, parts)
        # torchvision gives the masks of this transform the plain "nearest", whatever the filter.
        how = Resampling("nearest") if surface.form.kind == "mask" else self.how
        surface.resize(ints(self.size), how)

    def size_after(self, size: Size | None) -> Size:
        return self.size

    def central(self, sizes: Ints) -> Ints:
        """Return the largest crops with an allowed ratio, which are taken if no attempt fits."""
        heights, widths = sizes.T
        rows = np.where(widths / heights < min(self.ratio), widths / min(self.ratio), heights)
        columns = np.where(widths / heights > max(self.ratio), heights * max(self.ratio), widths)
        return ints(np.rint(np.c_[rows, columns]))


@dataclass(frozen=True)
class ResizeKeepRatio(Operation):
    """timm's transform. The result covers `size` if `longest` is 0, and fits inside it if 1."""

    how: Resampling
    size: Size
    longest: float
    scale_chance: float
    scale: Limits
    scales_area: bool
    aspect_chance: float
    aspect: Limits

    @staticmethod
    def of(transform: Any) -> Operation:
        scale = transform.random_scale_prob, limits_of(transform.random_scale_range)
        aspect = transform.random_aspect_prob, limits_of(transform.random_aspect_range)
        options = (
            size_of(transform),
            transform.longest,
            *scale,
            transform.random_scale_area,
            *aspect,
        )
        return _any_of([ResizeKeepRatio(how, *options) for how in _resamplings(transform)])

    @property
    def draws(self) -> int:
        return 4 if self.scale_chance or self.aspect_chance else 0

    def run(self, surface: Surface, draws: Array) -> None:
        sizes, shares = surface.sizes.astype(float), surface.sizes / self.size
        ratios = shares.max(axis=1) * self.longest + shares.min(axis=1) * (1.0 - self.longest)
        if self.draws:
            scales = np.where(draws[:, 0] < self.scale_chance, between(self.scale, draws[:, 1]), 1)
            scales = scales**-0.5 if self.scales_area else scales
            aspects = np.exp(between(np.log(self.aspect), draws[:, 3]) / 2)
            aspects = np.where(draws[:, 2] < self.aspect_chance, aspects, 1)
            sizes *= np.c_[scales / aspects, scales * aspects]
        surface.resize(ints(np.rint(sizes / ratios[:, None])), self.how)

    def size_after(self, size: Size | None) -> None:
        return None
