"""Reads the options that many transforms share: sizes, limits, filters and fills."""

import numbers
from typing import Any

from stoker.errors import NoFastPath
from stoker.media.image.draws import Limits
from stoker.media.image.operations.operation import Size
from stoker.media.image.surface import Fill

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_FILL_KINDS = {
    "PIL.Image.Image": "pil",
    "torch.Tensor": "tensor",
    "torchvision.tv_tensors._image.Image": "image",
    "torchvision.tv_tensors._mask.Mask": "mask",
}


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


def filter_of(interpolation: Any) -> str:
    """Return the name of an `InterpolationMode`, or of one of Pillow's constants."""
    value = getattr(interpolation, "value", interpolation)
    return _PILLOW_FILTERS.get(value, str(value))


def fill_in_use(transform: Any) -> Fill:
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
