"""Compares a few lifted rows with those of the user's own code, and learns how they lie in memory.

Equal values are not enough. `randn_like` fills a tensor in memory order, sums round by it, `view`
depends on it, and a convolution picks its algorithm by it.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker.batch import generators, nested
from stoker.datasets.equality import identical
from stoker.datasets.lifting.batches import lift
from stoker.datasets.lifting.merging import interleaved
from stoker.datasets.lifting.readers import Readers
from stoker.datasets.lifting.wrappers import Portion
from stoker.errors import NoFastPath
from stoker.runtime.notices import notice

FEW_ROWS = 3  # for a trial or a check


class DifferentValues(NoFastPath):
    """Lifting has given a wrong value, and cannot be trusted with this dataset."""


@dataclass(frozen=True)
class Check:
    """A check that has passed, which holds for batches whose traces have the same `layouts`.

    `example` is the user's batch or samples if they lie in memory unlike lifted ones, or None.
    """

    layouts: list[object]
    collates: bool
    example: Any

    def in_users_order(self, batch: Any) -> Any:
        if self.example is None:
            return batch
        if self.collates:
            return _ordered_like(batch, self.example)
        return [_ordered_like(sample, self.example[0]) for sample in batch]


def in_users_order(batch: Any, portions: list[Portion], checks: list[Check]) -> Any:
    """Lay a batch out as the user's would be. It has a check for each of its portions."""
    if len(checks) == 1 or all(check.example is None for check in checks):
        return checks[0].in_users_order(batch)
    if not checks[0].collates:
        positions = [portion.positions for portion in portions]
        pairs = zip(checks, positions, strict=True)
        samples = [check.in_users_order([batch[n] for n in chosen]) for check, chosen in pairs]
        return interleaved(samples, positions)
    if any(_strides_in(check.example) != _strides_in(checks[0].example) for check in checks):
        raise NoFastPath("the members of its ConcatDataset lay out their samples differently")
    return checks[0].in_users_order(batch)


def run_check(portion: Portion, readers: Readers, collates: bool, layouts: list[object]) -> Check:
    """Fetch a few rows in both ways, and raise `NoFastPath` unless they can be made alike."""
    dataset, rows = portion.dataset, list(islice(cycle(portion.rows), FEW_ROWS))
    few = [Portion(dataset, rows, list(range(FEW_ROWS)))]

    def as_written() -> Any:
        samples = [dataset[row] for row in rows]
        return default_collate(samples) if collates else samples

    ours, our_states = _with_random_states(lambda: lift(few, readers, collates).batch)
    theirs, their_states = _with_random_states(as_written)
    if not identical(ours, theirs) or not identical(our_states, their_states):
        notice(
            f"Reading {type(dataset).__name__} in bulk gave other values than its __getitem__ "
            "does, so it runs as it is written."
        )
        raise DifferentValues("a check has found other values than its own")
    if _writeable_in(ours) != _writeable_in(theirs):
        raise NoFastPath("its samples are read-only, and go to a collate_fn")
    check = Check(layouts, collates, None if _strides_in(ours) == _strides_in(theirs) else theirs)
    if _strides_in(check.in_users_order(ours)) != _strides_in(theirs):
        raise NoFastPath("its samples are views with gaps, and go to a collate_fn")
    return check


def _with_random_states(make: Callable[[], Any]) -> tuple[Any, Any]:
    """Return the result of `make` and the global random states after it, then restore those."""
    with generators.preserve_rng_state():
        return make(), (torch.get_rng_state(), hash(random.getstate()), np.random.get_state())


def _writeable_in(value: Any) -> list[bool]:
    return [x.flags.writeable for x in nested.leaves(value) if isinstance(x, np.ndarray)]


def _strides_in(value: Any) -> list[list[int]]:
    """Return the strides of each array in a value, but for axes of length 1, which have no say."""
    found = []
    for leaf in nested.leaves(value):
        if isinstance(leaf, np.ndarray | torch.Tensor):
            strides = leaf.strides if isinstance(leaf, np.ndarray) else leaf.stride()
            found.append([step for step, size in zip(strides, leaf.shape, strict=True) if size > 1])
    return found


def _ordered_like(value: Any, example: Any) -> Any:
    """Return a sample or batch whose arrays have their axes in the same order as the example's."""
    if type(value) is dict:
        return {key: _ordered_like(item, example[key]) for key, item in value.items()}
    if type(value) in (list, tuple) and _strides_in(example):
        return type(value)(_ordered_like(*pair) for pair in zip(value, example, strict=True))
    is_array = isinstance(value, np.ndarray | torch.Tensor)
    if not is_array or _strides_in(value) == _strides_in(example):
        return value
    if isinstance(value, np.ndarray):
        copy = np.empty_like(example, value.dtype, shape=value.shape)
        copy[...] = value
        return copy
    ordered = torch.empty_permuted(value.shape, example.dim_order(), dtype=value.dtype)
    return ordered.copy_(value).as_subclass(type(value))
