"""Finds out which epoch a sampler of the user's has been set to, whatever it does with it."""

import operator
import re
from contextlib import suppress
from typing import Any


class _Recorder:
    """Stands in for a sampler's `set_epoch`, and notes the epoch."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.epoch = sampler, _stored_epoch(sampler)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        with suppress(TypeError, IndexError):
            self.epoch = operator.index([*arguments, *keywords.values()][0])
        return type(self.sampler).set_epoch(self.sampler, *arguments, **keywords)


def watch(sampler: Any) -> None:
    """Users call `set_epoch` on the sampler itself, which may only seed a generator with it."""
    hidden = (
        hasattr(type(sampler), "set_epoch") and type(getattr(sampler, "epoch", None)) is not int
    )
    # One that saves its own state is trusted with its epoch, and may save its whole `__dict__`.
    if hidden and not hasattr(sampler, "state_dict") and hasattr(sampler, "__dict__"):
        vars(sampler).setdefault("set_epoch", _Recorder(sampler))


def epoch_of(sampler: Any) -> int | None:
    if isinstance(recorder := getattr(sampler, "set_epoch", None), _Recorder):
        return recorder.epoch
    epoch = getattr(sampler, "epoch", None)
    return epoch if type(epoch) is int else None


def _stored_epoch(sampler: Any) -> int | None:
    """From before the loader was made: an attribute such as `_epoch` that `set_epoch` uses."""
    used = getattr(getattr(type(sampler).set_epoch, "__code__", None), "co_names", ())
    names = filter(
        re.compile(r"_*((cur|curr|current)_)?epoch(_(id|idx|index|num))?").fullmatch, used
    )
    return next(
        (epoch for name in names if type(epoch := getattr(sampler, name, None)) is int), None
    )
