"""Sends values to and from worker processes so that one that cannot be pickled is an error.

A multiprocessing queue pickles on a thread of its own, which prints a failure and drops the item.
The loader would then wait for that batch for ever.
"""

import pickle
from collections import UserDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch._utils import ExceptionWrapper

from stoker.errors import DataError
from stoker.loader.jobs import Failure

_REMEDY = "Turn it into arrays, numbers or text, or pass worker_method='thread'."


@dataclass(frozen=True)
class PickleGuard:
    """Wraps a value for another process, where it unpickles as that value or as a `Failure`.

    `on_arrival` is applied to the value there.
    """

    value: Any
    on_arrival: Callable[[Any], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            data = bytes(ForkingPickler.dumps(self.value))
        except Exception as error:
            return Failure, (_unsendable_error(self.value, error),)
        return _unpickle, (data, self.on_arrival)


def check_index(index: Any) -> None:
    """Raises if a sampler's index cannot be pickled for a worker.

    It cannot travel as a `Failure`, since PyTorch hands it straight to the user's Dataset.
    """
    if type(index) is not int and (error := _pickling_error(index)):
        message = f"the sampler's {type(index).__name__} cannot be sent to a worker ({error})."
        raise DataError(f"{message} Have it yield ints or lists.")


def start_worker(init: Callable[[int], None] | None, number: int) -> None:
    """Sets up a worker process, and then calls the user's `worker_init_fn`.

    PyTorch sends an exception's class to the parent, which fails for a local class. Such an
    exception is sent as a `RuntimeError` instead.
    """
    ForkingPickler.register(ExceptionWrapper, _reduce_exception)
    if init is not None:
        init(number)


def _reduce_exception(wrapper: Any) -> tuple[Any, ...]:
    kind = (
        RuntimeError if _pickling_error(wrapper.exc_type) else wrapper.exc_type
    )  # its text has the name
    return object.__new__, (ExceptionWrapper,), vars(wrapper) | {"exc_type": kind}


def _unpickle(data: bytes, on_arrival: Callable[[Any], Any] | None) -> Any:
    try:
        value = pickle.loads(data)
    except (ConnectionError, EOFError, FileNotFoundError):
        raise  # the worker that holds a shared tensor has died, which PyTorch reports
    except Exception as error:
        message = f"a value cannot be rebuilt in another process ({type(error).__name__}: {error})."
        return Failure(DataError(f"{message} {_REMEDY}"))
    return value if on_arrival is None else on_arrival(value)


def _pickling_error(value: Any) -> Exception | None:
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


def _unsendable_error(value: Any, error: Exception) -> DataError:
    """The error that names the innermost part at fault, by the keys that lead to it."""
    keys, culprit = list[Any](), value
    with suppress(Exception):  # looking into it can fail too, as with a closed h5py group
        keys, culprit = _find_unpicklable(value, {}) or (keys, culprit)
    field = "/".join(key for key in keys if isinstance(key, str))
    location = "" if field or not keys else f" at {keys}"
    message = f"a {type(culprit).__name__}{location} cannot be sent between processes ({error})."
    return DataError(f"{message} {_REMEDY}", field=field or None)


def _find_unpicklable(value: Any, seen: dict[int, Any]) -> tuple[list[Any], Any] | None:
    """Finds the innermost part that cannot be pickled, and returns the keys to it and the part."""
    if id(value) in seen:
        return None
    seen[id(value)] = value
    parts: Any = ()
    if isinstance(value, dict | UserDict):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        parts = enumerate(value.flat)
    elif is_dataclass(value) and hasattr(value, "__dict__"):
        ours = type(value).__module__.startswith("stoker.")
        parts = ((None if ours else name, part) for name, part in vars(value).items())
    for key, part in parts:
        if found := _find_unpicklable(part, seen):
            return [key, *found[0]], found[1]
    return None if parts or not _pickling_error(value) else ([], value)
