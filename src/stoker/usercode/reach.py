"""Finds the objects that a piece of code can reach, without running any of it.

This is a search, and no proof: it can miss what code looks up by a computed name. `confinement.py`
says when it has missed nothing.
"""

import gc
import heapq
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from stoker.usercode.bytecode import names_in
from stoker.usercode.libraries import is_library, is_well_known, module_of, package_of
from stoker.usercode.shipped import ENTRY_POINTS

# Their code keeps nothing of the user's, and no random generator but the global ones.
_STATELESS_PACKAGES = sys.stdlib_module_names | {"numpy", "torch", "stoker"}
# A logger leads to all others, and an abstract class to each class that it was asked about.
_NOT_ENTERED = {"stoker", "logging", "_abc"}
ATOMS = {type(None), bool, int, float, complex, str, bytes}
# The search must be quick, and must not make a forked worker copy the pages of a dataset.
MOST_ITEMS = 2_000
MOST_OBJECTS = 50_000


def reachable(*roots: Any, is_skimmed: Callable[[str], bool] = is_library) -> list[Any]:
    """Return the objects that `roots` lead to.

    It follows attributes, items, classes, closures, defaults and the globals that code names. Of a
    long container it takes the first items. Stoker's tables and loaders are not entered.
    """
    return [item for item, _ in search(roots, is_skimmed)]


def search(root: Any, is_skimmed: Callable[[str], bool]) -> Iterator[tuple[Any, list[Any]]]:
    """Yield `root` and each object that it leads to, with those that the object refers to.

    The code of a module that `is_skimmed` is followed only within that module.
    """
    seen: dict[int, Any] = {}  # holding each keeps its id from reuse
    # What has the fewest siblings on its way comes first, so that data cannot use up the search.
    waiting: list[tuple[int, int, Any]] = [(1, 0, root)]
    while waiting:
        crowd, _, item = heapq.heappop(waiting)
        referents = [each for each in _referents_of(item, is_skimmed) if type(each) not in ATOMS]
        yield item, referents
        for referent in referents if len(seen) < MOST_OBJECTS else ():
            if id(referent) not in seen:
                seen[id(referent)] = referent
                heapq.heappush(waiting, (crowd * len(referents), len(seen), referent))


def names_reached_by(*roots: Any) -> set[str]:
    """Return the names in all functions that `roots` lead to."""
    functions = [item for item in reachable(*roots) if type(item) is types.FunctionType]
    return {name for function in functions for name in names_in(function.__code__)}


def _referents_of(item: Any, is_skimmed: Callable[[str], bool]) -> list[Any]:
    # A proxy can fool `isinstance`, and runs code when it is asked.
    kind = type(item)
    if kind is types.FunctionType:
        held = [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
        return [*filter(None, held), *_globals_of(item, is_skimmed)]
    if issubclass(kind, type):
        if _is_stateless(module := str(item.__module__)):
            return []
        members = _members_in_use(item) if is_skimmed(module) else vars(item).values()
        return [*members, *item.__bases__]
    if issubclass(kind, types.ModuleType | types.FrameType | types.CodeType):
        return []
    if package_of(str(kind.__module__)) in _NOT_ENTERED:
        return []
    if "cython_function" in kind.__name__ and is_skimmed(str(item.__module__)):
        return []  # or it would lead to all the globals of its module
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(item)]
    if kind is dict:
        return list(islice(item.values(), MOST_ITEMS))
    if kind is list or kind is tuple or kind is deque:
        return list(islice(item, MOST_ITEMS))
    return gc.get_referents(item)[-MOST_ITEMS:]


def _members_in_use(kind: type) -> list[Any]:
    """A class's variables, and those of its methods that loading a row can run."""
    members = vars(kind)
    names = list(ENTRY_POINTS)
    for name in names:
        if type(method := members.get(name)) is types.FunctionType:
            names += sorted(members.keys() & set(names_in(method.__code__)).difference(names))
    return [x for name, x in members.items() if name in names or not hasattr(type(x), "__get__")]


def _globals_of(function: types.FunctionType, is_skimmed: Callable[[str], bool]) -> list[Any]:
    """The globals that a function names, and what it names in the modules that it uses."""
    module = module_of(function)
    if _is_stateless(module):
        return []
    names = [name for name in dict.fromkeys(names_in(function.__code__)) if name != "__spec__"]
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    if is_skimmed(module):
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
