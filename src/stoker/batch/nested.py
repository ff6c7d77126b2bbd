"""Walks samples and batches, whose values lie in nested mappings, lists and tuples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


def children(container: Any) -> Iterable[Any]:
    """Return the values of a mapping, or the items of a sequence."""
    items: Iterable[Any] = container.values() if isinstance(container, Mapping) else container
    return items


def leaves(value: Any) -> Iterator[Any]:
    """Yield what is in a value at any depth, but for the mappings, lists and tuples themselves."""
    if isinstance(value, list | tuple | Mapping):
        for child in children(value):
            yield from leaves(child)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild plain dicts, lists and tuples, with `function` applied to everything else in them."""
    kind = type(value)
    if kind is dict:
        return {key: map_leaves(function, child) for key, child in value.items()}
    if kind is list or kind is tuple:
        return kind([map_leaves(function, child) for child in value])
    return function(value)
