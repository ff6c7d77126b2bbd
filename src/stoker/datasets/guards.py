"""The one list of what the fast paths for Datasets take for granted.

A fast path gives what a library's code would, without running it. A program may patch that code or
turn one of its switches at any time, so a fetcher checks the guards that it relies on in each
epoch. If one fails, the library's code runs.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch.utils.data._utils import collate as stock

from stoker.errors import NoFastPath
from stoker.media.image.operations.registry import pillow_is_as_shipped
from stoker.usercode.libraries import module_of
from stoker.usercode.shipped import is_as_shipped

# What a fast path does in a library's place.
Task = Literal[
    "collate",
    "make tensors",
    "draw",
    "decode images",
    "edit images",
    "load files",
    "index tables",
    "format rows",
]

_PILLOWS_LIMIT = 1024**3 // 4 // 3  # the default of `Image.MAX_IMAGE_PIXELS`
_COLLATE_TABLE = {
    torch.Tensor: stock.collate_tensor_fn,
    np.ndarray: stock.collate_numpy_array_fn,
    (np.bool_, np.number, np.object_): stock.collate_numpy_scalar_fn,
    float: stock.collate_float_fn,
    int: stock.collate_int_fn,
    str: stock.collate_str_fn,
    bytes: stock.collate_str_fn,
}
_ALSO_COLLATED_IN_BULK = (dict, list, tuple, bool, *set(np.sctypeDict.values()))


@dataclass(frozen=True)
class Guard:
    holds: Callable[[], bool]
    failure: str  # for `explain()`


def check(*tasks: Task) -> None:
    """Raise `NoFastPath` unless all guards of the tasks hold."""
    for task in tasks:
        for guard in _GUARDS[task]:
            if not guard.holds():
                raise NoFastPath(guard.failure)


def check_code(*items: object) -> None:
    """Raise `NoFastPath` if any of these datasets or classes runs other code than its library's."""
    for item in items:
        if not is_as_shipped(item):
            kind = item if isinstance(item, type) else type(item)
            raise NoFastPath(f"{kind.__name__} has code that was replaced")


def _shipped(owner: str, *names: str) -> Guard:
    """Guard functions of "a.module", or methods of "a.module:Class"."""
    holds = partial(_is_unused_or_shipped, *owner.partition(":")[::2], names)
    return Guard(holds, f"code of {owner.replace(':', '.')} was replaced")


def _is_unused_or_shipped(module_name: str, class_name: str, names: tuple[str, ...]) -> bool:
    if (module := sys.modules.get(module_name)) is None:
        return True
    return is_as_shipped(getattr(module, class_name) if class_name else module, *names)


def _has_usual_collate_table() -> bool:
    """An entry that a program adds for a class of its own does no harm."""
    table = stock.default_collate_fn_map
    if not _COLLATE_TABLE.items() <= table.items():
        return False
    added = tuple(table.keys() - _COLLATE_TABLE.keys())
    return not added or not any(issubclass(kind, added) for kind in _ALSO_COLLATED_IN_BULK)


def _has_usual_pixel_limit() -> bool:
    """Under a lower limit Pillow warns and raises. The decoder follows its other switches."""
    limit = getattr(sys.modules.get("PIL.Image"), "MAX_IMAGE_PIXELS", None)
    return limit is None or limit >= _PILLOWS_LIMIT


def _has_usual_image_plugins() -> bool:
    openers = getattr(sys.modules.get("PIL.Image"), "OPEN", {})
    factories = [openers[name][0] for name in ("JPEG", "PNG") if name in openers]
    return all(getattr(each, "__module__", "").startswith("PIL.") for each in factories)


def _has_usual_image_backend() -> bool:
    torchvision = sys.modules.get("torchvision")
    return torchvision is None or torchvision.get_image_backend() == "PIL"


def _has_usual_pandas_indexers() -> bool:
    """Following all that they call, as `is_as_shipped` does, would take a fifth of a second."""
    if (pandas := sys.modules.get("pandas")) is None:
        return True
    frame = pandas.DataFrame()
    indexed = (frame, pandas.Series(), frame.iloc, frame.loc, frame.iat, frame.at)
    methods = [type(each).__getitem__ for each in indexed]
    return all(inspect.isfunction(x) and module_of(x).startswith("pandas.") for x in methods)


_ON_THE_CPU = Guard(lambda: torch.empty(0).is_cpu, "torch's default device is not the CPU")
_GUARDS: dict[Task, list[Guard]] = {
    "collate": [
        Guard(_has_usual_collate_table, "default_collate_fn_map was changed"),
        _shipped(stock.__name__, "default_collate"),
    ],
    "make tensors": [_ON_THE_CPU],
    "draw": [
        _ON_THE_CPU,
        Guard(lambda: torch.get_default_dtype() == torch.float32, "torch does not draw float32"),
    ],
    "decode images": [
        Guard(_has_usual_pixel_limit, "Image.MAX_IMAGE_PIXELS was lowered"),
        Guard(_has_usual_image_plugins, "Pillow has another plugin for JPEG or PNG"),
        Guard(_has_usual_image_backend, "torchvision's image backend is not Pillow"),
        _shipped("PIL.Image", "open"),
        _shipped("PIL.Image:Image", "convert"),
        _shipped("PIL.ImageFile:ImageFile", "load"),
        _shipped("torchvision.datasets.folder", "default_loader"),
    ],
    "edit images": [
        _shipped("PIL.Image", "fromarray"),
        _shipped("torchvision.utils", "_Image_fromarray"),
        Guard(pillow_is_as_shipped, "code of PIL.Image.Image was replaced"),
    ],
    "load files": [_shipped("numpy", "load"), _shipped("torch", "load")],
    "index tables": [
        _shipped("h5py:Dataset", "__getitem__"),
        _shipped("h5py:Group", "__getitem__"),
        Guard(_has_usual_pandas_indexers, "code of pandas's indexers was replaced"),
    ],
    "format rows": [  # of a Hugging Face Dataset
        _shipped("datasets.formatting.formatting:PythonFormatter", "format_row", "format_batch"),
        _shipped("datasets.formatting.np_formatter:NumpyFormatter", "format_row", "format_batch"),
        _shipped(
            "datasets.formatting.torch_formatter:TorchFormatter", "format_row", "format_batch"
        ),
    ],
}
