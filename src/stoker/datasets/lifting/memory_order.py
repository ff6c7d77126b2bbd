"""Gives lifted results the order in memory that the user's own have.

Equal values are not enough. `randn_like` fills a tensor in memory order, sums round by it, `view`
depends on it, and a convolution picks its algorithm by it.
"""

from typing import Any

import numpy as np
import torch


def orders_of(value: Any) -> list[tuple[int, ...]]:
    """Return the strides of each array in a sample, but for axes of length 1, which have no say."""
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [order for part in parts for order in orders_of(part)]
    if not isinstance(value, np.ndarray | torch.Tensor):
        return []
    strides = value.strides if isinstance(value, np.ndarray) else value.stride()
    return [tuple(step for step, size in zip(strides, value.shape, strict=True) if size > 1)]


def ordered_like(value: Any, example: Any) -> Any:
    """Return a sample or batch whose arrays have their axes in the same order as the example's."""
    if type(value) is dict:
        return {key: ordered_like(part, example[key]) for key, part in value.items()}
    if type(value) in (list, tuple) and orders_of(example):
        return type(value)(ordered_like(*pair) for pair in zip(value, example, strict=True))
    if not isinstance(value, np.ndarray | torch.Tensor) or orders_of(value) == orders_of(example):
        return value
    if isinstance(value, np.ndarray):
        copy = np.empty_like(example, value.dtype, shape=value.shape)
        copy[...] = value
        return copy
    ordered = torch.empty_permuted(value.shape, example.dim_order(), dtype=value.dtype)
    return ordered.copy_(value).as_subclass(type(value))
