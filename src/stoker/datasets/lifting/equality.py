"""Compares what Stoker has made with what the user's own code makes, bit for bit."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker.batch import generators
from stoker.batch.tensors import from_tensor


def identical(ours: Any, theirs: Any) -> bool:
    """Whether two values have one type, structure and bits."""
    if ours is theirs:
        return True
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, torch.Tensor):
        return identical(from_tensor(ours), from_tensor(theirs))
    if isinstance(ours, np.ndarray | np.generic):
        return (ours.dtype, ours.shape, ours.tobytes()) == (
            theirs.dtype,
            theirs.shape,
            theirs.tobytes(),
        )
    if isinstance(ours, Image.Image):
        return bool(ours == theirs)
    if isinstance(ours, dict):
        return identical(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(identical, ours, theirs))
    return repr(ours) == repr(theirs)  # which tells 0.0 from -0.0, and finds a NaN equal


def with_end_state(make: Callable[[], Any]) -> tuple[Any, ...]:
    """Return the result of `make` and the global random states after it, then restore those."""
    with generators.preserve_rng_state():
        return make(), torch.get_rng_state(), hash(random.getstate()), np.random.get_state()


def is_due(count: int) -> bool:
    """Whether to check a result after `count` earlier uses: at first, then ever more rarely."""
    return count in (0, 16, 256) or count % 4096 == 0
