"""Finds out which epoch a sampler of the user's has been set to, whatever it does with it."""

import dis
import functools
import operator
import re
from contextlib import suppress
from types import CodeType
from typing import Any

_EPOCH = re.compile(r"_*(\w+__)?((cur|curr|current)_)?epoch(_(id|idx|index|num))?")


class _Recorder:
    """Stands in for a sampler's `set_epoch`, and notes the epoch."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.epoch: int | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with suppress(TypeError, IndexError):
            self.epoch = operator.index([*arguments, *keywords.values()][0])
        return type(self.sampler).set_epoch(self.sampler, *arguments, **keywords)


def watch(sampler: Any) -> None:
    """Users call `set_epoch` on the sampler itself, which may only seed a generator with it."""
    hidden = hasattr(type(sampler), "set_epoch") and epoch_of(sampler) is None
    # One that saves its own state is trusted with its epoch, and may save its whole `__dict__`.
    if hidden and not hasattr(sampler, "state_dict") and hasattr(sampler, "__dict__"):
        vars(sampler)["set_epoch"] = _Recorder(sampler)


def epoch_of(sampler: Any) -> int | None:
    """From `epoch`, or the attribute in which `set_epoch` keeps it, or else from its calls."""
    code = getattr(getattr(type(sampler), "set_epoch", None), "__code__", None)
    for name in ["epoch", *(_epoch_attributes(code) if code else ())]:
        if type(epoch := getattr(sampler, name, None)) is int:
            return epoch
    recorder = getattr(sampler, "set_epoch", None)
    return recorder.epoch if isinstance(recorder, _Recorder) else None


@functools.cache
def _epoch_attributes(code: CodeType) -> list[str]:
    """Those that `set_epoch` assigns its bare argument to, or that have a name like `_epoch`."""
    names, loaded = list(filter(_EPOCH.fullmatch, code.co_names)), list[Any]()
    for op in dis.get_instructions(code):
        if op.opname == "STORE_ATTR" and loaded[-2:] == list(code.co_varnames[1::-1]):
            names.append(op.argval)
        fast = op.argval if isinstance(op.argval, tuple) else [op.argval]  # two at once, from 3.13
        loaded += fast if op.opname.startswith("LOAD_FAST") else [None]
    return names
