"""Guesses which files `__getitem__` will read for some rows, so that they can be read ahead."""

import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from stoker.arrays import ints
from stoker.datasets import guards
from stoker.datasets.lifting import purity
from stoker.datasets.lifting.batches import call_for
from stoker.datasets.lifting.guessing import UNKNOWN, Guessing, guess
from stoker.datasets.lifting.hdf5 import Hdf5Sources, is_h5py
from stoker.datasets.lifting.readers import Readers
from stoker.datasets.lifting.saved_files import SavedFiles
from stoker.datasets.lifting.semantics import Method
from stoker.datasets.lifting.varying import Each, Varying, rows_of
from stoker.datasets.lifting.wrappers import portions_of
from stoker.errors import NoFastPath
from stoker.usercode.libraries import is_library, package_of

Reads = list[tuple[Any, list[Any]]]  # each call of a reader, and its path in each row

_PATH_TYPES = {str, np.str_, *purity.PATHS}


def scout(dataset: Any, rows: list[Any], is_reader: Callable[[Any], bool]) -> Reads:
    """Return the calls `reader(path, ...)` that the rows are likely to make, in their order.

    A call has a path for each row, or with a `ConcatDataset` for each row of one of its datasets.
    """
    reads: Reads = []
    with suppress(Exception), np.errstate(all="ignore"):
        for portion in portions_of(dataset, rows):
            if set(map(type, portion.rows)) <= {int, np.int64, np.int32, torch.Tensor}:
                call = call_for(portion._replace(rows=list(map(int, portion.rows))))
                with suppress(Exception), _Scouting(len(portion.rows), is_reader, reads) as steps:
                    guess(call, steps)
    return reads


class _NoReaders(Readers):
    def require(self, *tasks: guards.Task) -> None:
        if tasks != ("index tables",):
            raise NoFastPath("it reads data")
        super().require(*tasks)


class _Scouting(Guessing):
    """Notes the calls of readers, and makes none."""

    skipped_packages = (*Guessing.skipped_packages, "h5py", "PIL", "torchvision")

    def __init__(self, count: int, is_reader: Callable[[Any], bool], reads: Reads) -> None:
        super().__init__(count, _NoReaders(None, Hdf5Sources(), SavedFiles()))
        self._is_reader, self._reads = is_reader, reads

    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        given = [*args, *keywords.values()]
        paths = _as_paths(given[0], self.count) if given else None
        if isinstance(function, Method) and isinstance(function.owner, types.ModuleType):
            function = _lazy_member(function.owner, function.name) if paths else UNKNOWN
        if isinstance(function, Method | Varying) or not self._is_reader(function):
            return super().call(function, args, keywords)
        if paths and (function, paths) not in self._reads:
            self._reads.append((function, paths))
        return UNKNOWN

    def item(self, owner: Any, key: Any) -> Any:
        if is_h5py(owner, "File", "Group", "Dataset"):
            return UNKNOWN
        if _is_pandas_text(owner):
            return Each(owner.take(ints(list(rows_of(key, self.count)))).tolist())
        return super().item(owner, key)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, types.ModuleType) and name not in vars(owner):
            return Method(owner, name)  # the search for it is slow, and waits for a path
        return super().attribute(owner, name)


def _as_paths(value: object, count: int) -> list[Any] | None:
    rows = value.items if isinstance(value, Each) else [value] * count
    return list(rows) if set(map(type, rows)) <= _PATH_TYPES else None


def _is_pandas_text(value: object) -> bool:
    """Whether it is the `values` of a column of text, which pandas 3 does not give to NumPy."""
    kind = type(value)
    is_text = kind.__name__ in ("StringArray", "ArrowStringArray")
    return is_text and package_of(kind.__module__) == "pandas"


def _lazy_member(package: types.ModuleType, name: str) -> Any:
    """Find a name such as `librosa.load` in the package's modules, without importing any."""
    if is_library(package.__name__):
        prefix = f"{package.__name__}."
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith(prefix) and name in vars(module):
                return vars(module)[name]
    return UNKNOWN
