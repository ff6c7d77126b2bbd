"""Finds the transforms that must run together, a sample at a time.

Stoker runs one transform on a whole batch before the next. That would go wrong if one noted, say,
an angle for a later one to use: every row would get the angle of the last. So Python transforms run
apart only where `usercode/effects.py` proves that nothing can pass between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.usercode.effects import Dependencies, is_library_transform, settings_of
from stoker.usercode.reach import can_seed, reachable


@dataclass(frozen=True, eq=False)
class Behaviour:
    """What is known of one transform. `dependencies` is None unless it is known to be pure."""

    transform: Any
    dependencies: Dependencies | None
    is_fused: bool = False

    @property
    def may_draw(self) -> bool:
        return self.dependencies is None or self.dependencies.generators


def tied_among(behaviours: Sequence[Behaviour]) -> set[Behaviour]:
    """Return those that may affect each other, which are none or at least two."""
    in_python = [each for each in behaviours if not each.is_fused]
    impure = [each for each in in_python if each.dependencies is None]
    tied = set(impure)
    # Python transforms draw in PyTorch's order, unless kernels have changed all draws anyway.
    if not any(each.is_fused and each.may_draw for each in behaviours):
        tied.update(each for each in in_python if each.may_draw)
    if impure and len(behaviours) > 1:
        tied.update(each for each in in_python if each.dependencies and each.dependencies.variables)
        reached = reachable(*(each.transform for each in impure))
        if can_seed(reached):
            tied.update(each for each in behaviours if each.may_draw or not each.is_fused)
        ids = set(map(id, reached))
        tied.update(each for each in behaviours if not ids.isdisjoint(_mutable_settings(each)))
    return tied if len(tied) > 1 else set()


def _mutable_settings(behaviour: Behaviour) -> list[int]:
    """Return the ids of the objects through which other code could change a library's transform."""
    return [
        id(setting)
        for setting in settings_of(behaviour.transform)
        if is_library_transform(setting)
        or isinstance(setting, list | dict | np.ndarray | torch.Tensor)
    ]
