"""Finds the part of a value that cannot be pickled, for an error that names it."""

import pickle
from collections import UserDict
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from stoker.errors import DataError

REMEDY = "Turn it into arrays, numbers or text, or pass worker_method='thread'."


def pickling_error(value: Any) -> Exception | None:
    """Returns the error of pickling a value, if any.

    A tensor is not tried, since sending one moves it to shared memory.
    """
    if isinstance(value, torch.Tensor):
        return None if value.is_leaf else ValueError("it requires a gradient")
    try:
        pickle.dumps(value)
    except Exception as error:
        return error
    return None


def unsendable_error(value: Any, error: Exception) -> DataError:
    """The error that names the innermost part at fault, by the keys that lead to it."""
    keys, culprit = list[Any](), value
    with suppress(Exception):  # looking into it can fail too, as with a closed h5py group
        keys, culprit = _find_unpicklable(value, {}) or (keys, culprit)
    field = "/".join(key for key in keys if isinstance(key, str))
    keys = [key for key in keys if key is not None]
    location = "" if field or not keys else f" at {keys}"
    message = f"a {type(culprit).__name__}{location} cannot be sent between processes ({error})."
    return DataError(f"{message} {REMEDY}", field=field or None)


def _find_unpicklable(value: Any, seen: dict[int, Any]) -> tuple[list[Any], Any] | None:
    """Finds the innermost part that cannot be pickled, and returns the keys to it and the part."""
    if id(value) in seen:
        return None
    seen[id(value)] = value
    parts: Any = ()
    if type(value).__module__.startswith("stoker."):  # its names would mean nothing to the user
        inside = value if isinstance(value, tuple) else _attributes(value).values()
        parts = [(None, part) for part in inside]
    elif isinstance(value, dict | UserDict):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        parts = enumerate(value.flat)
    else:
        parts = _attributes(value).items()
    for key, part in parts:
        if found := _find_unpicklable(part, seen):
            return [key, *found[0]], found[1]
    return None if parts or not pickling_error(value) else ([], value)


def _attributes(value: Any) -> dict[str, Any]:
    names = [each.name for each in fields(value)] if is_dataclass(value) else []
    return {name: getattr(value, name) for name in names}
