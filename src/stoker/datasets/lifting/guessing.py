"""Runs the interpreter only to learn what `__getitem__` is likely to read.

It changes nothing, as when it lifts a batch. But it leaves data alone, and whatever it refuses only
makes a value unknown. Nothing may rely on a guess being right.
"""

import ast
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.datasets.lifting import calls, purity
from stoker.datasets.lifting.interpreter import Returned, Scope, interpret
from stoker.datasets.lifting.semantics import Semantics, UserCall
from stoker.datasets.lifting.varying import Each, Varying, varies
from stoker.errors import NoFastPath
from stoker.usercode.libraries import package_of

UNKNOWN = Varying()  # it refuses every use
_MOST_STATEMENTS = 500  # which bounds the time in nested loops and recursion
_MOST_NUMBERS = 16  # in an array that may go into a path or an index. A larger one is data.


class Guessing(Semantics):
    """Makes the steps that may lead to a read, and skips those that compute with data."""

    skipped_packages: tuple[str, ...] = ("numpy", "torch")
    statements = 0  # that have been run

    def call(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        given = [*args, *keywords.values()]
        known = [each for each in given if each is not UNKNOWN]
        if len(known) < len(given) and not varies(known):
            return UNKNOWN
        is_needed = purity.is_any(function, np.load, torch.load, torch.device, torch.is_tensor)
        if not is_needed and _package_of(function) in self.skipped_packages:
            return UNKNOWN
        return calls.call(self, function, args, keywords)

    def item(self, owner: Any, key: Any) -> Any:
        if owner is UNKNOWN or _gives_data(owner, key):
            return UNKNOWN
        return super().item(owner, key)

    def binary(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if _is_data(left) or _is_data(right):
            return UNKNOWN
        return super().binary(function, left, right)

    def row_by_row(
        self, function: Callable[..., Any], *values: Any, trusts_first: bool = False
    ) -> Any:
        is_lookup = getattr(function, "__name__", "") == "getitem"
        for value in values[int(is_lookup) :]:
            if value is UNKNOWN or _is_data(value.items[0] if isinstance(value, Each) else value):
                raise NoFastPath("it computes with data")
        return super().row_by_row(function, *values, trusts_first=trusts_first)


def guess(call: UserCall, semantics: Guessing) -> None:
    interpret(call, semantics, scope_type=_GuessingScope)


class _GuessingScope(Scope):
    """Goes on after a refusal, and enters the blocks that lifting would not."""

    semantics: Guessing

    def _run_statement(self, node: ast.stmt) -> Returned | None:
        self.semantics.statements += 1
        if self.semantics.statements > _MOST_STATEMENTS:
            return Returned(UNKNOWN)
        try:
            match node:
                case ast.Assert():
                    return None
                case ast.Try(body, _, orelse):
                    return self.run(body) or self.run(orelse)
                case ast.While(ast.Constant(True), body):  # a loop that tries again after an error
                    return self.run(body)
                case ast.With(items, body):
                    for item in items:
                        manager = self._value(item.context_expr)
                        if item.optional_vars is not None:
                            self._assign(item.optional_vars, manager)
                    return self.run(body)
            return super()._run_statement(node)
        except Exception:
            for each in ast.walk(node):
                if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                    self.variables[each.id] = UNKNOWN
            return None

    def _value(self, node: ast.expr) -> Any:
        try:
            return super()._value(node)
        except Exception:
            return UNKNOWN

    def _attribute(self, node: ast.Attribute) -> Any:
        """The arguments of an unknown method may still read files."""
        try:
            return super()._attribute(node)
        except Exception:
            return UNKNOWN

    def _apply(self, function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        return self.semantics.call(function, args, keywords)


def _package_of(function: Any) -> str:
    is_named = isinstance(function, type | types.FunctionType | types.BuiltinFunctionType)
    return package_of((function if is_named else type(function)).__module__ or "")


def _is_data(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.numel() > _MOST_NUMBERS
    is_large = type(value) is np.ndarray and value.size > _MOST_NUMBERS
    return is_large or isinstance(value, np.memmap)


def _gives_data(owner: Any, key: Any) -> bool:
    """Whether `owner[key]` may be more than a few cells of an array, or would read a file."""
    if not _is_data(owner):
        return False
    first = key[0] if type(key) is tuple and key else key
    is_row = not isinstance(owner, np.memmap) and isinstance(first, int | np.integer | Varying)
    return not is_row or _is_data(owner[:1])
