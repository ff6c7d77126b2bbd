"""Compares what Stoker has made with what the user's own code makes, bit for bit."""

from typing import Any

import numpy as np
import torch
from PIL import Image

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
        is_alike = ours.dtype == theirs.dtype and ours.shape == theirs.shape
        return bool(is_alike and ours.tobytes() == theirs.tobytes())
    if isinstance(ours, Image.Image):
        return bool(ours == theirs)
    if isinstance(ours, dict):
        return identical(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(identical, ours, theirs))
    return repr(ours) == repr(theirs)  # which tells 0.0 from -0.0, and finds a NaN equal
