"""Finds the objects that a piece of code can reach, without running any of it.

This is a search, and no proof: it can miss what code looks up by a computed name.
"""

import gc
import heapq
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch

from stoker.usercode.bytecode import names_in, outer_loads, through_modules, value_of
from stoker.usercode.known_calls import CALLS, SEEDS
from stoker.usercode.libraries import is_library, is_well_known, module_of, package_of
from stoker.usercode.lookup import objects_of
from stoker.usercode.shipped import ENTRY_POINTS

# Their code keeps nothing of the user's, and no random generator but the global ones.
_STATELESS_PACKAGES = sys.stdlib_module_names | {"numpy", "torch", "stoker"}
_ATOMS = {type(None), bool, int, float, complex, str, bytes}
# The search must be quick, and must not make a forked worker copy the pages of a dataset.
_MOST_ITEMS = 2_000
_MOST_OBJECTS = 50_000


def reachable(*roots: Any) -> list[Any]:
    """Return the objects that `roots` lead to.

    It follows attributes, items, classes, closures, defaults and the globals that code names. Of a
    long container it takes the first items. Stoker's tables and loaders are not entered.
    """
    found: dict[int, Any] = {}
    # What has the fewest siblings on its way comes first, so that data cannot use up the search.
    waiting: list[tuple[int, int, Any]] = [(1, 0, roots)]
    while waiting and len(found) < _MOST_OBJECTS:
        crowd, _, item = heapq.heappop(waiting)
        referents = [each for each in _referents_of(item) if type(each) not in _ATOMS]
        for referent in referents:
            if id(referent) not in found:
                found[id(referent)] = referent
                heapq.heappush(waiting, (crowd * len(referents), len(found), referent))
    return list(found.values())


def names_reached_by(*roots: Any) -> set[str]:
    """Return the names in all functions that `roots` lead to."""
    functions = _functions_among(reachable(*roots))
    return {name for function in functions for name in names_in(function.__code__)}


def can_seed(reached: list[Any]) -> bool:
    """Whether code that has `reached` these objects can set a global generator."""
    known = [each.value for each in objects_of(call for call in CALLS if call.effect is SEEDS)]
    # Importing torch's compiler wraps `manual_seed`, and code may hold it from before or after.
    seeders = set(map(id, [*known, *map(inspect.unwrap, known), torch.default_generator]))
    # The search does not leave a library's module, but `seed_everything` calls `torch.manual_seed`.
    named = (
        through_modules(value_of(load, function), load.attributes)
        for function in _functions_among(reached)
        for load in outer_loads(function)
    )
    return not seeders.isdisjoint(map(id, [*reached, *named]))


def _functions_among(items: Iterable[Any]) -> list[types.FunctionType]:
    return [item for item in items if type(item) is types.FunctionType]


def _referents_of(item: Any) -> list[Any]:
    # A proxy can fool `isinstance`, and runs code when it is asked.
    kind = type(item)
    if kind is types.FunctionType:
        held = [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
        return [*filter(None, held), *_globals_of(item)]
    if issubclass(kind, type):
        return [] if _is_stateless(str(item.__module__)) else [*_members_of(item), *item.__bases__]
    if issubclass(kind, types.ModuleType | types.FrameType | types.CodeType):
        return []
    if str(kind.__module__).startswith("stoker."):
        return []
    if kind is dict:
        return list(islice(item.values(), _MOST_ITEMS))
    if kind is list or kind is tuple or kind is deque:
        return list(islice(item, _MOST_ITEMS))
    return gc.get_referents(item)[-_MOST_ITEMS:]


def _members_of(kind: type) -> list[Any]:
    """A class's variables and methods. Of a library's methods, those that loading a row can run."""
    members = vars(kind)
    if not is_library(str(kind.__module__)):
        return list(members.values())
    names = list(ENTRY_POINTS)
    for name in names:
        if type(method := members.get(name)) is types.FunctionType:
            names += sorted(members.keys() & set(names_in(method.__code__)).difference(names))
    return [x for name, x in members.items() if name in names or not hasattr(type(x), "__get__")]


def _globals_of(function: types.FunctionType) -> list[Any]:
    """The globals that a function names, and what it names in the modules that it uses.

    A library's functions are followed within their own module only.
    """
    module = module_of(function)
    if _is_stateless(module):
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


def _is_stateless(module: str) -> bool:
    return package_of(module) in _STATELESS_PACKAGES and is_well_known(module)
