"""The samplers that a loader holds, whoever made them."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(slots=True)
class Samplers:
    """The two samplers of a loader, which may be the same object.

    `outer` is the one that the loader iterates over, usually a batch sampler. `rows` is the one
    that yields single rows.
    """

    outer: Any
    rows: Any
    batched: bool

    @property
    def generator(self) -> torch.Generator | None:
        """The row sampler's own generator, if it has one."""
        generator = getattr(self.rows, "generator", None)
        return generator if isinstance(generator, torch.Generator) else None

    @property
    def stateful(self) -> Any:
        """The sampler that can save and load its state, or None."""
        return stateful(self.outer, self.rows)


def stateful(*things: Any) -> Any:
    """Return the first argument that has `state_dict` and `load_state_dict`, or None."""
    for thing in things:
        if hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict"):
            return thing
    return None
