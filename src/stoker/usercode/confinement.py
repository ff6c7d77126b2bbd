"""Finds all that a piece of code can get hold of, where that can be known.

The search in `reach.py` follows names, and so misses what `globals()[name]` gives, for one. Its
result counts as complete only if each thing in it is on one of the allow-lists here.
"""

import inspect
import sys
import types
from collections import deque
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from stoker.usercode import bytecode, reach
from stoker.usercode.known_calls import CALLS, SEEDS
from stoker.usercode.libraries import is_trusted, is_well_known, module_of, package_of
from stoker.usercode.lookup import objects_of

# The parts of Python that lead to no variable by its name, without any leading underscore.
_PLAIN_MODULES = {
    *("abc", "argparse", "array", "base64", "bisect", "builtins", "cmath", "collections"),
    *("collections_abc", "contextlib", "copy", "csv", "ctypes", "dataclasses", "datetime"),
    *("decimal", "enum", "fractions", "functools", "genericpath", "glob", "hashlib", "heapq", "io"),
    *("itertools", "json", "logging", "math", "mmap", "multiprocessing", "nt", "ntpath", "numbers"),
    *("operator", "os", "pathlib", "pickle", "posix", "posixpath", "queue", "random", "re"),
    *("reprlib", "statistics", "string", "struct", "tempfile", "thread", "threading", "time"),
    *("types", "typing", "uuid", "warnings", "weakref", "weakrefset", "zlib"),
}
_PLAIN_BUILTINS = {call.path[0] for call in CALLS if call.module == "builtins"}
_PLAIN_BUILTINS |= {"delattr", "getattr", "hash", "id", "setattr"}
_PLAIN_SPECIAL_NAMES = {
    *("__call__", "__class__", "__dict__", "__getitem__", "__init__", "__len__", "__module__"),
    *("__name__", "__qualname__", "__repr__", "__setattr__"),
}
_SEEDING_PACKAGES = {package_of(call.module) for call in CALLS if call.effect is SEEDS}


def all_reachable(*roots: Any) -> list[Any] | None:
    """Return the objects that `roots` lead to, or None if their code may get hold of others too."""
    found = []
    for item, referents in reach.search(roots, is_trusted):
        found.append(item)
        if type(item) is types.FunctionType:
            is_confined = is_trusted(module_of(item)) or _names_all_it_uses(item)
        else:
            modules = [each for each in referents if type(each) is types.ModuleType]
            is_confined = _is_searched_whole(item) and all(map(_may_be_passed_on, modules))
        if not (is_confined and _is_plain(item)) or len(found) >= reach.MOST_OBJECTS:
            return None
    return found


def can_seed(reached: list[Any]) -> bool:
    """Whether code that has `reached` these objects can set a global generator."""
    known = [each.value for each in objects_of(call for call in CALLS if call.effect is SEEDS)]
    # Importing torch's compiler wraps `manual_seed`, and code may hold it from before or after.
    seeders = set(map(id, [*known, *map(inspect.unwrap, known), torch.default_generator]))
    # The search does not leave a library's module, but `seed_everything` calls `torch.manual_seed`.
    named = (
        bytecode.through_modules(bytecode.value_of(load, item), load.attributes)
        for item in reached
        if type(item) is types.FunctionType
        for load in bytecode.outer_loads(item)
    )
    return not seeders.isdisjoint(map(id, [*reached, *named]))


def _is_plain_module(module: str) -> bool:
    """Stoker is not: its tables and loaders hold transforms, and the search does not enter them."""
    package = package_of(module)
    if package in sys.stdlib_module_names and is_well_known(module):
        return package.lstrip("_") in _PLAIN_MODULES
    return package != "stoker"


def _is_plain(item: Any) -> bool:
    """Whether calling it, or its methods, gives only what the search can follow."""
    kind = type(item)
    if kind is types.FunctionType:
        return _is_plain_module(module_of(item)) and item is not get_worker_info
    if kind is types.BuiltinFunctionType and item.__module__ == "builtins":
        return item.__name__ in _PLAIN_BUILTINS
    is_definition = kind is types.BuiltinFunctionType or issubclass(kind, type)
    return _is_plain_module(str((item if is_definition else kind).__module__))


def _names_all_it_uses(function: types.FunctionType) -> bool:
    code = function.__code__
    attributes = {name for load in bytecode.loads_in(code) for name in load.attributes}
    if any(name.startswith("__") for name in attributes - _PLAIN_SPECIAL_NAMES):
        return False
    if not all(is_trusted(name) and _is_plain_module(name) for name in bytecode.imports_in(code)):
        return False
    for load in bytecode.outer_loads(function):
        value = bytecode.value_of(load, function)
        for name in load.attributes:
            if type(value) is not types.ModuleType or name not in vars(value):
                break
            if not _is_plain_module(value.__name__):
                return False
            value = vars(value)[name]
        if not (_may_be_passed_on(value) if type(value) is types.ModuleType else _is_plain(value)):
            return False
    return True


def _may_be_passed_on(module: types.ModuleType) -> bool:
    """Whether it does no harm that any member may be taken from it, as by `getattr`."""
    name = module.__name__
    has_seeders = name in _SEEDING_PACKAGES or name.endswith(".random")
    return is_trusted(name) and _is_plain_module(name) and not has_seeders and name != "builtins"


def _is_searched_whole(item: Any) -> bool:
    """The search takes only some items of a long container, and none of an array of objects."""
    kind = type(item)
    if issubclass(kind, np.ndarray) and item.dtype.hasobject:
        items = item.flat
    elif issubclass(kind, dict) and dict.__len__(item) > reach.MOST_ITEMS:
        items = dict.values(item)
    elif kind in (list, tuple, set, frozenset, deque) and len(item) > reach.MOST_ITEMS:
        items = item
    else:
        return kind is not types.FrameType
    return reach.ATOMS.issuperset(map(type, items))
