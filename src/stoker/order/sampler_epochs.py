"""Finds the epoch that a user's sampler was set to, so that a checkpoint can restore it."""

import functools
import operator
import re
from contextlib import suppress
from types import CodeType
from typing import Any

from stoker.usercode.bytecode import attributes_set_to_argument

# Matches names such as `epoch`, `_current_epoch`, `epoch_idx` and the mangled `_Sampler__epoch`.
_EPOCH_NAME = re.compile(r"_*(\w+__)?((cur|curr|current)_)?epoch(_(id|idx|index|num))?")


class _EpochRecorder:
    """Wraps a sampler's `set_epoch`, and records the epoch that it is called with."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.epoch: int | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with suppress(TypeError, IndexError):
            self.epoch = operator.index([*arguments, *keywords.values()][0])
        return type(self.sampler).set_epoch(self.sampler, *arguments, **keywords)


def watch(sampler: Any) -> None:
    """Records calls of the sampler's `set_epoch`, if its epoch cannot be read from an attribute.

    Users call `set_epoch` on the sampler directly, and it may do no more than seed a generator.
    """
    epoch_is_hidden = hasattr(type(sampler), "set_epoch") and epoch_of(sampler) is None
    # One that saves its own state is trusted with its epoch, and may save its whole `__dict__`.
    if epoch_is_hidden and not hasattr(sampler, "state_dict") and hasattr(sampler, "__dict__"):
        vars(sampler)["set_epoch"] = _EpochRecorder(sampler)


def epoch_of(sampler: Any) -> int | None:
    """Returns the sampler's epoch, or None if it is unknown.

    It tries the attribute `epoch`, then the one that `set_epoch` writes, and then the last call
    that `watch` recorded.
    """
    code = getattr(getattr(type(sampler), "set_epoch", None), "__code__", None)
    for name in ["epoch", *(_epoch_attributes(code) if code else ())]:
        if type(epoch := getattr(sampler, name, None)) is int:
            return epoch
    recorder = getattr(sampler, "set_epoch", None)
    return recorder.epoch if isinstance(recorder, _EpochRecorder) else None


@functools.cache
def _epoch_attributes(code: CodeType) -> list[str]:
    """Returns the attributes in which the bytecode of `set_epoch` may store the epoch.

    They are those with a name like `_epoch`, and those that are assigned its argument unchanged.
    """
    return [*filter(_EPOCH_NAME.fullmatch, code.co_names), *attributes_set_to_argument(code)]
