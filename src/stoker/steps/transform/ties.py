"""Finds the transforms that must run together, a sample at a time.

Stoker runs one transform on a whole batch before the next. That would go wrong if one noted, say,
an angle for a later one to use: every row would get the angle of the last. So Python transforms run
apart only where `usercode/effects.py` proves that nothing can pass between them. A known
transform joins them unless `usercode/confinement.py` shows that they cannot get hold of it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.batch import transport
from stoker.batch.tensors import from_tensor
from stoker.usercode.confinement import all_reachable, can_seed
from stoker.usercode.effects import Dependencies, is_library_transform, settings_of


@dataclass(frozen=True, eq=False)
class Behaviour:
    """What is known of one transform. `dependencies` is None unless it is known to be pure."""

    transform: Any
    dependencies: Dependencies | None
    is_fused: bool = False

    @property
    def may_draw(self) -> bool:
        return self.dependencies is None or self.dependencies.generators


def tied_among(behaviours: Sequence[Behaviour], containers: Iterable[Any]) -> set[Behaviour]:
    """Return those that may affect each other, which are none or at least two.

    Code that holds one of their `containers` may put anything in the place of any of them.
    """
    in_python = [each for each in behaviours if not each.is_fused]
    impure = [each for each in in_python if each.dependencies is None]
    tied = set(impure)
    # Python transforms draw in PyTorch's order, unless kernels have changed all draws anyway.
    if not any(each.is_fused and each.may_draw for each in behaviours):
        tied.update(each for each in in_python if each.may_draw)
    if impure and len(behaviours) > 1:
        tied.update(each for each in in_python if each.dependencies and each.dependencies.variables)
        reached = all_reachable(*(each.transform for each in impure))
        ids = set(map(id, reached or ()))
        if reached is None or not ids.isdisjoint(map(id, containers)):
            return set(behaviours)
        if can_seed(reached):
            tied.update(each for each in behaviours if each.may_draw or not each.is_fused)
        arrays = _arrays_among(reached)
        tied.update(each for each in behaviours if _can_be_steered(each.transform, ids, arrays))
        tied.update(_overwriting(behaviours))
    return tied if len(tied) > 1 else set()


def _overwriting(behaviours: Sequence[Behaviour]) -> Iterator[Behaviour]:
    """Yield those that work in place on a tensor that an impure transform may have kept."""
    may_be_kept = False
    for each in behaviours:
        transforms = filter(is_library_transform, settings_of(each.transform))
        if may_be_kept and any(getattr(inner, "inplace", False) for inner in transforms):
            yield each
        copies = each.is_fused and type(each.transform).__name__ == "ToTensor"
        may_be_kept = each.dependencies is None or (may_be_kept and not copies)


def _can_be_steered(transform: Any, ids: set[int], arrays: list[Array]) -> bool:
    """Whether code that holds these objects and arrays could change a library's transform."""
    settings = settings_of(transform)
    mutable = [x for x in settings if is_library_transform(x) or isinstance(x, list | dict)]
    return not ids.isdisjoint(map(id, mutable)) or any(
        np.may_share_memory(*pair) for pair in product(_arrays_among(settings), arrays)
    )


def _arrays_among(items: list[Any]) -> list[Array]:
    tensors = [x.detach() for x in items if type(x) in (torch.Tensor, torch.nn.Parameter)]
    arrays = [x for x in items if issubclass(type(x), np.ndarray)]
    return arrays + [from_tensor(tensor) for tensor in tensors if transport.is_plain(tensor)]
