"""Takes a batch's random numbers from torch's generator at once, as single calls would get them.

Each number of such a call takes one 32-bit word from the generator. So words are made in advance on
a copy of it, and the real one is then moved on by as many as were used.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from stoker.arrays import Array
from stoker.errors import NoFastPath

# A draw this close to a probability is refused, since transforms differ in whether they compare
# with `<` or `<=`, and in what precision.
TOO_CLOSE = 1e-7


class Words:
    """The next `count` words of torch's global generator. `used` counts those taken."""

    def __init__(self, count: int) -> None:
        self._start, self._count, self.used = torch.default_generator.clone_state(), count, 0
        pairs = torch.empty(count // 2 + 1, dtype=torch.int64)
        pairs.random_(-(2**63), None, generator=self._start.clone_state())
        self._array: Array = pairs.numpy().view(np.uint32).reshape(-1, 2)[:, ::-1].ravel()
        self._floats: dict[Any, list[float]] = {}

    @cached_property
    def _words(self) -> list[int]:
        return list(self._array.tolist())

    def table(self, rows: int, each: int) -> Array:
        """Take `each` words for each of `rows` rows."""
        self.used += rows * each
        return self._array[self.used - rows * each : self.used].reshape(rows, each)

    def below(self, limit: int) -> int:
        """`torch.randint(limit, ())`."""
        self.used += 1
        return self._words[self.used - 1] % limit

    def pick(self, limit: int) -> float:
        """Like `below`, but as a float in [0, 1) that an operation scales back to the integer."""
        self.used += 1
        return (self._words[self.used - 1] % limit + 0.5) / limit

    def is_below(self, chance: float) -> bool:
        """`torch.rand(1) < chance`."""
        self.used += 1
        value = (self._words[self.used - 1] & 0xFFFFFF) * 2.0**-24
        if -TOO_CLOSE < value - chance < TOO_CLOSE:
            raise NoFastPath("a draw is too close to a transform's p to be sure")
        return value < chance

    def uniform(self, low: float, high: float, then_exp: bool = False) -> float:
        """Return what `torch.empty(1).uniform_(low, high)` would.

        torch itself computes the value, since its builds round it differently.
        """
        if (key := (low, high, then_exp)) not in self._floats:
            values = torch.empty(self._count, dtype=torch.float32)
            values.uniform_(low, high, generator=self._start.clone_state())
            self._floats[key] = (values.exp() if then_exp else values).tolist()
        self.used += 1
        return self._floats[key][self.used - 1]

    def commit(self) -> None:
        torch.empty(self.used, dtype=torch.int32).random_()
