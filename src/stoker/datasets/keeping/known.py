"""Finds the line of the table of known calls that lets a function's results be kept."""

import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.datasets import guards
from stoker.datasets.keeping.idioms import IDIOMS, Quicker
from stoker.datasets.keeping.images import STAND_INS
from stoker.errors import NoFastPath
from stoker.usercode.known_calls import CALLS, Call
from stoker.usercode.shipped import is_as_shipped, is_in_place

_LINES: dict[str, list[Call]] = defaultdict(list)
for _call in CALLS:
    if _call.keeps or _call.name in IDIOMS:
        _LINES[_call.path[-1]].append(_call)
_DATA = {np.ndarray, torch.Tensor, list, dict, str}  # whose bound methods no line names
NAMES = frozenset(_LINES)
READERS = frozenset(call.path[-1] for call in CALLS if call.keeps == "file")
# The names that may stand for a change to a file, without those that mostly stand for other things
BARRIERS = frozenset(call.path[-1] for call in CALLS if call.keeps == "barrier") - {
    *("call", "copy", "replace", "run")
}


@dataclass(frozen=True)
class Known:
    """A library's `function`. For a property, that is its getter.

    A `stand_in` takes deferred images and an `idiom` real objects. Both give the function's very
    results more quickly, or raise `NoFastPath`.
    """

    call: Call
    name: str
    function: Callable[..., Any]
    stand_in: Callable[..., Any] | None
    idiom: Callable[..., Quicker] | None


class KnownFunctions:
    """Remembers its answers. So it serves one epoch, before which a library may be patched."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[object, Known | None]] = {}  # which keeps each id in use

    def find(self, function: Any, name: str) -> Known | None:
        """`name` is one of `NAMES`, and the one that the function goes by."""
        if (found := self._found.get(id(function))) is None:
            if type(function) is types.BuiltinMethodType and type(function.__self__) in _DATA:
                return None
            found = function, _known(function, name)
            if found[1] is not None:  # any other may be new each time, and hold a row's arrays
                self._found[id(function)] = found
        return found[1]

    def is_reader(self, function: Any) -> bool:
        is_named = type(function) in (types.FunctionType, types.BuiltinFunctionType)
        known = is_named and function.__name__ in NAMES and self.find(function, function.__name__)
        return bool(known and known.call.keeps == "file")

    def member(self, kind: type, name: str) -> Known | None:
        """Return a method or property of a class."""
        return self.find(getattr(kind, name, None), name) if name in NAMES else None


def audit(names: Iterable[str]) -> None:
    """Look up all known calls of these names, after which that is quick."""
    for name in names:
        for call in _LINES[name]:
            if (owner := _owner_of(call)) is not None:
                _known(vars(owner)[name], name)


def _known(function: Any, name: str) -> Known | None:
    for call in _LINES[name]:
        owner = _owner_of(call)
        if owner is not None and vars(owner)[name] is function and is_in_place(owner, name):
            getter = function if callable(function) else function.__get__
            return Known(call, name, getter, _stand_in(call, owner), IDIOMS.get(call.name))
    return None


def _owner_of(call: Call) -> Any:
    """Return the module or class that defines a call, or None if that is not imported."""
    *classes, name = call.path
    owner: Any = sys.modules.get(call.module)
    for each in classes:
        owner = getattr(owner, each, None)
    owners = [] if owner is None else owner.__mro__ if classes else [owner]
    return next((each for each in owners if name in vars(each)), None)


def _stand_in(call: Call, owner: Any) -> Callable[..., Any] | None:
    """A stand-in would not follow a patch to anything that the function calls."""
    if (stand_in := STAND_INS.get(call.name)) is None:
        return None
    try:
        guards.check("edit images")
    except NoFastPath:
        return None
    return stand_in if is_as_shipped(owner, call.path[-1]) else None
