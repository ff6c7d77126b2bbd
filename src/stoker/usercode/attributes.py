"""Undoes what a trial call of the user's object has stored on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Dataset

from stoker.usercode.libraries import is_library

_LARGEST = 4096  # items of a list or dict that may hold handles. A longer one is data.
_DEEPEST = 8


@contextmanager
def restoring_attributes(owner: Any) -> Iterator[None]:
    """Put back its attributes after the block, and those of the Datasets and helpers in them."""
    saved: dict[int, tuple[Any, Any]] = {}
    _save(owner, saved, _DEEPEST)
    try:
        yield
    finally:
        for container, items in saved.values():
            if isinstance(container, list):
                container[:] = items
            else:
                for key in container.keys() - items.keys():
                    del container[key]
                container.update(items)


def _save(value: Any, saved: dict[int, tuple[Any, Any]], depth: int) -> None:
    kind = type(value)
    if not isinstance(value, dict | list):
        is_users = isinstance(value, Dataset) or not is_library(kind.__module__)
        if not is_users or not hasattr(value, "__dict__") or isinstance(value, type):
            return
        value = vars(value)
    if depth and len(value) <= _LARGEST and id(value) not in saved:
        saved[id(value)] = value, value.copy()
        for each in value.values() if isinstance(value, dict) else value:
            _save(each, saved, depth - 1)
