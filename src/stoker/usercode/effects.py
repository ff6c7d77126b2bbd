"""Proves that a function leaves nothing behind from one call to the next.

The proof is by allow-lists. All that the function can get hold of must be plain data, a known call
or more code that passes, and it may assign no attribute and no outer variable. It may change things
in place only if it can reach no mutable data, for then those are its arguments or its own work.
"""

import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.usercode import bytecode
from stoker.usercode.bytecode import MISSING, Load
from stoker.usercode.known_calls import CALLS, DRAWS, PURE, READS, UNKNOWN, WRITES, Effect
from stoker.usercode.libraries import is_well_known
from stoker.usercode.lookup import KnownObject, functions_by_id, objects_of
from stoker.usercode.shipped import has_hooks, is_as_shipped

_CONSTANTS = {types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range}
_CONSTANTS |= {slice, torch.dtype, torch.device, torch.Size}
_CONTAINERS = {tuple, frozenset, list, set, dict}
_FUNCTIONS = {types.FunctionType, types.MethodType, types.BuiltinMethodType}
_ARRAYS = {np.ndarray, torch.Tensor}
_DATA_ATTRIBUTES = {"shape", "ndim", "dtype", "device", "T", "width", "height", "mode"}

_HARMLESS_OPERATIONS = re.compile(
    r"(LOAD|BUILD|POP|JUMP|CALL|BINARY|UNARY|UNPACK|FORMAT|RETURN|GET|MAKE|COPY|END|LIST|SET)\w*"
    r"|(STORE|DELETE)_(FAST\w*|DEREF)|(COMPARE|CONTAINS|IS)_OP|RESUME|NOP|NOT_TAKEN|PUSH_NULL"
    r"|PRECALL|KW_NAMES|SWAP|TO_BOOL|FOR_ITER|YIELD_VALUE|MAP_ADD|CONVERT_VALUE|RAISE_VARARGS"
    r"|RERAISE"
)
# `f(**options)` may pass one of the keywords.
_WRITING_OPERATIONS = {"IN_PLACE_OP", "STORE_SUBSCR", "STORE_SLICE", "DICT_MERGE"}
_WRITING_KEYWORDS = {"out", "inplace", "in_place"}

_TRANSFORM_MODULES = ("torchvision.transforms.", "timm.data.")
_NEVER_DRAW = {"Compose", "Lambda", "Sequential", "ModuleList", "ToTensor", "Normalize"}


@dataclass(frozen=True)
class Dependencies:
    """What the result of a pure function may depend on, besides its arguments."""

    variables: bool  # globals, closures, attributes or files, which other code may change
    generators: bool  # the global ones


def prove_pure(function: Any) -> Dependencies | None:
    """Return what a callable depends on, or None if it may change anything but its arguments."""
    proof = _Proof()
    try:
        proof.call(function)
    except _Unproved:
        return None
    if proof.writes and proof.reaches_mutable_data:
        return None
    return Dependencies(proof.reads_variables or proof.reaches_mutable_data, proof.draws)


def is_library_transform(value: Any) -> bool:
    """Whether it is a transform of torchvision or timm, or one of torch's containers for them."""
    is_transform = type(value).__module__.startswith(_TRANSFORM_MODULES) and callable(value)
    return is_transform or type(value) in (torch.nn.Sequential, torch.nn.ModuleList)


def settings_of(value: Any) -> list[Any]:
    """Return a library's transform, and the transforms, containers and values that it holds."""
    if type(value) in _CONTAINERS:
        held = value.values() if type(value) is dict else value
    else:
        held = vars(value).values() if is_library_transform(value) else ()
    return [value, *(setting for each in held for setting in settings_of(each))]


class _Unproved(Exception):
    pass


