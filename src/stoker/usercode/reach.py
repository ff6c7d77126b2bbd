"""Tells the user's code from a library's, and finds the objects that a piece of code can reach."""

import gc
import heapq
import sys
import types
from collections import deque
from itertools import islice
from typing import Any

from stoker.usercode.bytecode import names_in
from stoker.usercode.libraries import is_library

# Their code keeps nothing of the user's, and no random generator but the global ones.
_FOUNDATIONS = sys.stdlib_module_names | {"numpy", "torch", "stoker"}
_ENTRY_POINTS = ("__call__", "__getitem__", "__iter__", "forward")
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
# The search must be quick, and must not make a forked worker copy the pages of a dataset.
_MOST_ITEMS, _MOST_OBJECTS = 2_000, 50_000


def reachable(*roots: Any) -> list[Any]:
    """Return the objects that `roots` lead to, without running any of them.

    It follows attributes, items, classes, closures, defaults and the globals that code names. Of a
    long container it takes the first items. Stoker's tables and loaders are not entered.
    """
    found: dict[int, Any] = {}
    # What has the fewest siblings on its way comes first, so that data cannot use up the search.
    waiting: list[tuple[int, int, Any]] = [(1, 0, roots)]
    while waiting and len(found) < _MOST_OBJECTS:
        crowd, _, item = heapq.heappop(waiting)
        parts = [part for part in _parts_of(item) if type(part) not in _ATOMS]
        for part in parts:
            if id(part) not in found:
                found[id(part)] = part
                heapq.heappush(waiting, (crowd * len(parts), len(found), part))
    return list(found.values())


def names_reached_by(*roots: Any) -> set[str]:
    """Return the names in all functions that `roots` lead to."""
    functions = (item for item in reachable(*roots) if type(item) is types.FunctionType)
    return {name for function in functions for name in names_in(function.__code__)}


def _parts_of(item: Any) -> list[Any]:
    # A proxy can fool `isinstance`, and runs code when it is asked.
    kind = type(item)
    if kind is types.FunctionType:
        held = [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
        return [*filter(None, held), *_globals_of(item)]
    if issubclass(kind, type):
        return [] if _is_foundation(item.__module__) else [*_members_of(item), *item.__bases__]
    if issubclass(kind, types.ModuleType | types.FrameType | types.CodeType):
        return []
    if str(kind.__module__).startswith("stoker."):
        return []
    for container in (dict, list, tuple, deque):
        if kind is container:
            return list(islice(item.values() if kind is dict else item, _MOST_ITEMS))
    return gc.get_referents(item)[-_MOST_ITEMS:]


def _members_of(kind: type) -> list[Any]:
    """A class's variables and methods. Of a library's methods, those that loading a row can run."""
    members = vars(kind)
    if not is_library(kind.__module__):
        return list(members.values())
    names = list(_ENTRY_POINTS)
    for name in names:
        if type(method := members.get(name)) is types.FunctionType:
            names += sorted(members.keys() & set(names_in(method.__code__)).difference(names))
    return [x for name, x in members.items() if name in names or not hasattr(type(x), "__get__")]


def _globals_of(function: types.FunctionType) -> list[Any]:
    """The globals that a function names, and what it names in the modules that it uses.

    A library's functions are followed within their own module only.
    """
    module = function.__globals__.get("__name__")
    if _is_foundation(module):
        return []
    names = dict.fromkeys(names_in(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    if is_library(module):
        return [x for x in values if not _is_definition(x) or x.__module__ == module]
    values += [sys.modules[name] for name in names if name in sys.modules]  # imports in its body
    entered = set()
    for value in values:
        if type(value) is types.ModuleType and value not in entered:
            entered.add(value)
            values += [vars(value)[name] for name in names if name in vars(value)]
    return values


def _is_definition(value: Any) -> bool:
    return issubclass(type(value), type | types.FunctionType)


def _is_foundation(module: Any) -> bool:
    return str(module).partition(".")[0] in _FOUNDATIONS
