"""Finds out whether a library's class or function still runs the code that the library ships.

A fast path stands in for such code, and would not follow a patch. So each name that the code uses
is looked up as Python would, and must lead to what the library put there. Functions of the same
library are followed in turn. The answer is kept for as long as all these names keep their values.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import call, is_
from typing import Any

import torch

from stoker.usercode.bytecode import codes_in, names_in, outer_loads
from stoker.usercode.libraries import is_library, is_well_known, module_of, package_of

# The methods through which a loader uses a transform, a dataset or a sampler.
ENTRY_POINTS = ("__call__", "forward", "__getitem__", "__getitems__", "__iter__", "__len__")
_V2_UTILS = "torchvision.transforms.v2.functional._utils"

Namespace = type | types.ModuleType
_Start = Namespace | types.FunctionType


def is_as_shipped(item: Any, *names: str) -> bool:
    """Whether a function, class or instance is a library's, and runs no patch and no hook.

    Of a class or an instance, the `ENTRY_POINTS` count, unless `names` gives other methods. Of a
    module, the functions in `names` do, as in `is_as_shipped(PIL.Image, "open")`.
    """
    is_instance = not isinstance(item, _Start)
    start = type(item) if is_instance else item
    audit = _audits.get((start, names))
    if audit is None or not audit.is_current():
        if not is_library(_home_of(start)):
            return False
        audit = _audits[start, names] = _Audit(start, names or ENTRY_POINTS)
    if is_instance and not audit.members.isdisjoint(getattr(item, "__dict__", ())):
        return False
    return audit.passed and not has_hooks(item)


def is_in_place(owner: Namespace, name: str) -> bool:
    """Whether the library itself put this name there. What it calls in turn is not looked at."""
    return is_library(_home_of(owner)) and _belongs(vars(owner).get(name), owner, name)


def has_hooks(item: Any) -> bool:
    """Whether it is a torch module, and calling it would run a hook."""
    module = torch.nn.modules.module
    return isinstance(item, torch.nn.Module) and bool(
        item._forward_hooks
        or item._forward_pre_hooks
        or module._global_forward_hooks
        or module._global_forward_pre_hooks
    )


class _Audit:
    """Follows the names that `start` leads to, and notes what each stood for."""

    def __init__(self, start: _Start, names: tuple[str, ...]) -> None:
        self.passed = True
        self.members: set[str] = set()  # which an instance could override
        self._bases = start.__mro__[:-1] if isinstance(start, type) else ()
        self._packages = {package_of(_home_of(start)), "torchvision"}  # which timm builds on
        self._seen: set[tuple[Namespace, str]] = set()
        self._getters: list[Callable[[str], Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._followed: set[types.FunctionType] = set()
        self._waiting: list[types.FunctionType] = []
        if isinstance(start, types.FunctionType):
            self._waiting += _functions_in(start)
        elif isinstance(start, type):
            for name in names:
                self._look_up_member(name)
        else:
            for name in names:
                self._look_up(start, name)
        while self._waiting:
            self._follow(self._waiting.pop())

    def is_current(self) -> bool:
        # This runs at each `iter()`, so the loop is left to C.
        return all(map(is_, map(call, self._getters, self._names), self._values))

    def _follow(self, function: types.FunctionType) -> None:
        module = module_of(function)
        self.passed &= is_library(module)
        if function in self._followed or package_of(module) not in self._packages:
            return
        self._followed.add(function)
        for name in names_in(function.__code__):
            if any(name in vars(base) for base in self._bases):
                self._look_up_member(name)
        for load in outer_loads(function):
            value = sys.modules.get(module) if load.scope == "global" else None
            for name in (load.name, *load.attributes):
                value = self._look_up(value, name) if isinstance(value, Namespace) else None
        self._waiting += _kernels_of(function)

    def _look_up_member(self, name: str) -> None:
        """Look it up in all base classes, for the sake of `super()`."""
        self.members.add(name)
        for base in self._bases:
            self._look_up(base, name)

    def _look_up(self, owner: Namespace, name: str) -> Any:
        value = vars(owner).get(name)
        if (owner, name) not in self._seen:
            self._seen.add((owner, name))
            self._getters.append(vars(owner).get)
            self._names.append(name)
            self._values.append(value)
            self.passed &= _belongs(value, owner, name)
            self._waiting += _functions_in(value)
        return value


_audits: dict[tuple[object, tuple[str, ...]], _Audit] = {}


def _belongs(value: Any, owner: Namespace, name: str) -> bool:
    """Whether a value can be the one that the library put under this name."""
    *wrappers, inner = _layers_of(value)
    home = _home_of(owner)
    path = f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name
    if not callable(inner):
        return True
    if isinstance(inner, type):
        return _may_use(home, inner.__module__)
    if isinstance(inner, types.BuiltinFunctionType):  # `torch.linalg.lstsq` is "linalg_lstsq"
        return inner.__name__.endswith(name.lstrip("_"))
    if not isinstance(inner, types.FunctionType):
        return _is_library_callable(inner, home) and path not in _defined_in(home)
    if (module_of(inner), inner.__code__.co_qualname) == (home, path):
        decorators = [module_of(x) for x in wrappers if isinstance(x, types.FunctionType)]
        return all(is_well_known(x) or package_of(x) == package_of(home) for x in decorators)
    if (home, package_of(module_of(inner))) == ("inspect", "torch"):  # importing torch patches it
        return True
    # An import or an alias, unless it displaces another function, as after `F.hflip = F.vflip`.
    is_renamed = inner.__name__ != name and name in _defined_in(module_of(inner))
    return _may_use(home, module_of(inner)) and not is_renamed and path not in _defined_in(home)


def _may_use(home: str, module: str) -> bool:
    """Whether a library may have taken code from this module. A patch can come from an index."""
    return is_well_known(module) if is_well_known(home) else is_library(module)


def _is_library_callable(value: Any, home: str) -> bool:
    """Of Python's own callable objects only a few count, since a mock is one too."""
    module = type(value).__module__
    if module in ("builtins", "typing", "types") or module.startswith("_cython"):
        return True
    return _may_use(home, module) and package_of(module) not in sys.stdlib_module_names


