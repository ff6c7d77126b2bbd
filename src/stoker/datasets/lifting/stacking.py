"""Speeds up a `collate_fn` that calls `torch.tensor` or `torch.as_tensor` on a list of arrays.

torch converts such a list a number at a time, which takes a hundred times as long as stacking it.
So the function is compiled once more, with those calls rewritten. The copy has the user's globals,
closure, file name and line numbers, and the functions that it calls are the user's own.
"""

import ast
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.batch import transport
from stoker.batch.collation import collate
from stoker.datasets.lifting.equality import identical
from stoker.datasets.lifting.varying import numbers_in
from stoker.usercode.bytecode import names_in
from stoker.usercode.source import rewritten, source_of

_CONVERTERS = {"tensor": torch.tensor, "as_tensor": torch.as_tensor}
_PLACEHOLDER = "<prepare_call>"  # a syntax tree cannot hold a function, but compiled code can
_LEAST_NUMBERS = 1024  # for fewer, torch itself is as quick


def with_quick_stacking(collate_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function or method with its calls rewritten, or itself if it has no such calls."""
    if type(collate_fn) is types.MethodType:
        return types.MethodType(with_quick_stacking(collate_fn.__func__), collate_fn.__self__)
    if type(collate_fn) is not types.FunctionType:
        return collate_fn
    if (code := _rewritten(collate_fn)) is None:
        return collate_fn
    copy = types.FunctionType(
        code, collate_fn.__globals__, None, collate_fn.__defaults__, collate_fn.__closure__
    )
    copy.__kwdefaults__ = collate_fn.__kwdefaults__
    return copy


def _rewritten(function: types.FunctionType) -> types.CodeType | None:
    if _CONVERTERS.keys().isdisjoint(names_in(function.__code__)):
        return None
    if (source := source_of(function)) is None:
        return None
    try:
        return _without_placeholders(rewritten(source, _Rewriter))
    except (RecursionError, SystemError):  # the latter if another thread parses at the same time
        return None


class _Rewriter(ast.NodeTransformer):
    """Rewrites `torch.tensor(x)` as `prepare_call(torch.tensor, x)()`.

    The call itself is still made from the user's line, which warnings and tracebacks then name.
    """

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name), [argument], []):
                if name in _CONVERTERS and not isinstance(argument, ast.Starred):
                    node.func = ast.Call(ast.Constant(_PLACEHOLDER), [node.func, argument], [])
                    node.args = []
        return ast.fix_missing_locations(node)


def _without_placeholders(code: types.CodeType) -> types.CodeType:
    constants = list(code.co_consts)
    for number, constant in enumerate(constants):
        if isinstance(constant, types.CodeType):
            constants[number] = _without_placeholders(constant)
        elif type(constant) is str and constant == _PLACEHOLDER:
            constants[number] = prepare_call
    return code.replace(co_consts=tuple(constants))


def prepare_call(function: Callable[[Any], Any], argument: Any) -> Callable[[], Any]:
    """Return what gives `function(argument)` most quickly."""
    if type(argument) in (list, tuple) and _can_stack(function, argument):
        return functools.partial(collate, argument)
    return functools.partial(function, argument)


def _can_stack(function: Callable[[Any], Any], rows: Any) -> bool:
    if not rows or type(first := rows[0]) is not np.ndarray:
        return False
    if first.size * len(rows) < _LEAST_NUMBERS or not first.ndim or numbers_in(first) is None:
        return False
    is_torchs = type(function) is types.BuiltinFunctionType and function in _CONVERTERS.values()
    if not is_torchs or not all(_is_like(row, first) for row in rows):
        return False
    # One number shows what torch's settings, such as a default device, make of such a list.
    corner = [first[(slice(1),) * first.ndim]]
    expected = function(corner)
    return transport.is_plain(expected) and identical(collate(corner), expected)


def _is_like(row: object, first: np.ndarray[Any, Any]) -> bool:
    return type(row) is np.ndarray and row.dtype == first.dtype and row.shape == first.shape
