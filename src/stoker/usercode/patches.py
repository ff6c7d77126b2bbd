"""Finds out whether an object of torchvision or timm still runs the code that they ship.

A kernel stands in for a class by its name, and would not follow a patch. So every name that the
class's methods use is looked up as Python would, and must lead to a function of the libraries' own.
"""

import inspect
import linecache
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker.usercode.reach import names_in

_FOLLOWED = ("torchvision", "timm")
_TRUSTED = {*_FOLLOWED, "torch", "PIL", "numpy", *sys.stdlib_module_names}
_ENTRIES = ("__call__", "forward", "__getitem__", "__getitems__", "__len__")
_V2_UTILS = "torchvision.transforms.v2.functional._utils"


@dataclass
class _Reach:
    """The names that a class or function leads to, and what each stood for at the time."""

    classes: tuple[type, ...]
    is_patched: bool = False
    members: set[str] = field(default_factory=set)
    lookups: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = field(default_factory=dict)
    functions: set[types.FunctionType] = field(default_factory=set)

    @staticmethod
    def of(start: type | types.FunctionType) -> "_Reach":
        if not isinstance(start, type):
            (reach := _Reach(())).follow_function(start)
            return reach
        reach = _Reach(start.__mro__[:-1])
        for name in _ENTRIES:
            reach.follow_member(name)
        return reach

    def is_current(self) -> bool:
        return all(space.get(name) is value for space, name, value in self.lookups.values())

    def follow_member(self, name: str) -> None:
        """Follow it in all base classes, for the sake of `super()`."""
        if name not in self.members:
            self.members.add(name)
            for base in self.classes:
                self.follow(vars(base), name, base)

    def follow(self, space: Mapping[str, Any], name: str, owner: object) -> None:
        self.lookups[id(owner), name] = space, name, (value := space.get(name))
        value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(value, types.FunctionType):
            self.follow_function(value)
            if not isinstance(owner, type):
                self.is_patched |= _displaces(value, name, space)
            elif owner.__module__.startswith(_FOLLOWED):
                self.is_patched |= value.__qualname__ != f"{owner.__qualname__}.{name}"
        elif type(value).__module__ != "typing" and (
            callable(value) or inspect.ismethoddescriptor(value)
        ):
            self.is_patched |= not isinstance(value, type | types.BuiltinFunctionType)

    def follow_function(self, function: types.FunctionType) -> None:
        space = function.__globals__
        package = str(space.get("__name__")).partition(".")[0]  # `wraps` would fake `__module__`
        self.is_patched |= package not in _TRUSTED
        if package not in _FOLLOWED or function in self.functions:
            return
        self.functions.add(function)
        names = set(names_in(function))
        modules = [vars(each) for each in map(space.get, names) if _is_followed_module(each)]
        for name in names:
            if any(name in vars(base) for base in self.classes):
                self.follow_member(name)
            for each in (space, *modules):
                if name in each:
                    self.follow(each, name, each)
        # The functions of torchvision's v2 pass each type of input on to a kernel in a registry.
        registry = getattr(sys.modules.get(_V2_UTILS), "_KERNEL_REGISTRY", {})
        for kind, kernel in registry.get(function, {}).items():
            if kind.__module__.partition(".")[0] in _TRUSTED:
                self.follow_function(inspect.unwrap(kernel))


_reaches: dict[type | types.FunctionType, _Reach] = {}


def is_patched(item: Any) -> bool:
    """Whether a transform, dataset or function would run a hook, or code that is not its own."""
    start = item if isinstance(item, types.FunctionType) else type(item)
    if (reach := _reaches.get(start)) is None or not reach.is_current():
        reach = _reaches[start] = _Reach.of(start)
    overrides = not reach.members.isdisjoint(getattr(item, "__dict__", ()))
    return reach.is_patched or overrides or has_hooks(item)


def has_hooks(item: Any) -> bool:
    module = torch.nn.modules.module
    return isinstance(item, torch.nn.Module) and bool(
        item._forward_hooks
        or item._forward_pre_hooks
        or module._global_forward_hooks
        or module._global_forward_pre_hooks
    )


def _displaces(function: types.FunctionType, name: str, space: Mapping[str, Any]) -> bool:
    """Whether it stands for another function, as after `F.hflip = F.vflip`, and is no alias."""
    files = {function.__code__.co_filename, space.get("__file__", "")}
    lines = (line for file in files for line in linecache.getlines(file))
    return function.__name__ != name and any(line.startswith(f"def {name}(") for line in lines)


def _is_followed_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.startswith(_FOLLOWED)