def _layers_of(value: Any) -> Iterator[Any]:
    """Yield a value, and in turn what it wraps."""
    yield value
    if isinstance(value, property):
        yield from _layers_of(value.fget)
    elif isinstance(value, staticmethod | classmethod | types.MethodType):
        yield from _layers_of(value.__func__)
    elif isinstance(value, functools.partial | functools.cached_property):
        yield from _layers_of(value.func)
    elif callable(value) and (inner := inspect.getattr_static(value, "__wrapped__", None)):
        yield from _layers_of(inner)


def _functions_in(value: Any) -> list[types.FunctionType]:
    return [layer for layer in _layers_of(value) if isinstance(layer, types.FunctionType)]


def _kernels_of(function: types.FunctionType) -> list[types.FunctionType]:
    """The functions of torchvision's v2 pass each type of input on to a kernel in a registry."""
    kernels = getattr(sys.modules.get(_V2_UTILS), "_KERNEL_REGISTRY", {}).get(function, {})
    shipped = [kernel for kind, kernel in kernels.items() if is_well_known(kind.__module__)]
    return [each for kernel in shipped for each in _functions_in(kernel)]


@functools.cache
def _defined_in(module: str) -> set[str]:
    """Return the qualified names of the functions that a module's file defines."""
    with suppress(KeyError, AttributeError, ImportError, OSError):
        loader: Any = sys.modules[module].__loader__
        return {code.co_qualname for code in codes_in(loader.get_code(module))}
    return set()


def _home_of(item: _Start) -> str:
    if isinstance(item, types.FunctionType):
        return module_of(item)
    return item.__module__ if isinstance(item, type) else item.__name__
