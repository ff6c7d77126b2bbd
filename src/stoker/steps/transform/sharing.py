"""Finds Python transforms that may pass something to each other from sample to sample.

Stoker runs one part on a whole batch before the next part. That would go wrong if one part noted,
say, an angle for a later part to use, so such parts must run together, a sample at a time.
"""

import dis
import functools
import os
import types
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stoker.usercode.bytecode import codes_in
from stoker.usercode.libraries import is_library

_MOST_OBJECTS = 2000  # the search stops after this many, and assumes that the part writes
_CONSTANT = (type(None), bool, int, float, complex, str, bytes, range, types.CodeType)
_STORES = (
    "STORE_ATTR",
    "STORE_GLOBAL",
    "STORE_SUBSCR",
    "STORE_SLICE",
    "DELETE_SUBSCR",
    "DELETE_ATTR",
)
_MUTATORS = frozenset(
    [
        "append",
        "appendleft",
        "extend",
        "insert",
        "add",
        "update",
        "setdefault",
        "pop",
        "popleft",
        "remove",
        "clear",
        "put",
        "setattr",
        "next",
        "send",
        "copy_",
        "fill_",
        "add_",
        "fill",
        "__setitem__",
        "__setattr__",
    ]
)
_SEEDERS = frozenset({"seed", "manual_seed", "set_rng_state", "set_state", "setstate"})


@dataclass
class Footprint:
    """The mutable objects that a part can reach, by `id`, and what its own code may do."""

    objects: set[int] = field(default_factory=set)
    writes: bool = False
    seeds: bool = False  # whether it sets a global generator, for the parts after it to follow

    def meets(self, other: "Footprint") -> bool:
        return (self.writes or other.writes) and not self.objects.isdisjoint(other.objects)


def footprint(part: Any) -> Footprint:
    """Follow a part's attributes, closures and globals, and its code unless that is a library's."""
    found, waiting, seen = Footprint(), [part], {}
    while waiting:
        item = waiting.pop()
        if isinstance(item, _CONSTANT) or id(item) in seen:
            continue
        seen[id(item)] = item  # kept alive, so that no other object gets its `id`
        if len(seen) > _MOST_OBJECTS:
            found.writes = True
            break
        waiting += _look_at(item, found)
    return found


def _look_at(item: Any, found: Footprint) -> list[Any]:
    """Note one object in `found`, and return those that it leads to."""
    if isinstance(item, types.FunctionType):
        return [] if is_library(item.__module__) else _look_at_function(item, found)
    if isinstance(item, types.MethodType | types.BuiltinMethodType):
        return [getattr(item, "__func__", None), item.__self__]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, functools.partial):
        return [item.func, *item.args, *item.keywords.values()]
    if isinstance(item, tuple | frozenset):
        return list(item)
    if isinstance(item, type | types.ModuleType):
        if is_library(item.__module__ if isinstance(item, type) else item.__name__):
            return []
        found.objects.add(id(item))
        members = [value for name, value in vars(item).items() if name != "__init__"]
        functions = [value for value in members if isinstance(value, types.FunctionType)]
        return [*members, *item.__bases__] if isinstance(item, type) else functions
    found.objects.add(id(item))
    if isinstance(item, list | set | dict):
        return list(item.values() if isinstance(item, dict) else item)
    slots = [getattr(item, name, None) for name in getattr(type(item), "__slots__", ())]
    return [type(item), *getattr(item, "__dict__", {}).values(), *slots]


def _look_at_function(function: types.FunctionType, found: Footprint) -> list[Any]:
    reached = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    free = function.__code__.co_freevars
    for code in codes_in(function.__code__):
        found.writes |= not _MUTATORS.isdisjoint(code.co_names)
        reached += [os.environ] * ("environ" in code.co_names)
        found.seeds |= not _SEEDERS.isdisjoint(code.co_names)
        for step in dis.get_instructions(code):
            found.writes |= step.opname in _STORES or (
                step.opname == "STORE_DEREF" and step.argval in free
            )
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                value = function.__globals__.get(step.argval)
                reached.append(value)
                if not callable(value) and not isinstance(value, types.ModuleType):  # a variable
                    if step.argval in function.__globals__ or step.opname == "STORE_GLOBAL":
                        found.objects.add(hash((id(function.__globals__), step.argval)))
    for cell in function.__closure__ or ():
        found.objects.add(id(cell))
        with suppress(ValueError):  # the variable has no value yet
            reached.append(cell.cell_contents)
    return [*reached, *vars(function).values()]
