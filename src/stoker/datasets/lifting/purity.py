"""Says which calls a lifted function may make, and on which values.

The calls are those that `usercode/known_calls.py` lets it lift. Their arguments must be *inert*:
values whose use runs none of the user's code.
"""

import pathlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.batch import transport
from stoker.usercode.known_calls import CALLS, Call
from stoker.usercode.libraries import package_of
from stoker.usercode.lookup import functions_by_id, objects_of

PATHS = (pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath)
_ATOMS = {
    *(type(None), type(...), bool, int, float, str, bytes, range, np.str_, type),
    *(torch.dtype, torch.Size, torch.device, Image.Resampling, *PATHS),
}
NUMBER_TYPES = (np.float16, np.float32, np.float64, np.uint8, np.int8, np.int16, np.int32, np.int64)
_ATOMS |= {*NUMBER_TYPES, np.bool_, np.uint16, np.uint32, np.uint64}

_LIFTED = [call for call in CALLS if call.lifts is not None]
_FUNCTIONS = functions_by_id(_LIFTED)
_METHODS = {
    (known.owner, known.name): known.call
    for known in objects_of(call for call in _LIFTED if call.is_method)
}
ATTRIBUTES = {"shape", "ndim", "dtype", "T", "name", "stem", "suffix", "parent"}
# The last bits of these results depend on the memory layout, which decides the order of a sum and
# whether a vectorised loop is used.
DEPEND_ON_LAYOUT = {"mean", "std", "sum", "log", "log1p", "exp", "pow"}

_LONGEST = 256  # a list to look through. A longer one would take more time than lifting saves.


def is_any(function: Any, *known: Any) -> bool:
    """Like `in`, but without calling a callable's `__eq__`."""
    return any(function is each for each in known)


def is_inert(value: Any, depth: int = 3) -> bool:
    """Whether using a value in any way runs only the code of Python, NumPy or torch."""
    kind = type(value)
    if kind is type:
        return package_of(value.__module__) in ("builtins", "numpy", "torch", "PIL", "pathlib")
    if kind in _ATOMS:
        return True
    if kind in (np.ndarray, np.memmap):
        return not value.dtype.hasobject
    if kind in (tuple, list):
        return depth > 0 and len(value) <= _LONGEST and are_inert(value, depth - 1)
    if kind is slice:
        return is_inert((value.start, value.stop, value.step))
    return isinstance(value, np.dtype) or (kind is torch.Tensor and transport.is_plain(value))


def are_inert(values: Sequence[Any], depth: int = 3) -> bool:
    kinds = set(map(type, values))
    return (kinds <= _ATOMS and type not in kinds) or all(is_inert(x, depth) for x in values)


def can_be_indexed(value: Any) -> bool:
    """Whether getting an item is pure, whatever the items are."""
    is_named_tuple = isinstance(value, tuple) and type(value).__getitem__ is tuple.__getitem__
    return type(value) in (list, dict, np.ndarray) or is_named_tuple or is_inert(value)


def is_pure_call(function: Any, count: int, keywords: Collection[str]) -> bool:
    """Whether a call with `count` positional arguments can be lifted."""
    known = _FUNCTIONS.get(id(function))
    return known is not None and _allows(known.call, count, keywords)


def is_pure_method(owner: Any, name: str, count: int, keywords: Collection[str]) -> bool:
    """Like `is_pure_call`, for a method."""
    if type(owner) is not dict and not is_inert(owner):
        return False
    # NumPy's numbers have the methods of its arrays.
    classes = [np.ndarray] if isinstance(owner, np.number | np.bool_) else type(owner).__mro__
    for kind in classes:
        if call := _METHODS.get((kind, name)):
            return _allows(call, count, keywords)
    return False


def _allows(call: Call, count: int, keywords: Collection[str]) -> bool:
    is_harmless = {"out", "device", "requires_grad", "pin_memory"}.isdisjoint(keywords)
    return is_harmless and call.lifts is not None and count <= call.lifts
