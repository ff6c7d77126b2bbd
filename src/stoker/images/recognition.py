"""Recognises torchvision's transforms, v1 and v2, by their exact types."""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from stoker.images import operations as ops
from stoker.images.program import Program

_RANDOM_PREFIXES = (
    "Rand",
    "ColorJitter",
    "AutoAugment",
    "TrivialAugment",
    "AugMix",
    "Gaussian",
    "Elastic",
    "ScaleJitter",
    "JPEG",
)


class NoFastPath(Exception):
    """There is no fast path for a transform, dataset or option. The message says which."""


def flattened(transform: Any) -> Iterator[Any]:
    """Yield the transforms inside nested `Compose` and `Sequential` containers, in order."""
    if _name(transform) == "Compose" or type(transform) is torch.nn.Sequential:
        for part in getattr(transform, "transforms", transform):
            yield from flattened(part)
    else:
        yield transform


def first_random_name(transform: Any) -> str | None:
    """Return the name of the first torchvision transform in it that is random, or None."""
    names = map(_name, flattened(transform))
    return next((name for name in names if name.startswith(_RANDOM_PREFIXES)), None)


def compile_program(transform: Any, pil: bool) -> Program:
    """Translate a torchvision transform into a `Program`, or raise `NoFastPath`.

    `pil` says whether the transform would be given a PIL image and not a tensor.
    """
    operations: list[ops.Operation] = []
    for part in flattened(transform):
        name = _name(part)
        if getattr(part, "_forward_hooks", None) or getattr(part, "_forward_pre_hooks", None):
            raise NoFastPath(f"{name} has hooks")
        if name in ("ToTensor", "PILToTensor", "ToImage"):
            if pil and name == "ToTensor":
                operations.append(ops.Pointwise(_DivideBy255(torch.get_default_dtype())))
            pil = False
        elif name in ("Normalize", "ToDtype", "ConvertImageDtype"):
            if pil or isinstance(getattr(part, "dtype", None), dict):
                raise NoFastPath(f"{name} is given a PIL image or a dict of types")
            operations.append(ops.Pointwise(part))
        elif name not in ("Identity", "ToPureTensor"):
            operations += _spatial_operations(part, name, pil)
    return Program(operations, pil)


@dataclass(frozen=True)
class _DivideBy255:
    dtype: torch.dtype

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype).div(255)


def _name(transform: Any) -> str:
    """Return the class's name if it is torchvision's own, and otherwise an empty string."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("torchvision.transforms.") else ""


def _spatial_operations(part: Any, name: str, pil: bool) -> list[ops.Operation]:
    match name:
        case "RandomHorizontalFlip" | "RandomVerticalFlip":
            return [ops.Flip(int(name == "RandomHorizontalFlip"), part.p)]
        case "CenterCrop":
            return [ops.CenterCrop(_size(part))]
        case "Pad":
            return [_pad(part, part.padding, pil)]
        case "RandomCrop":
            padding = part.padding
            if padding and ".v2." in type(part).__module__:  # v2 stores left, right, top, bottom
                padding = [padding[0], padding[2], padding[1], padding[3]]
            if part.pad_if_needed and part.padding_mode != "constant":
                mode = part.padding_mode
                raise NoFastPath(f"RandomCrop has pad_if_needed with padding_mode={mode!r}")
            crop = ops.RandomCrop(_size(part), _fill(part) if part.pad_if_needed else None)
            return [crop] if padding is None else [_pad(part, padding, pil), crop]
        case "RandomErasing" if not pil:
            value = None if part.value is None or isinstance(part.value, str) else part.value
            return [ops.Erase(part.p, part.scale, part.ratio, value)]
        case "RandomResizedCrop":
            return [ops.RandomResizedCrop(_size(part), _mode(part, pil), part.scale, part.ratio)]
        case "Resize" if part.size is not None:
            size = [part.size] if isinstance(part.size, int) else list(part.size)
            if len(size) == 2:
                return [ops.Resize(_mode(part, pil), _size(part))]
            return [ops.Resize(_mode(part, pil), None, size[0], part.max_size)]
    raise NoFastPath(f"{getattr(part, '__name__', type(part).__name__)} is not a known transform")


def _size(part: Any) -> tuple[int, int]:
    if len(part.size) != 2 or not all(isinstance(n, int) and n > 0 for n in part.size):
        raise NoFastPath(f"{_name(part)} has size={part.size!r}")
    return part.size[0], part.size[1]


def _mode(part: Any, pil: bool) -> str:
    mode = str(getattr(part.interpolation, "value", part.interpolation))
    if mode != "bilinear" and not (pil and mode == "bicubic"):
        raise NoFastPath(f"{_name(part)} has interpolation={mode}")
    if not pil and part.antialias is not True:
        raise NoFastPath(f"{_name(part)} has antialias={part.antialias}")
    return mode


def _fill(part: Any) -> Any:
    values = part.fill if isinstance(part.fill, tuple | list) else [part.fill]
    if not values or not all(isinstance(value, numbers.Real) for value in values):
        raise NoFastPath(f"{_name(part)} has fill={part.fill!r}")
    return values


def _pad(part: Any, padding: Any, pil: bool) -> ops.Padding:
    sides = list(padding) if isinstance(padding, tuple | list) else [padding]
    if len(sides) not in (1, 2, 4) or not all(isinstance(n, int) and n >= 0 for n in sides):
        raise NoFastPath(f"{_name(part)} has padding={padding!r}")
    # torchvision takes one value for all sides, two for (left and right, top and bottom), or four.
    left, top, right, bottom = (sides * 4)[:4]
    return ops.Padding(((top, bottom), (left, right)), part.padding_mode, _fill(part), pil)
