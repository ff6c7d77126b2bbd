"""Stand-ins for calls on images, which give the bytes of Pillow, torchvision and NumPy by kernels.

Each takes the real function and its arguments, of which the image may also be in a form of
`rasters.py`. It raises `NoFastPath`, or a `TypeError`, for all that it is not sure of.
"""

import functools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.datasets.keeping import handles, keys
from stoker.datasets.keeping.rasters import Raster, Scaled, ScaledArray, planar
from stoker.errors import NoFastPath

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_FUNCTIONAL = "torchvision.transforms.functional"
_LEAST_PIXELS = 64 * 64  # Pillow resizes a smaller image before a kernel has been called
_MOST_PIXELS = 1 << 26  # Pillow warns of a crop that is not much larger
_NUMBERS = (int, float)

Function = Callable[..., Any]


def _require(condition: object) -> None:
    if not condition:
        raise NoFastPath("its arguments are unusual")


def _is_image(image: Any) -> bool:
    return type(image) in (Raster, Image.Image) or handles.is_image_file(image)


def _raster(image: Any, least_pixels: int = 0) -> Raster:
    if type(image) is Raster:
        return image
    _require(_is_image(image) and least_pixels <= image.width * image.height)
    return Raster.of(image)


def _whole_numbers(values: Any) -> list[int]:
    _require(type(values) in (tuple, list) and {int, np.int64}.issuperset(map(type, values)))
    return list(map(int, values))


def _resize(_: Function, image: Any, size: Any, resample: Any = 3) -> Raster:
    size = _whole_numbers(size)
    _require(len(size) == 2 and min(size) > 0 and size[0] * size[1] < _MOST_PIXELS)
    _require(type(resample) in (int, Image.Resampling) and resample in _FILTERS)
    _require(resample or type(image) is Raster)  # Pillow is as quick at the nearest
    return _raster(image, _LEAST_PIXELS).resized(size[0], size[1], _FILTERS[resample])


def _crop(_: Function, image: Any, box: Any) -> Raster:
    _require(type(image) is Raster and len(box := _whole_numbers(box)) == 4)
    (left, top, right, bottom), (width, height) = box, image.size
    _require(0 <= left < right <= width and 0 <= top < bottom <= height)
    _require(width * height < min(_MOST_PIXELS, Image.MAX_IMAGE_PIXELS or _MOST_PIXELS))
    return Raster(image.pixels[:, top:bottom, left:right], image.info)


def _transpose(_: Function, image: Any, method: Any) -> Raster:
    _require(type(image) is Raster and type(method) in (int, Image.Transpose) and method in (0, 1))
    return Raster(image.pixels[:, ::-1] if method else image.pixels[:, :, ::-1], image.info)


def _convert(_: Function, image: Any, mode: Any = None) -> Raster:
    _require(type(image) is Raster and (mode is None or (type(mode) is str and mode == image.mode)))
    return Raster(image.pixels, image.info)


def _resize_sides(
    function: Function,
    img: Any,
    size: Any,
    interpolation: Any = 2,
    max_size: None = None,
    antialias: bool | None = True,
) -> Any:
    """torchvision's `resize`, whose `size` is the shorter side, or the height and the width."""
    _require(_is_image(img) and max_size is None and (antialias is None or antialias is True))
    if type(interpolation) is sys.modules[_FUNCTIONAL].InterpolationMode:
        interpolation = sys.modules[_FUNCTIONAL].pil_modes_mapping.get(interpolation)
    _require(type(interpolation) in (int, Image.Resampling) and interpolation in _FILTERS)
    sides, (width, height) = _whole_numbers([size] if type(size) is int else size), img.size
    if len(sides) == 1:
        longer = int(sides[0] * max(width, height) / max(min(width, height), 1))
        sides = [longer, sides[0]] if width <= height else [sides[0], longer]
    return img if sides == [height, width] else _resize(function, img, sides[::-1], interpolation)


def _crop_sides(function: Function, img: Any, top: Any, left: Any, height: Any, width: Any) -> Any:
    top, left, height, width = _whole_numbers([top, left, height, width])
    return _crop(function, img, (left, top, left + width, top + height))


def _center_crop(function: Function, img: Any, output_size: Any) -> Any:
    sides = _whole_numbers([output_size] * 2 if type(output_size) is int else output_size)
    _require(type(img) is Raster and len(sides) == 2)
    spare = [old - new for old, new in zip(img.pixels.shape[1:], sides, strict=True)]
    return _crop_sides(function, img, round(spare[0] / 2), round(spare[1] / 2), *sides)


def _resized_crop(
    function: Function,
    img: Any,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any = 2,
    antialias: bool | None = True,
) -> Any:
    part = _crop_sides(function, _raster(img, _LEAST_PIXELS), top, left, height, width)
    return _resize_sides(function, part, size, interpolation, None, antialias)


def _adjust(name: str, _: Function, img: Any, factor: Any) -> Any:
    _require(type(factor) in _NUMBERS and (abs(factor) <= 0.5 if name == "hue" else factor >= 0))
    _require(abs(factor) < 1e6 and _is_image(img) and img.mode == "RGB")
    raster = _raster(img)
    # Pillow starts the others from a new image, which has no `info`.
    return Raster(raster.adjusted(name, factor), raster.info if name == "saturation" else {})


def _dimensions(function: Function, img: Any) -> Any:
    _require(type(img) in (Raster, Scaled))
    channels, height, width = img.pixels.shape
    name = function.__name__
    return {"get_dimensions": [channels, height, width], "get_image_size": [width, height]}[name]


