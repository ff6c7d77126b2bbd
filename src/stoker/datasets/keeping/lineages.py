"""What the rows of a dataset have shown about each step of their chains.

A chain that went on past a random draw would get a key that never comes again. Draws may happen in
any code, so they are told by the generators' states. Those are slow to get, and are compared only
in a few *trial* rows, whose verdicts then hold for the others.
"""

import pickle
import random
from dataclasses import dataclass, field

import numpy as np
import torch


@dataclass(slots=True)
class Lineage:
    """A call at one site, on what has come from certain sites before. The rows share it."""

    depth: int = 0
    arguments: bytes | None = None  # the first that were seen
    varies: bool = False  # whether others have been
    follows_draw: bool | None = None  # until a trial has shown it
    is_drawn: bool = False  # whether it picks a random part of a file
    _next: dict[object, "Lineage"] = field(default_factory=dict)

    def then(self, call: object) -> "Lineage":
        if (found := self._next.get(call)) is None:
            found = self._next[call] = Lineage(self.depth + 1)
        return found

    def note(self, arguments: bytes) -> None:
        if self.arguments is None:
            self.arguments = arguments
        self.varies |= self.arguments != arguments


def generators_state() -> tuple[object, ...]:
    """Return what changes with each draw from a global generator."""
    numpy = pickle.dumps(np.random.get_state(legacy=False))
    return random.getstate(), numpy, torch.get_rng_state().numpy().tobytes()