class _Proof:
    """Goes through all that a function uses, and raises `_Unproved` at anything unknown."""

    def __init__(self) -> None:
        self.reads_variables = False
        self.reaches_mutable_data = False
        self.writes = False
        self.draws = False
        self._known = _known_functions(tuple(module in sys.modules for module in _MODULES))
        self._seen: dict[Hashable, object] = {}  # holding each keeps its id from reuse

    def use(self, value: Any) -> None:
        """Check a value that the code can get hold of."""
        kind = type(value)
        if _is_constant(value) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if kind in _CONTAINERS:
            self.reaches_mutable_data |= kind not in (tuple, frozenset)
            for item in (*value, *value.values()) if kind is dict else value:
                self.use(item)
        elif kind in _ARRAYS and value.dtype != object:
            self.reaches_mutable_data = True
        else:
            # Any other object has attributes, which may be lists.
            is_plain = kind in _FUNCTIONS and not getattr(value, "__dict__", None)
            self.reaches_mutable_data |= not is_plain and id(value) not in self._known
            self.call(value)

    def call(self, value: Any) -> None:
        """Check all that calling a value runs."""
        kind = type(value)
        if known := self._known.get(id(value)):
            self._note(known.call.effect)
            self.draws |= isinstance(value, type) and known.call.module.startswith("torchvision")
        elif kind is functools.partial:
            self.writes |= not _WRITING_KEYWORDS.isdisjoint(value.keywords)
            self.use((value.func, *value.args, *value.keywords.values()))
        elif kind is types.FunctionType:
            self._call_function(value, MISSING)
        elif kind is types.MethodType and type(value.__func__) is types.FunctionType:
            self._call_function(value.__func__, value.__self__)
        elif kind is types.BuiltinMethodType and _is_data(value.__self__):  # as in `names.index`
            self._use_attributes(value.__self__, (value.__name__,))
        elif is_library_transform(value):
            self._call_library_transform(value)
        else:
            self._call_object(value)

    def _note(self, effect: Effect) -> None:
        if effect not in (PURE, WRITES, READS, DRAWS):
            raise _Unproved
        self.writes |= effect is WRITES
        self.reaches_mutable_data |= effect is READS  # a file can be mapped for writing
        self.draws |= effect is DRAWS

    def _call_library_transform(self, transform: Any) -> None:
        """As shipped, it keeps nothing. It may hold code of the user's."""
        for setting in settings_of(transform):
            if is_library_transform(setting):
                if not is_as_shipped(setting):
                    raise _Unproved
                self.writes |= bool(getattr(setting, "inplace", False))
                self.draws |= type(setting).__name__ not in _NEVER_DRAW
            elif callable(setting):
                self.call(setting)

    def _call_object(self, value: Any) -> None:
        self.reads_variables = True
        method = _attribute(type(value), "__call__")
        if method is torch.nn.Module.__call__ and not has_hooks(value):
            self._use_attributes(value, ("forward",))
        elif type(method) is types.FunctionType and not _has_hidden_methods(type(value)):
            self._call_function(method, value)
        else:
            raise _Unproved

    def _call_function(self, function: types.FunctionType, owner: Any) -> None:
        """A method has an `owner`, which its first argument stands for."""
        if (id(function), id(owner)) in self._seen:
            return
        self._seen[id(function), id(owner)] = function, owner
        code = function.__code__
        operations = bytecode.operations_in(code)
        others = operations - _WRITING_OPERATIONS
        is_harmless = all(map(_HARMLESS_OPERATIONS.fullmatch, others))
        if not is_harmless or bytecode.assigns_outer_variables(code):
            raise _Unproved
        self.writes |= others != operations
        self.writes |= not _WRITING_KEYWORDS.isdisjoint(bytecode.keywords_in(code))
        self.use((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        if owner is not MISSING and not code.co_argcount:
            raise _Unproved  # it finds its object among `*args`
        for load in bytecode.loads_in(code):
            if load.scope in ("global", "closure"):
                self._use_variable(load, function)
            elif owner is not MISSING and load.name == code.co_varnames[0]:
                self.reads_variables = True
                self._use_attributes(owner, load.attributes)
            else:
                self._use_members(load.attributes)

    def _use_variable(self, load: Load, function: types.FunctionType) -> None:
        value = bytecode.value_of(load, function)
        found = self._use_attributes(value, load.attributes)
        is_builtin = load.scope == "global" and load.name not in function.__globals__
        is_library = type(value) is types.ModuleType and is_well_known(value.__name__)
        is_fixed = id(found) in self._known or isinstance(found, torch.dtype | enum.Enum)
        self.reads_variables |= not (is_builtin or (is_library and is_fixed))

    def _use_attributes(self, value: Any, names: tuple[str, ...]) -> Any:
        """Follow attributes through modules and objects, and return the value at the end."""
        if not names or _is_data(value):
            self.use(value)
            self._use_members(names)
            return value
        found = _attribute(value, names[0])
        if type(found) is staticmethod:
            found = found.__func__
        elif type(found) is types.FunctionType and found is _attribute(type(value), names[0]):
            found = types.MethodType(found, value)
        return self._use_attributes(found, names[1:])

    def _use_members(self, names: tuple[str, ...]) -> None:
        """Check attributes of data. Its type is not known, so all that have the name count."""
        for name in set(names) - _DATA_ATTRIBUTES:
            for effect in _method_effects().get(name, [UNKNOWN]):
                self._note(effect)


_MODULES = sorted({call.module for call in CALLS})


@functools.lru_cache(1)
def _known_functions(_imported: tuple[bool, ...]) -> dict[int, KnownObject]:
    """The argument has the index made again when another library has been imported."""
    return functions_by_id(CALLS)


@functools.cache
def _method_effects() -> dict[str, list[Effect]]:
    methods = [call for call in CALLS if call.is_method and call.effect is not UNKNOWN]
    starred = objects_of(call for call in methods if call.path[-1] == "*")
    effects = {known.name: [known.call.effect] for known in starred}
    for call in methods:
        effects.setdefault(call.path[-1], []).append(call.effect)
    return effects


def _is_constant(value: Any) -> bool:
    kind = type(value)
    is_member = issubclass(kind, enum.Enum) and is_well_known(kind.__module__)
    return kind in _CONSTANTS or is_member or issubclass(kind, np.number | np.bool_ | np.dtype)


def _is_data(value: Any) -> bool:
    """None is left out, which torch's compiled functions have for their `__self__`."""
    return value is not None and (_is_constant(value) or type(value) in _CONTAINERS | _ARRAYS)


def _attribute(owner: Any, name: str) -> Any:
    """Get an attribute without running any code. A property is returned as it is."""
    if isinstance(type(owner).__getattribute__, types.FunctionType):
        raise _Unproved
    if isinstance(owner, enum.EnumType):
        return owner.__members__.get(name, MISSING)
    if isinstance(owner, torch.nn.Module):
        for members in (owner._modules, owner._buffers):
            if name in members:
                return members[name]
    return inspect.getattr_static(owner, name, MISSING)


def _has_hidden_methods(kind: type) -> bool:
    """Whether code that holds such an object could run a method unnoticed, as by indexing it."""
    harmless = ("__init__", "__post_init__", "__call__", "__repr__", "__eq__", "__hash__")
    return any(
        (name.startswith("__") and name not in harmless) or name in _method_effects()
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is types.FunctionType
    )
