"""The global generators of Python, NumPy and torch, which the user's own code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

Item = TypeVar("Item")


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    torch.default_generator.manual_seed(seed)


@contextmanager
def untouched(seed: int | None = None) -> Iterator[None]:
    """Leaves the generators as they were, whatever the block draws. `seed` seeds them for it."""
    states = _get_states()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        _set_states(states)


def seeded(items: Iterator[Item], seed: int) -> Iterator[Item]:
    """The items, made on generators of their own, whatever is drawn between them."""
    states = None
    while True:
        with untouched(seed if states is None else None):
            if states is not None:
                _set_states(states)
            found, states = list(islice(items, 1)), _get_states()
        if not found:
            return
        yield found.pop()


def _get_states() -> tuple[Any, Any, torch.Tensor]:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def _set_states(states: tuple[Any, Any, torch.Tensor]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def draw_seed(generator: torch.Generator | None = None) -> int:
    """As PyTorch's loader and samplers draw theirs."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item())


class PrivateTorchGenerator:
    """Stands in for torch's global generator in each `with` block, and goes on where it was."""

    def __init__(self, state: torch.Tensor) -> None:
        self._state = state

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        other, self._state = self._state, torch.get_rng_state()
        torch.set_rng_state(other)