def _to_tensor(function: Function, pic: Any) -> Scaled:
    _require(keys.current_settings().dtype == torch.float32)
    if type(pic) is np.ndarray:
        _require(pic.dtype == np.uint8 and pic.shape[2:] == (3,) and pic.flags.writeable)
        _require(pic.flags.c_contiguous and min(pic.shape) > 1)
        pixels = planar(pic.transpose(2, 0, 1))  # a copy, as the array may be written to
    else:
        pixels = _raster(pic).pixels
    _require(min(pixels.shape[1:]) > 1)
    return Scaled(pixels, _first_table(function, len(pixels)))


@functools.lru_cache(8)
def _first_table(to_tensor: Function, channels: int) -> torch.Tensor:
    ramp = Image.frombytes("L", (16, 16), bytes(range(256)))
    table: torch.Tensor = to_tensor(ramp.convert("L" if channels == 1 else "RGB"))
    return table


def _normalize(function: Function, tensor: Any, mean: Any, std: Any, inplace: Any = False) -> Any:
    _require(type(tensor) is Scaled and inplace is False)
    options = [_constants(mean), _constants(std)]
    return Scaled(tensor.pixels, _next_table(function, tensor.table, repr(options), *options))


def _constants(values: Any) -> Any:
    """Return a number, or one for each channel, in a form that can be hashed."""
    if type(values) in _NUMBERS:
        return values
    _require(type(values) in (list, tuple) and all(type(each) in _NUMBERS for each in values))
    return tuple(values)


def _arithmetic(function: Function, left: Any, right: Any) -> Scaled | ScaledArray:
    if type(left) is not Scaled:
        return _scale_array(function, left, right)
    _require(type(right) in _NUMBERS)
    return Scaled(left.pixels, _next_table(function, left.table, repr(right), right))


@functools.lru_cache(256)
def _next_table(function: Function, table: torch.Tensor, _: str, *options: Any) -> torch.Tensor:
    """The `repr` of the options is in the key, since 0.0 equals -0.0."""
    new: torch.Tensor = function(table, *options)
    _require(new.dtype == torch.float32 and new.shape == table.shape and new.is_contiguous())
    return new


def _scale_array(function: Function, image: Any, option: Any) -> ScaledArray:
    """A cast or arithmetic on an array of bytes, or on what has been made of one."""
    is_by_channel = type(option) in (list, tuple, np.ndarray)
    if is_by_channel:
        option = np.array(option if type(option) is np.ndarray else _constants(option))
        _require(option.shape in ((3,), (1, 1, 3)) and option.dtype.kind in "iuf")
    else:
        _require(type(option) in (*_NUMBERS, np.float32, np.float64, str, type))
    if type(image) is np.ndarray:
        _require(image.dtype == np.uint8 and image.shape[2:] == (3,))
        _require(image.size > 3 * _LEAST_PIXELS and min(image.shape) > 1)
        # The result is then in C order.
        _require(abs(image.strides[0]) > abs(image.strides[1]) == 3 * abs(image.strides[2]) == 3)
    else:
        _require(type(image) is ScaledArray)
    try:
        with np.errstate(all="raise"):  # the image may lack the byte that would warn
            table = function(_BYTES if type(image) is np.ndarray else image.table, option)
    except (ArithmeticError, ValueError):
        raise NoFastPath from None
    _require(table.dtype in (np.float32, np.float64) and table.flags.c_contiguous)
    if type(image) is np.ndarray:
        flips = tuple(slice(None, None, 1 if step > 0 else -1) for step in image.strides)
        is_quick = image.strides[2] > 0 < image.strides[1]
        image = ScaledArray(image[flips].copy()[flips], _BYTES, np.asarray if is_quick else None)
    if (before := image.calls) is None or is_by_channel:
        return ScaledArray(image.pixels, table, None)
    return ScaledArray(image.pixels, table, lambda pixels: function(before(pixels), option))


_BYTES = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 1, 3)
_ADJUSTMENTS = ("brightness", "contrast", "saturation", "hue")
STAND_INS: dict[str, Function] = {
    "numpy:ndarray.astype": _scale_array,
    "PIL.Image:Image.convert": _convert,
    "PIL.Image:Image.copy": lambda function, image: _convert(function, image),
    "PIL.Image:Image.crop": _crop,
    "PIL.Image:Image.resize": _resize,
    "PIL.Image:Image.transpose": _transpose,
    "PIL.ImageOps:flip": lambda function, image: _transpose(function, image, 1),
    "PIL.ImageOps:mirror": lambda function, image: _transpose(function, image, 0),
    f"{_FUNCTIONAL}:center_crop": _center_crop,
    f"{_FUNCTIONAL}:crop": _crop_sides,
    f"{_FUNCTIONAL}:get_dimensions": _dimensions,
    f"{_FUNCTIONAL}:get_image_size": _dimensions,
    f"{_FUNCTIONAL}:hflip": lambda function, img: _transpose(function, img, 0),
    f"{_FUNCTIONAL}:normalize": _normalize,
    f"{_FUNCTIONAL}:resize": _resize_sides,
    f"{_FUNCTIONAL}:resized_crop": _resized_crop,
    f"{_FUNCTIONAL}:to_tensor": _to_tensor,
    f"{_FUNCTIONAL}:vflip": lambda function, img: _transpose(function, img, 1),
    **{f"{_FUNCTIONAL}:adjust_{name}": partial(_adjust, name) for name in _ADJUSTMENTS},
    **{f"operator:{name}": _arithmetic for name in ("add", "sub", "mul", "truediv")},
    **{f"torch:Tensor.{name}": _arithmetic for name in ("add", "sub", "mul", "div")},
}
