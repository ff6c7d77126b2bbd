"""Blur, noise and erasing. Masks and boxes are left as they are."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker import kernels
from stoker.arrays import Array, Ints, ints
from stoker.errors import NoFastPath
from stoker.media.image.canvas import Canvas
from stoker.media.image.operations.colors import has_colors
from stoker.media.image.operations.containers import ByChance, InTurn, OneOf
from stoker.media.image.operations.operation import (
    ATTEMPTS,
    Limits,
    Operation,
    Size,
    below,
    between,
    limits_of,
    ratio_of,
)
from stoker.media.image.surface import Surface

_SEEDS = 2**53  # as many as a draw can tell apart


@dataclass(frozen=True)
class GaussianBlur(Operation):
    kernel_size: Size
    sigma: Limits

    @staticmethod
    def of(transform: Any) -> Operation:
        width, height = transform.kernel_size
        return GaussianBlur((height, width), limits_of(transform.sigma))

    @property
    def draws(self) -> int:
        return int(self.sigma[0] != self.sigma[1])

    def run(self, surface: Surface, draws: Array) -> None:
        if not has_colors(surface):
            return
        if (surface.sizes <= ints(self.kernel_size) // 2).any():
            raise NoFastPath("an image is too small to be mirrored under the kernel")
        sigmas = between(self.sigma, draws[:, 0] if self.draws else 0)
        scratch, surface.keeps_info = 32 * int(surface.sizes.max(initial=0)), False
        with surface.as_floats(rounded=True):
            surface.add_pass(
                kernels.image.filters.gaussian_blur, sigmas, *self.kernel_size, scratch=scratch
            )


@functools.cache
def _normal_quantiles() -> Array:
    count = kernels.image.filters.QUANTILES
    shares = torch.from_numpy((np.arange(count) + 0.5) / count)
    return torch.special.ndtri(shares).numpy().astype(np.float32)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class GaussianNoise(Operation):
    mean: float
    sigma: float
    clip: bool

    draws = 1

    @staticmethod
    def of(transform: Any) -> Operation:
        return GaussianNoise(transform.mean, transform.sigma, transform.clip)

    def run(self, surface: Surface, draws: Array) -> None:
        if not has_colors(surface):
            return
        if surface.form.kind == "pil" or self.sigma < 0:
            raise NoFastPath("it is given a PIL image or a negative sigma")
        # The frames of a clip share their draws, but not their noise.
        seeds = below(_SEEDS, draws[:, 0]) ^ surface.frames[surface.chosen]
        with surface.as_floats() as white:
            numbers = seeds, self.mean, self.sigma, self.clip, white
            surface.add_pass(
                kernels.image.filters.add_noise, *numbers, constants=_normal_quantiles()
            )


@dataclass(frozen=True)
class Erase(Operation):
    """Overwrites a random rectangle with a value, or with noise for each "pixel" or "channel"."""

    scale: Limits
    ratio: Limits
    value: tuple[float, ...] | str

    draws = 3 + 2 * ATTEMPTS  # top, left and the noise's seed; then an area and a ratio per attempt

    @staticmethod
    def of(transform: Any) -> Operation:
        noisy = transform.value is None or isinstance(transform.value, str)
        value = "pixel" if noisy else tuple(np.ravel(transform.value).tolist())
        return ByChance(transform.p, Erase(limits_of(transform.scale), ratio_of(transform), value))

    @staticmethod
    def of_timm(transform: Any) -> Operation:
        """timm erases several rectangles, which share the area."""
        value = "pixel" if transform.per_pixel else "channel" if transform.rand_color else (0.0,)
        ratio, options = limits_of(np.exp(transform.log_aspect_ratio)), []
        for count in range(transform.min_count, transform.max_count + 1):
            scale = transform.min_area / max(count, 1), transform.max_area / max(count, 1)
            options.append(InTurn((Erase(scale, ratio, value),) * count))
        return ByChance(transform.probability, OneOf(tuple(options)))

    def run(self, surface: Surface, draws: Array) -> None:
        if not has_colors(surface):
            return
        if surface.form.kind == "pil":
            raise NoFastPath("it is given a PIL image")
        sizes, draws = surface.sizes, draws[:, : self.draws]
        areas = sizes[:, :1] * sizes[:, 1:] * between(self.scale, draws[:, 3::2])
        ratios = np.exp(between(np.log(self.ratio), draws[:, 4::2]))
        tried = np.rint(np.sqrt(np.stack([areas * ratios, areas / ratios], axis=2)))
        fits = (tried < sizes[:, None]).all(axis=2)
        # If no attempt fits, the rectangle is empty.
        parts = ints(tried[np.arange(len(tried)), fits.argmax(axis=1)]) * fits.any(axis=1)[:, None]
        rectangles = np.hstack([below(sizes - parts + 1, draws[:, :2]), parts])
        if isinstance(self.value, str):
            self._write_noise(surface, rectangles, below(_SEEDS, draws[:, 2]))
        elif len(self.value) in (1, surface.form.channels):
            values = np.resize(np.array(self.value, np.float32), surface.form.channels)
            surface.add_pass(
                kernels.image.pixels.erase,
                *rectangles.T,
                constants=values.astype(surface.form.dtype),
            )
        else:
            raise NoFastPath(
                f"it has {len(self.value)} values for {surface.form.channels} channels"
            )

    def _write_noise(self, canvas: Canvas, rectangles: Ints, seeds: Ints) -> None:
        """Use NumPy's generator, so that a seed keeps its results. It releases the GIL."""
        if canvas.form.dtype.kind != "f":
            raise NoFastPath(f"it would write noise as {canvas.form.dtype}")
        images = canvas.render().values  # later passes start from these
        for place, rectangle, seed in zip(
            canvas.chosen, rectangles.tolist(), seeds.tolist(), strict=True
        ):
            top, left, *size = rectangle
            shape = (canvas.form.channels, *(size if self.value == "pixel" else (1, 1)))
            noise = np.random.default_rng(seed).standard_normal(shape)
            images[place][:, top : top + size[0], left : left + size[1]] = noise
