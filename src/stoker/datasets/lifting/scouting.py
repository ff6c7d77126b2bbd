"""Guesses which files `__getitem__` will read for some rows, so that they can be read ahead.

The interpreter runs as it does to lift a batch, and so changes nothing. But it reads no data, and
whatever it refuses only makes a value unknown. Nothing may rely on the guess being right.
"""

import ast
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from stoker.arrays import ints
from stoker.datasets import guards
from stoker.datasets.lifting import calls, purity
from stoker.datasets.lifting.hdf5 import Hdf5Sources, is_h5py
from stoker.datasets.lifting.interpreter import Returned, Scope, interpret
from stoker.datasets.lifting.readers import Readers
from stoker.datasets.lifting.saved_files import SavedFiles
from stoker.datasets.lifting.semantics import Method, Semantics, UserCall
from stoker.datasets.lifting.varying import Each, Stack, Varying, rows_of, varies
from stoker.datasets.lifting.wrappers import portions_of
from stoker.errors import NoFastPath
from stoker.usercode.libraries import is_library, package_of

Reads = list[tuple[Any, list[Any]]]  # each call of a reader, and its path in each row

_MOST_STATEMENTS = 500  # which bounds the time in nested loops and recursion
_MOST_NUMBERS = 16  # in an array that may go into a path. A larger one is data.
_PATH_TYPES = {str, np.str_, *purity.PATHS}
_UNKNOWN = Varying()  # it refuses every use


def scout(dataset: Any, rows: list[Any], is_reader: Callable[[Any], bool]) -> Reads:
    """Return the calls `reader(path, ...)` that the rows are likely to make, in their order.

    A call has a path for each row, or with a `ConcatDataset` for each row of one of its datasets.
    """
    reads: Reads = []
    with suppress(Exception), np.errstate(all="ignore"):
        for portion in portions_of(dataset, rows):
            if set(map(type, portion.rows)) <= {int, np.int64, np.int32, torch.Tensor}:
                index = Stack(ints(list(map(int, portion.rows))), "int")
                call = UserCall(type(portion.dataset).__getitem__, [portion.dataset, index])
                with suppress(Exception), _Scouting(len(portion.rows), is_reader, reads) as steps:
                    interpret(call, steps, scope_type=_ScoutingScope)
    return reads


class _NoReaders(Readers):
    def require(self, *tasks: guards.Task) -> None:
        if tasks != ("index tables",):
            raise NoFastPath("it reads data")
        super().require(*tasks)


class _Scouting(Semantics):
    """Makes the steps that may lead to a path, and refuses those that read or compute data."""

    def __init__(self, count: int, is_reader: Callable[[Any], bool], reads: Reads) -> None:
        super().__init__(count, _NoReaders(None, Hdf5Sources(), SavedFiles()))
        self.statements = 0
        self._is_reader, self._reads = is_reader, reads

    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        """Return a call's result or a `UserCall`, and note it if it is of a reader."""
        given = [*args, *keywords.values()]
        paths = _as_paths(given[0], self.count) if given else None
        if isinstance(function, Method) and isinstance(function.owner, types.ModuleType):
            function = _lazy_member(function.owner, function.name) if paths else _UNKNOWN
        if not isinstance(function, Method | Varying) and self._is_reader(function):
            if paths and (function, paths) not in self._reads:
                self._reads.append((function, paths))
            return _UNKNOWN
        known = [each for each in given if each is not _UNKNOWN]
        if (len(known) < len(given) and not varies(known)) or _works_on_data(function):
            return _UNKNOWN
        return calls.call(self, function, args, keywords)

    def item(self, owner: Any, key: Any) -> Any:
        if is_h5py(owner, "File", "Group", "Dataset") or _gives_data(owner, key):
            return _UNKNOWN
        if _is_pandas_text(owner):
            return Each(owner.take(ints(list(rows_of(key, self.count)))).tolist())
        return super().item(owner, key)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, types.ModuleType) and name not in vars(owner):
            return Method(owner, name)  # the search for it is slow, and waits for a path
        return super().attribute(owner, name)

    def binary(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if _is_data(left) or _is_data(right):
            return _UNKNOWN
        return super().binary(function, left, right)

    def row_by_row(
        self, function: Callable[..., Any], *values: Any, trusts_first: bool = False
    ) -> Any:
        is_lookup = getattr(function, "__name__", "") == "getitem"
        for value in values[int(is_lookup) :]:
            if value is _UNKNOWN or _is_data(value.items[0] if isinstance(value, Each) else value):
                raise NoFastPath("it computes with data")
        return super().row_by_row(function, *values, trusts_first=trusts_first)


class _ScoutingScope(Scope):
    """Goes on after a refusal, and enters the blocks that lifting would not."""

    semantics: _Scouting

    def _run_statement(self, node: ast.stmt) -> Returned | None:
        self.semantics.statements += 1
        if self.semantics.statements > _MOST_STATEMENTS:
            return Returned(_UNKNOWN)
        match node:
            case ast.Assert():
                return None
            case ast.Try(body, _, orelse):
                return self.run(body) or self.run(orelse)
            case ast.While(ast.Constant(True), body):  # a loop that tries again after an error
                return self.run(body)
            case ast.With(items, body):
                for item in items:
                    self._value(item.context_expr)
                    self._forget(item)
                return self.run(body)
        try:
            return super()._run_statement(node)
        except Exception:
            self._forget(node)
            return None

    def _forget(self, node: ast.AST) -> None:
        for each in ast.walk(node):
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                self.variables[each.id] = _UNKNOWN

    def _value(self, node: ast.expr) -> Any:
        try:
            return super()._value(node)
        except Exception:
            return _UNKNOWN

    def _attribute(self, node: ast.Attribute) -> Any:
        """The arguments of an unknown method may still read files."""
        try:
            return super()._attribute(node)
        except Exception:
            return _UNKNOWN

    def _apply(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        return self.semantics.call(function, args, keywords)


def _as_paths(value: object, count: int) -> list[Any] | None:
    rows = value.items if isinstance(value, Each) else [value] * count
    return list(rows) if set(map(type, rows)) <= _PATH_TYPES else None


def _works_on_data(function: Any) -> bool:
    kind = function if isinstance(function, type) else type(function)
    is_function = isinstance(function, types.FunctionType | types.BuiltinFunctionType)
    package = package_of((function if is_function else kind).__module__ or "")
    is_of_arrays = package in ("numpy", "torch", "torchvision", "h5py", "PIL")
    return is_of_arrays and function is not torch.is_tensor


def _is_data(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.numel() > _MOST_NUMBERS
    return isinstance(value, np.memmap) or (
        type(value) is np.ndarray and value.size > _MOST_NUMBERS
    )


def _gives_data(owner: Any, key: Any) -> bool:
    """Whether `owner[key]` may be more than a few cells of an array, or would read a file."""
    if not _is_data(owner):
        return False
    first = key[0] if type(key) is tuple and key else key
    is_row = not isinstance(owner, np.memmap) and isinstance(first, int | np.integer | Varying)
    return not is_row or _is_data(owner[:1])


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
    return _UNKNOWN
