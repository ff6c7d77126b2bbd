"""Deferred values, and the containers that hold them.

They exist only in the local variables of rewritten functions. Wherever such a function does
anything with a variable that `sites.py` has no rule for, it calls `real` on it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

# `isinstance` would ask the user's objects for their `__class__`, which can run their code.
DEFERRED_TYPES: set[type] = set()


class Deferred:
    """Stands for an object that nothing but rewritten code has had access to."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        DEFERRED_TYPES.add(cls)

    def real(self) -> Any:
        """Return the object, which is the same one each time. The caller may change it."""
        raise NotImplementedError

    def has_method(self, name: str) -> bool:
        """Whether its class has one, which a site may then call without making it real."""
        return False

    def members(self) -> Any:
        """Return what to loop over, which may yield deferred values."""
        return self.real()

    def real_members(self) -> Any:
        """Return what to loop over, which yields real objects."""
        return self.real()


class Container(Deferred):
    """A list, tuple or dict that rewritten code has built, whose `items` may be deferred."""

    __slots__ = ("is_real", "items")

    def __init__(self, items: Any) -> None:
        self.items, self.is_real = items, False

    def real(self) -> Any:
        if not self.is_real:
            self.is_real = True
            items = self.items
            if type(items) is tuple:
                self.items = tuple(map(real, items))
            else:
                for key in items if type(items) is dict else range(len(items)):
                    items[key] = real(items[key])
        return self.items

    def has_method(self, name: str) -> bool:
        return hasattr(type(self.items), name)

    def members(self) -> Any:
        return self.items


def real(value: Any) -> Any:
    return value.real() if type(value) in DEFERRED_TYPES else value


def members(value: Any) -> Any:
    return value.members() if type(value) in DEFERRED_TYPES else value


def real_members(value: Any) -> Any:
    return value.real_members() if type(value) in DEFERRED_TYPES else value


def any_deferred(values: Iterable[Any]) -> bool:
    return not DEFERRED_TYPES.isdisjoint(map(type, values))


def held(items: Any) -> Any:
    """Return a new list, tuple or dict, as a `Container` if anything in it is deferred."""
    values = items.values() if type(items) is dict else items
    return Container(items) if any_deferred(values) else items


class Method(NamedTuple):
    """A method of a deferred value, which a site is about to call."""

    owner: Any
    name: str


def method(owner: Any, name: str) -> Any:
    if type(owner) in DEFERRED_TYPES and owner.has_method(name):
        return Method(owner, name)
    return getattr(real(owner), name)


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return arguments in plain containers, with `function` of each deferred value in them."""
    kind = type(value)
    if kind is tuple or kind is list:
        if _NESTING.isdisjoint(map(type, value)) and not any_deferred(value):
            return value
        return kind([mapped(each, function) for each in value])
    if kind is dict:
        return {key: mapped(each, function) for key, each in value.items()}
    if kind is Container:
        return mapped(value.items, function)
    return function(value) if kind in DEFERRED_TYPES else value


_NESTING = {tuple, list, dict}
