"""Looks up attributes of the user's objects as Python does, without running any of their code."""

import collections
import inspect
import types
from dataclasses import dataclass
from typing import Any

from stoker.errors import NoFastPath

_MISSING = object()
_TUPLE_FIELD = type(vars(collections.namedtuple("Pair", "first"))["first"])
_METHODS = (types.FunctionType, staticmethod, classmethod)


@dataclass(frozen=True)
class Property:
    """An attribute that `getter` computes."""

    getter: Any


@dataclass(frozen=True)
class Super:
    """What `super(defining_class, instance)` gives."""

    defining_class: type
    instance: object


def look_up(owner: Any, name: str) -> Any:
    """Return `owner.name`, or a `Property`. Any other computed attribute is refused."""
    if isinstance(owner, types.ModuleType):
        if name not in vars(owner):
            raise NoFastPath(f"it uses a module's lazy {name}")
        return vars(owner)[name]
    if isinstance(owner, Super):
        return _inherited(owner, name)
    if isinstance(owner, type):
        if _is_computed(inspect.getattr_static(owner, name)):
            raise NoFastPath(f"it uses {owner.__name__}.{name}")
        return getattr(owner, name)
    return _of_instance(owner, name)


def special_method(owner: object, name: str) -> types.MethodType:
    """Return a method such as `__len__`, which Python looks for in the class alone."""
    function = getattr(type(owner), name, None)
    if not isinstance(function, types.FunctionType):
        raise NoFastPath(f"it uses the {name} of a {type(owner).__name__}")
    return types.MethodType(function, owner)


def _of_instance(owner: object, name: str) -> Any:
    kind = type(owner)
    if isinstance(kind.__getattribute__, types.FunctionType):
        raise NoFastPath(f"{kind.__name__} has a __getattribute__")
    in_class = _first_in(kind.__mro__, name)
    if type(in_class) is property:
        return Property(in_class.fget)
    if not hasattr(type(in_class), "__set__") and kind.__dictoffset__ and name in vars(owner):
        return vars(owner)[name]
    is_slot = type(in_class) in (types.MemberDescriptorType, _TUPLE_FIELD)
    if in_class is _MISSING or (_is_computed(in_class) and not is_slot):
        raise NoFastPath(f"{kind.__name__}.{name} is missing, or computed")
    return getattr(owner, name)


def _inherited(parent: Super, name: str) -> types.MethodType:
    classes = type(parent.instance).__mro__
    found = _first_in(classes[classes.index(parent.defining_class) + 1 :], name)
    if not isinstance(found, types.FunctionType):
        raise NoFastPath(f"it uses super().{name}")
    return types.MethodType(found, parent.instance)


def _first_in(classes: tuple[type, ...], name: str) -> Any:
    for kind in classes:
        if name in vars(kind):
            return vars(kind)[name]
    return _MISSING


def _is_computed(class_attribute: object) -> bool:
    return hasattr(type(class_attribute), "__get__") and not isinstance(class_attribute, _METHODS)
