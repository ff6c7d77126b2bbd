"""What every operation is, and how the options that many transforms share are read."""

import numbers
from typing import Any

import numpy as np

from stoker.arrays import Array, ints
from stoker.errors import NoFastPath
from stoker.media.image.surface import Fill, Surface

Size = tuple[int, int]  # height and width
Limits = tuple[float, float]
ATTEMPTS = 10  # tries at drawing a rectangle that fits, as in torchvision

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_FILL_KINDS = {
    "PIL.Image.Image": "pil",
    "torch.Tensor": "tensor",
    "torchvision.tv_tensors._image.Image": "image",
    "torchvision.tv_tensors._mask.Mask": "mask",
}


class Operation:
    """One transform, for a whole batch. Subclasses are frozen dataclasses of its options."""

    @property
    def draws(self) -> int:
        """How many uniform random numbers it needs for each image."""
        return 0

    def run(self, surface: Surface, draws: Array) -> None:
        """Apply it to the chosen images. `draws` has a row of numbers in [0, 1) for each."""
        raise NotImplementedError

    def size_after(self, size: Size | None) -> Size | None:
        """Return the size of all results, for images of `size`. None is a size that varies."""
        return size

    def run_where(self, chosen: Array, surface: Surface, draws: Array) -> None:
        """Apply it to those of the chosen images for which the mask `chosen` is true."""
        places = np.flatnonzero(chosen)
        if len(places) or surface.is_trial:
            with surface.only(places):
                self.run(surface, draws[places])


def between(limits: Any, draws: Any) -> Any:
    """Turn draws into numbers that are uniform between two limits."""
    return limits[0] + (limits[1] - limits[0]) * draws


def below(limits: Any, draws: Array) -> Any:
    """Turn draws into integers that are uniform in `range(limit)`."""
    return ints(draws * limits)


def is_v2(transform: Any) -> bool:
    return ".v2." in type(transform).__module__


def limits_of(pair: Any) -> Limits:
    low, high = pair
    return float(low), float(high)


def size_of(transform: Any) -> Size:
    size = transform.size
    if len(size) != 2 or not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in size):
        raise NoFastPath(f"it has size={size!r}")
    return int(size[0]), int(size[1])


def ratio_of(transform: Any) -> Limits:
    """Read `ratio=`. v2 keeps its logarithm, which does not follow a later assignment."""
    ratio = limits_of(transform.ratio)
    if is_v2(transform) and not np.allclose(np.exp(transform._log_ratio.tolist()), ratio):
        raise NoFastPath("its ratio was changed after it was made")
    return ratio


def filter_of(interpolation: Any) -> str:
    """Return the name of an `InterpolationMode`, or of one of Pillow's constants."""
    value = getattr(interpolation, "value", interpolation)
    return _PILLOW_FILTERS.get(value, str(value))


def own_fill(transform: Any) -> Fill:
    """Read the fill that a transform uses. That of v2 does not follow an assignment to `fill`."""
    return fill_of(transform._fill if is_v2(transform) else transform.fill)


def fill_of(fill: Any) -> Fill:
    """Read `fill=`: a number, one for each channel, None, or a dict of these by type."""
    fills: dict[str, Any] = {}
    for kind, value in fill.items() if isinstance(fill, dict) else [("others", fill)]:
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        if value is not None and not (values and all(isinstance(v, numbers.Real) for v in values)):
            raise NoFastPath(f"it has fill={fill!r}")
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        fills[_FILL_KINDS.get(name, name)] = None if value is None else values
    return {"others": None} | fills
