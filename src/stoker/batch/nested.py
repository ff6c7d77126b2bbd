"""Walks samples and batches, whose values lie in nested mappings, lists and tuples."""

import copy
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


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


def map_tensors(function: Callable[[Any], Any], batch: Any, method: str | None = None) -> Any:
    """Apply `function` to each tensor, and each object that has `method`, in a user's batch.

    Such an object knows best which of its tensors to treat: `PackedSequence` is a tuple of
    tensors, of which one must stay on the CPU. Containers keep their types, as far as they can.
    """
    if isinstance(batch, torch.Tensor):
        return function(batch)
    has_method = method is not None and callable(getattr(batch, method, None))
    if isinstance(batch, Mapping) and not (has_method and method == "pin_memory"):
        items = {key: map_tensors(function, child, method) for key, child in batch.items()}
        if not isinstance(batch, MutableMapping):
            return items
        mapping = copy.copy(batch)
        mapping.update(items)
        return function(mapping) if has_method else mapping  # a tokenizer's `to` skips nested lists
    if has_method:
        return function(batch)
    is_named_tuple = isinstance(batch, tuple) and hasattr(batch, "_fields")
    if not (type(batch) is tuple or is_named_tuple or isinstance(batch, list | UserList)):
        return batch
    mapped = [map_tensors(function, child, method) for child in batch]
    if is_named_tuple:
        return type(batch)(*mapped)
    if type(batch) in (list, tuple):
        return type(batch)(mapped)
    sequence = copy.copy(batch)
    sequence[:] = mapped
    return sequence
