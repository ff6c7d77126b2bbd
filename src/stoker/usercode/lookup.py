"""Finds the objects that the table of known calls names, in the libraries that are imported.

Calls are told by the objects themselves. A name or `__module__` would not do, since a wrapper
copies both from what it wraps, and the user may have a function of the same name.
"""

import builtins
import re
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch

from stoker.usercode.known_calls import Call
from stoker.usercode.libraries import is_well_known, module_of

_RANDOM = re.compile(r"rand.*|bernoulli|multinomial|normal|poisson")  # which no star stands for
_TORCH_FUNCTIONS = (torch, torch.fft, torch.linalg, torch.nn.functional, torch.special)


@dataclass(frozen=True)
class KnownObject:
    """A `value` that a line of the table stands for, under its `name` in its `owner`."""

    call: Call
    owner: Any
    name: str
    value: Any


def objects_of(calls: Iterable[Call]) -> Iterator[KnownObject]:
    """Yield what the lines stand for, including any function that was patched in."""
    for call in calls:
        *classes, last = call.path
        owner = _module(call)
        for name in classes:
            owner = getattr(owner, name, None)
        if owner is None:
            continue
        members = _starred(owner) if last == "*" else {last: getattr(owner, last, None)}
        for name, value in members.items():
            if value is not None:
                yield KnownObject(call, owner, name, value)


def functions_by_id(calls: Iterable[Call]) -> dict[int, KnownObject]:
    """Index the functions and classes that the lines stand for, without methods and patches."""
    found: dict[int, KnownObject] = {}
    for known in objects_of(call for call in calls if not call.is_method):
        if _is_librarys(known.value):
            found.setdefault(id(known.value), known)
    return found


def _module(call: Call) -> types.ModuleType | None:
    # NumPy imports its modules on first use, and what they share must get one name in all runs.
    if call.module.startswith("numpy."):
        return import_module(call.module)
    return sys.modules.get(call.module)


def _is_librarys(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return is_well_known(module_of(value))
    kind = value if isinstance(value, type) else type(value)
    return is_well_known(kind.__module__) or kind.__module__.startswith("_cython")


def _starred(owner: Any) -> dict[str, Any]:
    """Return the public callables of a module or class.

    Of NumPy's and torch's, only those count that arrays can override: they read no file.
    """
    members = vars(owner)
    if owner is builtins:
        names = [name for name, value in members.items() if _is_subclass(value, BaseException)]
    elif owner is np:
        names = [
            name
            for name, value in members.items()
            if isinstance(value, np.ufunc | type(np.sum)) or _is_subclass(value, np.generic)
        ]
    elif owner in _TORCH_FUNCTIONS:
        overridable = torch.overrides.get_overridable_functions()
        ids = set(map(id, overridable[owner] + overridable[torch.functional]))
        names = sorted(name for name, value in members.items() if id(value) in ids)
    else:
        names = members.get("__all__") or [name for name in members if not name.startswith("_")]
    return {
        name: members[name]
        for name in names
        if callable(members.get(name)) and not _RANDOM.fullmatch(name)
    }


def _is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)
