"""The allow-list of calls that a lifted function may make.

These calls change nothing and draw no random numbers. Their arguments must be *inert*: values whose
use runs none of the user's code.
"""

import math
import os
import pathlib
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.batch import transport

PATHS = (pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath)
_ATOMS = {
    *(type(None), type(...), bool, int, float, str, bytes, range, np.str_, type),
    *(torch.dtype, torch.Size, torch.device, Image.Resampling, *PATHS),
}
NUMBER_TYPES = (np.float16, np.float32, np.float64, np.uint8, np.int8, np.int16, np.int32, np.int64)
_ATOMS |= {*NUMBER_TYPES, np.bool_, np.uint16, np.uint32, np.uint64}

# Each function's limit on positional arguments, since one more could be its `out` argument.
_FUNCTIONS: dict[Any, int] = {
    **dict.fromkeys((int, float, str, bool, len, abs, round, min, max, divmod, range, slice), 9),
    **dict.fromkeys((tuple, list, zip, enumerate, isinstance, math.floor, math.ceil), 9),
    **dict.fromkeys(
        (os.fspath, os.path.join, os.path.basename, os.path.dirname, os.path.splitext), 9
    ),
    pathlib.Path: 9,
    **dict.fromkeys(
        (*NUMBER_TYPES, np.abs, np.log, np.log1p, np.sqrt, np.exp, np.hstack, np.vstack), 1
    ),
    **dict.fromkeys(
        (
            np.array,
            np.asarray,
            np.ascontiguousarray,
            np.zeros,
            np.ones,
            np.mean,
            np.std,
            np.argmax,
            np.zeros_like,
            np.ones_like,
        ),
        2,
    ),
    **dict.fromkeys(
        (np.stack, np.concatenate, np.expand_dims, np.squeeze, np.transpose, np.reshape), 2
    ),
    **dict.fromkeys(
        (np.moveaxis, np.swapaxes, np.clip, np.where, torch.where, torch.nn.functional.pad), 3
    ),
    **dict.fromkeys(
        (torch.tensor, torch.as_tensor, torch.from_numpy, torch.is_tensor, torch.stack), 2
    ),
    **dict.fromkeys(
        (
            torch.Tensor,
            torch.FloatTensor,
            torch.LongTensor,
            torch.DoubleTensor,
            torch.zeros_like,
            torch.ones_like,
        ),
        1,
    ),
    **dict.fromkeys((torch.cat, torch.clamp, torch.permute, torch.squeeze, torch.unsqueeze), 3),
    **dict.fromkeys((torch.zeros, torch.ones, torch.nn.functional.one_hot), 9),
    **dict.fromkeys((np.eye, np.arange, torch.eye, torch.arange, torch.device), 3),
}
_BY_ID = {id(function): most for function, most in _FUNCTIONS.items()}
_ARRAY_METHODS = {
    **dict.fromkeys(["reshape", "transpose", "swapaxes", "item"], 9),
    **dict.fromkeys(
        [
            "astype",
            "copy",
            "squeeze",
            "tolist",
            "flatten",
            "ravel",
            "mean",
            "std",
            "sum",
            "min",
            "max",
        ],
        1,
    ),
}
_TENSOR_METHODS = [
    "float",
    "double",
    "half",
    "long",
    "int",
    "bool",
    "to",
    "type",
    "clone",
    "contiguous",
    "detach",
    "numpy",
    "item",
    "tolist",
    "view",
    "narrow",
    "select",
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "permute",
    "transpose",
    "t",
    "size",
    "dim",
    "repeat",
    "add",
    "sub",
    "mul",
    "div",
    "clamp",
    "mean",
    "std",
    "sum",
    "min",
    "max",
]
_PATH_METHODS = ("joinpath", "with_suffix", "with_name", "as_posix")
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
    if kind in _ATOMS:
        return kind is not type or value.__module__.partition(".")[0] in (
            "builtins",
            "numpy",
            "torch",
            "PIL",
            "pathlib",
        )
    if kind in (np.ndarray, np.memmap):
        return not value.dtype.hasobject
    if kind in (tuple, list):
        return (
            depth > 0
            and len(value) <= _LONGEST
            and all(is_inert(part, depth - 1) for part in value)
        )
    if kind is slice:
        return is_inert((value.start, value.stop, value.step))
    return isinstance(value, np.dtype) or (kind is torch.Tensor and transport.is_plain(value))


def are_inert(values: list[Any]) -> bool:
    kinds = set(map(type, values))
    return (kinds <= _ATOMS and type not in kinds) or all(map(is_inert, values))


def can_be_indexed(value: Any) -> bool:
    """Whether getting an item is pure, whatever the items are."""
    is_named_tuple = isinstance(value, tuple) and type(value).__getitem__ is tuple.__getitem__
    return type(value) in (list, dict, np.ndarray) or is_named_tuple or is_inert(value)


def is_pure_call(function: Any, count: int, keywords: Any) -> bool:
    return count <= _BY_ID.get(id(function), -1) and _are_harmless(keywords)


def is_pure_method(owner: Any, name: str, count: int, keywords: Any) -> bool:
    if type(owner) is dict:
        return name in ("get", "keys", "values", "items")
    if not is_inert(owner) or not _are_harmless(keywords):
        return False
    if isinstance(owner, np.ndarray | np.number | np.bool_):
        return count <= _ARRAY_METHODS.get(name, -1)
    if isinstance(owner, torch.Tensor):
        return name in _TENSOR_METHODS
    if isinstance(owner, PATHS):
        return name in _PATH_METHODS
    return isinstance(owner, str | bytes) or (
        type(owner) in (list, tuple) and name in ("index", "count")
    )


def _are_harmless(keywords: Any) -> bool:
    return not {"out", "device", "requires_grad", "pin_memory"} & set(keywords)
