"""Says what a known call has given, which is all that it takes to skip the call later."""

from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from stoker.datasets.keeping import handles, keys
from stoker.datasets.keeping.packing import numbers_of, pack_small
from stoker.datasets.keeping.rasters import FORMS, Raster, Scaled, ScaledArray
from stoker.errors import NoFastPath

# The roles of a result. They are plain ints, since each row compares and unpickles many.
FRESH = 0  # an array, tensor or image with memory of its own, or a file's bytes
SMALL = 1  # a value that is part of its record, and ends the chain
SAME = 2  # one of the arguments
VIEW = 3  # it shares an argument's memory, so it is never kept, but made again
HANDLE = 4
TUPLE = 5  # of fresh and small values

_ATOMS = (int, float, str, type(None), np.number)
_NO_HANDLES = {np.ndarray, torch.Tensor, Image.Image, list, tuple, *FORMS}


class Record(NamedTuple):
    """What a call gave when it was last made, which is enough to skip it."""

    role: int
    kind: type = object
    facts: dict[str, Any] = {}  # noqa: RUF012 (its attributes, and in <> some for Stoker)
    size: int = 0  # in bytes
    length: int = 0  # of a tuple
    base: int = -1  # the deferred argument that it depends on for its life
    small: Any = None  # packed


def record_of(result: Any, arguments: list[Any], small_arguments: list[Any]) -> Record:
    """Describe a result, given what the deferred `arguments` were. Raises `NoFastPath`."""
    if result is None:
        raise NoFastPath("it has failed, as `cv2.imread` does in silence, and may not next time")
    for number, argument in enumerate(arguments):
        if result is argument:
            return Record(SAME, base=number)
    source = arguments[0] if arguments else None
    if type(result) is bytes and type(source) in (bytes, *handles.FILES):
        return Record(FRESH, bytes, size=len(result))
    if type(result) not in _NO_HANDLES and (facts := handles.facts_of(result, source)) is not None:
        return Record(HANDLE, type(result), facts, base=0 if arguments else -1)
    parts = list(result) if type(result) is tuple else [result]
    if small_arguments and any(_shares_memory(x, y) for x in parts for y in small_arguments):
        raise NoFastPath("it gives a view of one of the user's arrays")
    if type(result) is tuple:
        for number, part in enumerate(parts):
            if any(_shares_memory(part, each) for each in (*arguments, *parts[:number])):
                raise NoFastPath("it gives several views")
        # Any other part could hold one of the arrays.
        large = [part for part in parts if not issubclass(type(part), _ATOMS)]
        if large and all(numbers_of(x) is not None or type(x) is Image.Image for x in large):
            return Record(TUPLE, tuple, length=len(parts))
    elif (record := fresh_record_of(result)) is not None:
        for number, argument in enumerate(arguments):
            if _shares_memory(result, argument):
                return record._replace(role=VIEW, base=number)
        if type(result) is Image.Image and (result.readonly or handles.changes_when_read(result)):
            raise NoFastPath("a copy of the image would differ from it")
        if record.size >= keys.SMALL_BYTES or type(result) in (Image.Image, *FORMS):
            return record
    return Record(SMALL, small=pack_small(result))


def fresh_record_of(value: Any) -> Record | None:
    """Describe an array, a tensor or an image, and return None for anything else."""
    kind, facts = type(value), dict[str, Any]()
    if kind is Raster or kind is Image.Image:
        width, height = value.size
        facts = {"size": value.size, "width": width, "height": height, "mode": value.mode}
        size = width * height * {"L": 1, "P": 1, "RGB": 3}.get(value.mode, 4)
        return Record(FRESH, Image.Image, facts, size)
    if kind is Scaled:
        facts = {"shape": torch.Size(value.pixels.shape), "ndim": 3, "dtype": torch.float32}
        return Record(FRESH, torch.Tensor, facts, 4 * value.pixels.size)
    if kind is ScaledArray:
        pixels, dtype = value.pixels, value.table.dtype
        facts = {"shape": pixels.shape, "ndim": 3, "dtype": dtype, "size": pixels.size}
        facts["<is_c_order>"] = True
        return Record(FRESH, np.ndarray, facts, pixels.size * dtype.itemsize)
    if (array := numbers_of(value)) is None:
        return None
    facts = {"shape": value.shape, "ndim": value.ndim, "dtype": value.dtype}
    if kind is np.ndarray:
        facts |= {"size": array.size, "<is_c_order>": array.flags.c_contiguous}
    return Record(FRESH, kind, facts, array.nbytes)


def _shares_memory(result: Any, argument: Any) -> bool:
    if (theirs := numbers_of(argument)) is None:
        return result is argument and type(result) is Image.Image
    if type(result) is Image.Image:  # `fromarray` maps some modes, and marks them so
        return bool(result.readonly)
    ours = numbers_of(result)
    return ours is not None and (result is argument or np.may_share_memory(ours, theirs))
