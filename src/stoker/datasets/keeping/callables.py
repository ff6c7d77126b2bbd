"""Finds the function that a call ends in, through methods, partials and torch's modules."""

import abc
import types
from functools import partial
from typing import Any

import numpy as np
import torch

from stoker.usercode.shipped import has_hooks

# The types of the libraries' classes and compiled functions, which have a `__name__`
NAMED_TYPES = {types.BuiltinFunctionType, type, np.ufunc, type(np.sum), type(torch.FloatTensor)}
NAMED_TYPES |= {abc.ABCMeta, type(torch.Tensor), type(np.random.RandomState.shuffle)}
_MODULE_CALL = torch.nn.Module.__call__, torch.nn.Module._call_impl


def unwrapped(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the function that a call ends in, and the arguments that it is bound to."""
    kind = type(function)
    if kind is types.MethodType:
        return function.__func__, (function.__self__,)
    if kind is types.FunctionType or kind in NAMED_TYPES:
        return function, ()
    if kind is partial and not function.keywords:
        inner, bound = unwrapped(function.func)
        return inner, bound + function.args
    call = special_method(kind, "__call__")
    if call is _MODULE_CALL[0]:
        is_usual = kind._call_impl is _MODULE_CALL[1] and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_usual and not _is_hooked(function):
            return unwrapped(function.forward)
    return (call, (function,)) if type(call) is types.FunctionType else (function, ())


def special_method(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def _is_hooked(module: Any) -> bool:
    attributes = vars(module)
    if "_forward_hooks" not in attributes:  # its `__init__` has not called the parent's
        return True
    others = ("_backward_hooks", "_backward_pre_hooks", "_compiled_call_impl")
    return has_hooks(module) or any(map(attributes.get, others))
