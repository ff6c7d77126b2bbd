"""Turns a result into bytes and back, with its strides and flags."""

import io
import math
import pickle
from typing import Any

import numpy as np
import torch
from PIL import Image, ImagePalette, TiffImagePlugin

from stoker.arrays import Array
from stoker.batch import transport
from stoker.datasets.keeping.rasters import Raster, borrowed_pixels, concrete, write_planar
from stoker.errors import NoFastPath

_NUMPY_TYPES = "?bBhHiIlLqQefdFD"
_TENSOR_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64".split()  # noqa: SIM905
}
_ALIGNMENT = 64


class _Memory:
    """Shows NumPy a tensor's memory. After `numpy()`, the tensor could never be resized."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, dtype = tensor, _TENSOR_TYPES[tensor.dtype]
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple([step * dtype.itemsize for step in tensor.stride()]),
            "typestr": dtype.str,
            "version": 3,
        }


def numbers_of(value: Any) -> Array | None:
    """Return a plain array or tensor as an array, and None for anything else."""
    if type(value) is torch.Tensor:
        is_plain = transport.is_plain(value) and value.dtype in _TENSOR_TYPES
        return (
            np.asarray(_Memory(value)) if is_plain and value.numel() and not vars(value) else None
        )
    is_array = type(value) is np.ndarray and value.dtype.char in _NUMPY_TYPES
    return value if is_array and value.dtype.isbuiltin != 2 and not value.dtype.metadata else None


class Packed:
    """A value's pickle, and the bytes of its arrays, which have not been copied yet.

    Raises `NoFastPath` for all but arrays, tensors, images and Python's own values.
    """

    def __init__(self, value: Any) -> None:
        self._buffers: list[pickle.PickleBuffer] = []
        self._pixels: Array | None = None
        if type(value) is Raster or (type(value) is Image.Image and Raster.can_hold(value)):
            self._pixels = value.pixels if isinstance(value, Raster) else borrowed_pixels(value)
            sizes, what = [self._pixels.size], (self._pixels.shape, value.info)
        else:
            _Pickler(text := io.BytesIO(), self._buffers).dump(concrete(value))
            sizes, what = [each.raw().nbytes for each in self._buffers], text.getvalue()  # type: ignore[assignment]
        self._head = pickle.dumps((sizes, what))
        self.size = sum(map(_aligned, [len(self._head), *sizes]))

    def write(self, target: Array) -> None:
        """The arrays come last, so that the head needs no length."""
        target.data[: len(self._head)] = self._head
        start = _aligned(len(self._head))
        if self._pixels is not None:
            write_planar(self._pixels, target[start:])
        for buffer in self._buffers:
            data = np.frombuffer(buffer.raw(), np.uint8)
            target[start : start + len(data)] = data
            start += _aligned(len(data))


def pack_small(value: Any) -> Any:
    """Return a small value in a form that is quick to pickle, and that `unpack` takes."""
    if type(value) in (int, float):
        return (value,)
    array = numbers_of(value)
    if array is not None and array.flags.writeable and array.size:
        if np.empty(array.shape, array.dtype).strides == array.strides:
            dtype = array.dtype.byteorder + array.dtype.char
            return type(value) is torch.Tensor, dtype, array.shape, array.tobytes()
    (packed := Packed(value)).write(target := np.zeros(packed.size, np.uint8))
    return target.tobytes()


def unpack(data: Any) -> Any:
    """Return a new value. Only a `Raster` goes on using the memory of `data`."""
    if type(data) is tuple:
        if len(data) == 1:
            return data[0]
        is_tensor, dtype, shape, numbers = data
        array: Array = np.ndarray(shape, dtype, numbers).copy()
        return torch.from_numpy(array).clone() if is_tensor else array
    view = memoryview(data)
    sizes, text = pickle.loads(view)
    start, buffers = len(view) - sum(map(_aligned, sizes)), []
    if type(text) is tuple:
        return Raster(np.ndarray(text[0], np.uint8, view, start), text[1])
    for size in sizes:
        buffers.append(view[start : start + size])
        start += _aligned(size)
    return pickle.loads(text, buffers=buffers)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, 5, buffer_callback=buffers.append)
        self._arrays: list[Array] = []

    def reducer_override(self, value: Any) -> Any:
        """Pickle asks about everything but Python's own values."""
        kind = type(value)
        if (array := numbers_of(value)) is not None:
            if any(np.may_share_memory(array, other) for other in self._arrays[-64:]):
                raise NoFastPath("its arrays share memory")
            self._arrays.append(array)
            if kind is torch.Tensor:
                if value.untyped_storage().nbytes() != array.nbytes:
                    raise NoFastPath("it is a part of a larger tensor")
                return _tensor, (_span(array), value.dtype, array.shape, value.stride())
            layout = array.dtype, array.shape, array.strides, array.flags.writeable
            return _array, (_span(array), *layout, array.flags.owndata)
        if kind is Image.Image and value.mode not in ("1", "PA"):
            colours = value.palette and (
                value.palette.mode,
                value.im.getpalette(value.palette.mode),
            )
            data = pickle.PickleBuffer(value.tobytes())
            return _image, (data, value.mode, value.size, colours, value.info)
        is_number = issubclass(kind, np.number | np.bool_ | np.dtype | torch.dtype | torch.Size)
        if is_number or kind is TiffImagePlugin.IFDRational:
            return _unpickled, (pickle.dumps(value),)
        if any(value is each for each in (_array, _image, _tensor, _unpickled)):
            return NotImplemented
        raise NoFastPath(f"it gives a {kind.__name__}")


def _span(array: Array) -> pickle.PickleBuffer:
    """Return the memory from an array's first number to its last."""
    if array.flags.c_contiguous:
        return pickle.PickleBuffer(array.reshape(-1).view(np.uint8).data)
    steps = zip(array.shape, array.strides, strict=True)
    size = sum((length - 1) * step for length, step in steps) + array.itemsize
    if min(array.strides) < 0 or size % array.itemsize or size > 2 * array.nbytes:
        raise NoFastPath("it is a flipped or sparse view")
    flat = np.lib.stride_tricks.as_strided(array, [size // array.itemsize], [array.itemsize])
    return pickle.PickleBuffer(flat.view(np.uint8).data)


def _array(
    data: Any, dtype: Any, shape: Any, strides: Any, is_writeable: bool, is_owner: bool
) -> Array:
    view: Array = np.ndarray(shape, dtype, data if is_writeable else bytes(data), 0, strides)
    if not is_writeable:  # for good, as an array of a PIL image is
        return view
    if (
        len(data) != math.prod(shape) * dtype.itemsize
        or (array := view.copy("K")).strides != strides
    ):
        array = np.ndarray(shape, dtype, np.frombuffer(data, np.uint8).copy(), 0, strides)
    return array if is_owner else array[...]  # NumPy reuses only an owner: see `operators.py`


def _tensor(data: Any, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    _span(np.asarray(_Memory(tensor))).raw()[:] = data
    return tensor


def _image(data: Any, mode: str, size: Any, colours: Any, info: dict[Any, Any]) -> Image.Image:
    image = Image.frombytes(mode, size, data)
    if colours:
        image.im.putpalette(colours[0], *colours)
        image.palette = ImagePalette.ImagePalette(*colours)
        image.palette.dirty = 0
    image.info = info
    return image


def _unpickled(data: bytes) -> Any:
    return pickle.loads(data)
