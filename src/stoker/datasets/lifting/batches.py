"""Lifts one batch, and turns the sample that holds all rows into what the loader needs."""

from contextlib import ExitStack
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array, ints
from stoker.batch.collation import collate
from stoker.batch.nested import leaves
from stoker.datasets.lifting.images.lifted import draw_together
from stoker.datasets.lifting.interpreter import interpret
from stoker.datasets.lifting.merging import interleaved, merged
from stoker.datasets.lifting.purity import are_inert
from stoker.datasets.lifting.readers import Readers
from stoker.datasets.lifting.semantics import Semantics, UserCall
from stoker.datasets.lifting.trace import Trace
from stoker.datasets.lifting.varying import (
    Each,
    Stack,
    copied,
    is_immutable,
    resolved,
    rows_of,
    values_in,
    varies,
)
from stoker.datasets.lifting.wrappers import Portion
from stoker.errors import NoFastPath


@dataclass(frozen=True)
class Lifted:
    """A collated batch or a list of samples, and the steps that made each portion of it."""

    batch: Any
    traces: list[Trace]


def lift(portions: list[Portion], readers: Readers, collates: bool) -> Lifted:
    """Run each dataset's `__getitem__` once for all of its rows.

    Any exception means that the batch is refused. It leaves no mark but on torch's generator.
    """
    readers.require("make tensors")
    positions = [portion.positions for portion in portions]
    with raising_for_warnings(), ExitStack() as stack:
        steps, samples = [], []
        for portion in portions:
            among = ints(portion.positions) if len(portions) > 1 else None
            steps.append(stack.enter_context(Semantics(len(portion.rows), readers, among)))
            samples.append(interpret(call_for(portion), steps[-1]))
            if not steps[-1].trace.in_bulk:
                raise NoFastPath("nothing in it can be done in bulk")
        draw_together([semantics.images.batch for semantics in steps])
        if collates:
            readers.require("collate")
            sample = merged(samples, positions) if len(portions) > 1 else samples[0]
            batch = _collated(sample, sum(map(len, positions)), [])
        else:
            batch = interleaved(list(map(_samples, samples, map(len, positions))), positions)
        for semantics in steps:
            semantics.images.finish()
    return Lifted(batch, [semantics.trace for semantics in steps])


def raising_for_warnings() -> np.errstate:
    """What NumPy would warn of refuses the batch, so that the user's own line gives the warning."""
    errors: Any = {name: "raise" for name, action in np.geterr().items() if action != "ignore"}
    return np.errstate(**errors)


def call_for(portion: Portion) -> UserCall:
    """Return the call of `__getitem__` whose index stands for all rows."""
    index_types = set(map(type, portion.rows))
    if index_types != {int} and index_types != {np.int64}:
        raise NoFastPath("its indices are not ints")
    index = Stack(ints(portion.rows), "int" if index_types == {int} else "numpy")
    return UserCall(type(portion.dataset).__getitem__, [portion.dataset, index])


def _collated(value: Any, count: int, taken: list[Array], sequence: type = list) -> Any:
    """Return what `default_collate` makes of the rows, when it is given them as a `sequence`.

    `taken` collects the arrays in the result, since no two of its tensors may share memory.
    """
    value = resolved(value)
    if isinstance(value, Each) and set(map(type, value.items)) == {int}:
        value = Stack(ints(value.items), "int")
    if isinstance(value, Stack):
        array = value.array
        if not array.flags.c_contiguous or any(np.may_share_memory(array, each) for each in taken):
            array = copied(array, array.dtype)
        taken.append(array)
        # NumPy gives a new axis the stride 0, by which torch would take it for another layout.
        return torch.from_numpy(array.ravel().reshape(array.shape) if 0 in array.strides else array)
    if type(value) is dict and varies(value):
        return {key: _collated(item, count, taken) for key, item in value.items()}
    if type(value) in (tuple, list) and varies(value):
        return [_collated(item, count, taken, tuple) for item in value]
    rows = list(rows_of(value, count))
    # The user may have registered a function for their class, which a trial must not call.
    if not are_inert(rows) and not are_inert(list(leaves(rows))):
        raise NoFastPath("its samples hold objects that PyTorch may collate by the user's code")
    return collate(sequence(rows))


def _samples(sample: Any, count: int) -> list[Any]:
    """Return the separate samples for a user's `collate_fn`.

    It may change them in place, so they must share just what the user's own samples would.
    """
    mutable = [value for value in values_in(sample) if not is_immutable(value)]
    for value in mutable:
        if not varies(value) or (isinstance(value, Each | Stack) and value.is_copy):
            raise NoFastPath(
                "its samples share memory with the dataset or each other, and go to a collate_fn"
            )
    if any(_overlap(*pair) for pair in combinations(mutable, 2)):
        raise NoFastPath("the values in a sample share memory, and go to a collate_fn")
    return list(rows_of(sample, count))


def _overlap(first: object, second: object) -> bool:
    if isinstance(first, Stack) and isinstance(second, Stack):
        return np.may_share_memory(first.array, second.array)
    return first is second
