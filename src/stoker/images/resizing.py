"""Resizes images on torch's kernels, to the values that torchvision or Pillow gives."""

import functools

import numpy as np
import torch
from torch.nn.functional import interpolate

from stoker.arrays import Array
from stoker.batch.tensors import from_tensor, to_torch
from stoker.images.canvas import Unsupported

Size = tuple[int, int]  # height and width


def resized(images: Array, size: Size, mode: str) -> Array:
    """Resize [images, channels, height, width] with antialiasing.

    `mode` is "bilinear", or "bicubic", which gives Pillow's values and is for PIL images only.
    """
    if images.dtype.kind in "cOSU" or not images.size or min(size) < 1:
        raise Unsupported
    if images.dtype == np.uint8:  # torch's quick kernel for bytes wants channels last
        images = np.ascontiguousarray(images.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    if mode == "bicubic":
        return _bicubic(images, size) if _follows_pillow() else _bicubic_with_pillow(images, size)
    tensor = to_torch(images)
    if tensor.dtype in (torch.uint8, torch.float32, torch.float64):
        return from_tensor(interpolate(tensor, size, mode=mode, antialias=True))
    floats = interpolate(tensor.float(), size, mode=mode, antialias=True)
    return from_tensor((floats.round_() if images.dtype.kind == "i" else floats).to(tensor.dtype))


def _bicubic(images: Array, size: Size) -> Array:
    """Resize with torch, one axis after the other, in the order that Pillow uses.

    Bicubic overshoots at edges, and is clipped to bytes between the two passes, so the other order
    is up to 30 levels off. torch always starts with the width.
    """
    tensor, (height, width) = torch.from_numpy(images), images.shape[2:]
    if height - size[0] > max(2 * (width - size[1]), 0):
        tensor = interpolate(tensor, (size[0], width), mode="bicubic", antialias=True)
    return from_tensor(interpolate(tensor, size, mode="bicubic", antialias=True))


def _bicubic_with_pillow(images: Array, size: Size) -> Array:
    from PIL import Image

    planes = map(Image.fromarray, images.reshape(-1, *images.shape[2:]))
    results = [np.asarray(plane.resize(size[::-1], Image.Resampling.BICUBIC)) for plane in planes]
    return np.stack(results).reshape(*images.shape[:2], *size)


@functools.cache
def _follows_pillow() -> bool:
    """Whether the installed Pillow orders its passes as `_bicubic` does. Its versions differ."""
    noise = 255 * np.random.default_rng(0).integers(2, size=(1, 1, 40, 40), dtype=np.uint8)
    sizes = [(29, 35), (30, 35), (39, 50), (41, 50), (50, 20), (20, 20), (10, 38)]
    errors = (
        _bicubic(noise, size).astype(int) - _bicubic_with_pillow(noise, size) for size in sizes
    )
    return all(np.abs(error).max() <= 2 for error in errors)
