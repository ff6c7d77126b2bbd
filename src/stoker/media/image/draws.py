"""The random numbers of image operations, which come from a key or from torch's generator.

Both are one long sequence of random *words*, and each draw of an image takes the next word from
where that image has got to. A table's row starts at its key. A row of the user's own Dataset starts
where the row before it ended, as `torch_words.py` works out. So an operation that draws what
torchvision draws, in the same order, gets torchvision's distribution from the one, and its very
numbers from the other.
"""

from typing import Protocol

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, Keys, ints

Numbers = float | Array  # one for all images, or one for each
Limits = tuple[float, float]


class Words(Protocol):
    """A sequence of random words. Each method makes a number of the word at each position."""

    @property
    def can_jump(self) -> bool:
        """Whether an image may go on from anywhere, since no other depends on where it ends."""

    def below(self, positions: Ints, limits: int | Ints) -> Ints: ...

    def is_below(self, positions: Ints, chances: Numbers) -> Array: ...

    def uniform(self, positions: Ints, low: Numbers, high: Numbers) -> Array: ...

    def log_uniform(self, positions: Ints, low: float, high: float) -> Array: ...


class HashedWords:
    """An endless sequence, whose words are hashes of their positions."""

    can_jump = True

    def below(self, positions: Ints, limits: int | Ints) -> Ints:
        return ints(self._fractions(positions) * limits)

    def is_below(self, positions: Ints, chances: Numbers) -> Array:
        return self._fractions(positions) < chances

    def uniform(self, positions: Ints, low: Numbers, high: Numbers) -> Array:
        return low + (high - low) * self._fractions(positions)

    def log_uniform(self, positions: Ints, low: float, high: float) -> Array:
        return np.exp(self.uniform(positions, low, high))

    def _fractions(self, positions: Ints) -> Array:
        fractions = np.empty(len(positions))
        kernels.shuffle.uniform(positions, fractions)
        return fractions


class Draws:
    """Draws a number for each of some images at a time. `positions` has each image's next word.

    With `where`, only the images in that mask use up a word. What the others get means nothing.
    """

    def __init__(self, words: Words, positions: Ints, chosen: Ints | slice = slice(None)) -> None:
        self.words = words
        self.positions = positions
        self._chosen = chosen

    @staticmethod
    def from_keys(keys: Keys) -> "Draws":
        return Draws(HashedWords(), keys.astype(np.int64))

    def __getitem__(self, indices: Ints) -> "Draws":
        """Return the draws of some of these images. What they take is used up here too."""
        chosen = indices if isinstance(self._chosen, slice) else self._chosen[indices]
        return Draws(self.words, self.positions, chosen)

    def branch(self) -> "Draws":
        """Return draws for one operation, which move these on by one word however many it takes.

        That number can depend on an image's size. The fields and frames of a row must get the same
        flip after a crop even so. torch's words must be taken in turn, and have no branches.
        """
        return Draws(self.words, self.below(1 << 62)) if self.words.can_jump else self

    def below(self, limits: int | Ints, where: bool | Array = True) -> Ints:
        """Like `torch.randint(limit, ())`."""
        return self.words.below(self._take(where), limits)

    def is_below(self, chances: Numbers, where: bool | Array = True) -> Array:
        """Like `torch.rand(1) < chance`."""
        return self.words.is_below(self._take(where), chances)

    def uniform(self, low: Numbers = 0.0, high: Numbers = 1.0) -> Array:
        """Like `torch.empty(1).uniform_(low, high)`."""
        return self.words.uniform(self._take(), low, high)

    def log_uniform(self, low: float, high: float) -> Array:
        """Like `torch.empty(1).uniform_(low, high).exp()`."""
        return self.words.log_uniform(self._take(), low, high)

    def permutation(self, length: int) -> Ints:
        """Like `torch.randperm(length)`, with a row for each image."""
        images = np.arange(len(self.positions[self._chosen]))
        orders = np.tile(np.arange(length), (len(images), 1))
        for first in range(length - 1):
            other = first + self.below(length - first)
            orders[:, first], orders[images, other] = orders[images, other], orders[:, first].copy()
        return orders

    def _take(self, where: bool | Array = True) -> Ints:
        taken = self.positions[self._chosen].copy()
        self.positions[self._chosen] = taken + where
        return taken


NO_DRAWS = Draws.from_keys(np.empty(0, np.uint64))  # for no images, or for what is not random
