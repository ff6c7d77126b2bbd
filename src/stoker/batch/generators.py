"""The global generators of Python, NumPy and torch, which the user's own code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    torch.default_generator.manual_seed(seed)


@contextmanager
def untouched(seed: int | None = None) -> Iterator[None]:
    """Leaves the generators as they were, whatever the block draws. `seed` seeds them for it."""
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def draw_seed(generator: torch.Generator | None = None) -> int:
    """As PyTorch's loader and samplers draw theirs."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item())
