"""Keeps a trial call of the user's Dataset from leaving a handle on it.

A Dataset opens its files at the first call so that each worker has handles of its own. Forked
workers would share one that a trial had left, with its position, and spawned ones cannot get it.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from stoker.usercode.libraries import is_library

_LARGEST = 4096  # items of a container that may be a reader's state. A longer one is data.
_LARGEST_BUFFER = 1 << 24  # the same for the bytes of an array
_DEEPEST = 8
_PLAIN = (type(None), int, float, str, bytes, bytearray, np.generic, np.ndarray, torch.Tensor)


@contextmanager
def leaving_no_handle(dataset: Any) -> Iterator[None]:
    """If the block leaves a new handle on a Dataset, put all of its state back.

    Half would not do: a row number that says where a file stands must go with that file.
    """
    before = _State(dataset)
    undoing = list(filter(None, map(_how_to_restore, before.parts.values())))
    try:
        yield
    finally:
        if _State(dataset).handles.keys() - before.handles.keys():
            for undo in undoing:
                undo()


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Return those of a Dataset, or of an object of the user's own class."""
    is_users = isinstance(value, Dataset) or not is_library(type(value).__module__)
    return getattr(value, "__dict__", None) if is_users and not callable(value) else None


class _State:
    """All `parts` of an object by their ids. `handles` are those that are not plain data."""

    def __init__(self, owner: Any) -> None:
        self.parts: dict[int, Any] = {}
        self.handles: dict[int, Any] = {}
        self._add(getattr(owner, "__dict__", None), _DEEPEST)

    def _add(self, value: Any, depth: int) -> None:
        value = value if isinstance(value, dict | list) else attributes_of(value) or value
        is_container = isinstance(value, dict | list | tuple | set)
        if id(value) in self.parts or (is_container and (len(value) > _LARGEST or not depth)):
            return
        self.parts[id(value)] = value
        for each in (value.values() if isinstance(value, dict) else value) if is_container else ():
            self._add(each, depth - 1)
        if not is_container and not isinstance(value, _PLAIN):
            self.handles[id(value)] = value


def _how_to_restore(part: Any) -> Callable[[], object] | None:
    if isinstance(part, dict | set):
        return partial(_refill, part, part.copy())
    if isinstance(part, list | bytearray) and len(part) <= _LARGEST_BUFFER:
        return partial(part.__setitem__, slice(None), part.copy())
    if type(part) is np.ndarray and part.flags.writeable and part.nbytes <= _LARGEST_BUFFER:
        return partial(np.copyto, part, part.copy())
    if isinstance(part, io.IOBase):
        with suppress(OSError, ValueError):
            return partial(part.seek, part.tell())
    return None


def _refill(container: Any, items: Any) -> None:
    container.clear()
    container.update(items)
