"""Seeds, saves and restores the global random generators of Python, NumPy and torch."""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from stoker.runtime.once import PerProcess

Item = TypeVar("Item")
AnyGenerator = random.Random | np.random.RandomState | np.random.Generator | torch.Generator

# The objects behind `random.random`, `np.random.random` and `torch.rand`.
GLOBAL: list[AnyGenerator] = [
    random.random.__self__,  # type: ignore[attr-defined]
    np.random.random.__self__,  # type: ignore[attr-defined]
    torch.default_generator,
]

_SEED = torch.empty((), dtype=torch.int64, device="cpu")
_replay_lock = PerProcess(threading.RLock)


def seed_all(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch (on the CPU only)."""
    random.seed(seed)
    # NumPy's global generator takes its seed in words of 32 bits.
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_rng_state(
    seed: int | None = None, others: Iterable[AnyGenerator] = ()
) -> Iterator[None]:
    """Restore the global generators and `others` after the block. A `seed` seeds the former."""
    states = _get_states(others)
    try:
        if seed is not None:
            seed_all(seed)
        yield
    finally:
        _set_states(states)


def seeded(items: Iterator[Item], seed: int) -> Iterator[Item]:
    """Yield the items, giving the iterator its own state of the global generators.

    The state starts from `seed`. What the caller draws between items does not affect it.
    """
    states = None
    while True:
        with preserve_rng_state(seed if states is None else None):
            if states is not None:
                _set_states(states)
            found, states = list(islice(items, 1)), _get_states()
        if not found:
            return
        # Popped, so that this generator holds no reference to the item while it is paused.
        yield found.pop()


class Replay:
    """Notes the state of the global generators and of `others`, to make the same draws again."""

    def __init__(self, others: Iterable[AnyGenerator] = ()) -> None:
        self._states = _get_states(others)

    @staticmethod
    def lock() -> threading.RLock:
        """Return the lock by which worker threads take turns, since they share the generators."""
        return _replay_lock.get()

    def rewind(self) -> None:
        _set_states(self._states)


def state_of(generator: AnyGenerator) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state()


def set_state(generator: AnyGenerator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _get_states(others: Iterable[AnyGenerator] = ()) -> dict[AnyGenerator, Any]:
    return {generator: state_of(generator) for generator in (*GLOBAL, *others)}


def _set_states(states: dict[AnyGenerator, Any]) -> None:
    for generator, state in states.items():
        set_state(generator, state)


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a seed in the way that PyTorch's `DataLoader` and samplers draw theirs."""
    return int(torch.empty_like(_SEED).random_(generator=generator).item())


class PrivateTorchGenerator:
    """Swaps a private state into torch's global generator for each `with` block.

    Each block continues from where the one before it ended.
    """

    def __init__(self, state: torch.Tensor) -> None:
        self._state = state

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        other, self._state = self._state, torch.get_rng_state()
        torch.set_rng_state(other)
