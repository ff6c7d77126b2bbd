"""Resizing: to a size, by the short side, or of a random rectangle."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arrays import Ints, ints
from stoker.errors import NoFastPath
from stoker.media.image.draws import Draws, Limits
from stoker.media.image.operations.containers import OneOf
from stoker.media.image.operations.operation import Operation, Size
from stoker.media.image.operations.options import (
    filter_of,
    is_v2,
    limits_of,
    size_of,
)
from stoker.media.image.operations.rectangles import RandomRectangle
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

    def run(self, surface: Surface, draws: Draws) -> None:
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
    rectangle: RandomRectangle
    ratio: Limits

    is_random = True

    @staticmethod
    def of(transform: Any) -> Operation:
        options = size_of(transform), RandomRectangle.of(transform), limits_of(transform.ratio)
        return _any_of([RandomResizedCrop(how, *options) for how in _resamplings(transform)])

    def run(self, surface: Surface, draws: Draws) -> None:
        starts, sizes, found = self.rectangle.draw(surface.sizes, draws)
        if len(failed := np.flatnonzero(~found)):
            sizes[failed] = self._central(surface.sizes[failed])
            starts[failed] = (surface.sizes[failed] - sizes[failed]) // 2
        if sizes.min(initial=1) < 1:
            raise NoFastPath("an image is too thin for these ratios")
        surface.crop(starts, sizes)
        # torchvision gives the masks of this transform the plain "nearest", whatever the filter.
        how = Resampling("nearest") if surface.form.kind == "mask" else self.how
        surface.resize(ints(self.size), how)

    def size_after(self, size: Size | None) -> Size:
        return self.size

    def _central(self, sizes: Ints) -> Ints:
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
    def is_random(self) -> bool:
        return bool(self.scale_chance or self.aspect_chance)

    def run(self, surface: Surface, draws: Draws) -> None:
        sizes, shares = surface.sizes.astype(float), surface.sizes / self.size
        ratios = shares.max(axis=1) * self.longest + shares.min(axis=1) * (1.0 - self.longest)
        if self.is_random:
            scales = np.where(draws.is_below(self.scale_chance), draws.uniform(*self.scale), 1)
            scales = scales**-0.5 if self.scales_area else scales
            aspects = np.sqrt(draws.log_uniform(*np.log(self.aspect)))
            aspects = np.where(draws.is_below(self.aspect_chance), aspects, 1)
            sizes *= np.c_[scales / aspects, scales * aspects]
        surface.resize(ints(np.rint(sizes / ratios[:, None])), self.how)

    def size_after(self, size: Size | None) -> None:
        return None
