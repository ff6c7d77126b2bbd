"""Blur, noise and erasing. Masks and boxes are left as they are."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from stoker import kernels
from stoker.arrays import Array, ints
from stoker.errors import NoFastPath
from stoker.media.image.draws import Draws, Limits
from stoker.media.image.operations.colors import has_colors
from stoker.media.image.operations.containers import ByChance, InTurn, OneOf
from stoker.media.image.operations.operation import Operation, Size
from stoker.media.image.operations.options import (
    limits_of,
)
from stoker.media.image.operations.rectangles import RandomRectangle
from stoker.media.image.surface import Surface

_SEEDS = 2**53  # as many as a pass's float64 numbers can tell apart


@dataclass(frozen=True)
class GaussianBlur(Operation):
    kernel_size: Size
    sigma: Limits

    @staticmethod
    def of(transform: Any) -> Operation:
        width, height = transform.kernel_size
        return GaussianBlur((height, width), limits_of(transform.sigma))

    @property
    def is_random(self) -> bool:
        return self.sigma[0] != self.sigma[1]

    def run(self, surface: Surface, draws: Draws) -> None:
        sigmas = draws.uniform(*self.sigma) if self.is_random else self.sigma[0]
        if not has_colors(surface):
            return
        if (surface.sizes <= ints(self.kernel_size) // 2).any():
            raise NoFastPath("an image is too small to be mirrored under the kernel")
        scratch = 32 * int(surface.sizes.max(initial=0))
        surface.drop_info()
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

    is_random = True

    @staticmethod
    def of(transform: Any) -> Operation:
        return GaussianNoise(transform.mean, transform.sigma, transform.clip)

    def run(self, surface: Surface, draws: Draws) -> None:
        seeds = draws.below(_SEEDS)
        if not has_colors(surface):
            return
        if surface.form.kind == "pil" or self.sigma < 0:
            raise NoFastPath("it is given a PIL image or a negative sigma")
        # The frames of a clip share their draws, but not their noise.
        seeds ^= surface.frames[surface.chosen]
        with surface.as_floats() as white:
            numbers = seeds, self.mean, self.sigma, self.clip, white
            surface.add_pass(
                kernels.image.filters.add_noise, *numbers, constants=_normal_quantiles()
            )


@dataclass(frozen=True)
class Erase(Operation):
    """Overwrites a random rectangle with a value, or with noise for each "pixel" or "channel"."""

    rectangle: RandomRectangle
    value: tuple[float, ...] | Literal["pixel", "channel"]

    is_random = True

    @staticmethod
    def of(transform: Any) -> Operation:
        rectangle = RandomRectangle.of(transform, for_erasing=True)
        if transform.value is None or isinstance(transform.value, str):
            return ByChance(transform.p, Erase(rectangle, "pixel"))
        return ByChance(transform.p, Erase(rectangle, tuple(np.ravel(transform.value).tolist())))

    @staticmethod
    def of_timm(transform: Any) -> Operation:
        """timm erases several rectangles, which share the area."""
        value = "pixel" if transform.per_pixel else "channel" if transform.rand_color else (0.0,)
        options = []
        for count in range(transform.min_count, transform.max_count + 1):
            scale = transform.min_area / max(count, 1), transform.max_area / max(count, 1)
            log_ratio = limits_of(transform.log_aspect_ratio)
            erase = Erase(RandomRectangle(scale, log_ratio, for_erasing=True), value)  # type: ignore[arg-type]
            options.append(InTurn((erase,) * count))
        return ByChance(transform.probability, OneOf(tuple(options)))

    def run(self, surface: Surface, draws: Draws) -> None:
        starts, sizes, _ = self.rectangle.draw(surface.sizes, draws)
        seeds = draws.below(_SEEDS) if isinstance(self.value, str) else None
        if not has_colors(surface):
            return
        form, numbers = surface.form, (*starts.T, *sizes.T)
        if form.kind == "pil":
            raise NoFastPath("it is given a PIL image")
        if seeds is not None:
            if form.dtype != np.float32:
                raise NoFastPath(f"it would write noise as {form.dtype}")
            kernel, per_pixel = kernels.image.filters.erase_with_noise, self.value == "pixel"
            surface.add_pass(kernel, *numbers, seeds, per_pixel, constants=_normal_quantiles())
        elif len(self.value) in (1, form.channels):
            values = np.resize(np.array(self.value, np.float32), form.channels).astype(form.dtype)
            surface.add_pass(kernels.image.pixels.erase, *numbers, constants=values)
        else:
            raise NoFastPath(f"it has {len(self.value)} values for {form.channels} channels")
