"""Operations that run others: in turn, by chance, by choice, or in a random order."""

from dataclasses import dataclass

import numpy as np

from stoker.media.image.draws import Draws
from stoker.media.image.operations.operation import Operation, Size
from stoker.media.image.surface import Surface


def _common(sizes: set[Size | None]) -> Size | None:
    return sizes.pop() if len(sizes) == 1 else None


@dataclass(frozen=True)
class InTurn(Operation):
    """`Compose`."""

    operations: tuple[Operation, ...] = ()

    @property
    def is_random(self) -> bool:
        return any(operation.is_random for operation in self.operations)

    def run(self, surface: Surface, draws: Draws) -> None:
        for operation in self.operations:
            operation.run(surface, draws.branch() if operation.is_random else draws)

    def size_after(self, size: Size | None) -> Size | None:
        for operation in self.operations:
            size = operation.size_after(size)
        return size


@dataclass(frozen=True)
class ByChance(Operation):
    """`RandomApply`, and the `p` of any transform."""

    chance: float
    operation: Operation

    is_random = True

    def run(self, surface: Surface, draws: Draws) -> None:
        self.operation.run_where(draws.is_below(self.chance), surface, draws)

    def size_after(self, size: Size | None) -> Size | None:
        after = self.operation.size_after(size)
        return after if self.chance >= 1 else _common({size, after})


@dataclass(frozen=True)
class OneOf(Operation):
    """`RandomChoice`. Without `weights`, all are equally likely."""

    operations: tuple[Operation, ...]
    weights: tuple[float, ...] | None = None

    is_random = True

    def run(self, surface: Surface, draws: Draws) -> None:
        sums = np.cumsum(self.weights or [1] * len(self.operations))
        picks = np.searchsorted(sums[:-1], draws.uniform(0, sums[-1]), "right")
        for number in range(len(sums)) if surface.is_trial else set(picks.tolist()):
            self.operations[number].run_where(picks == number, surface, draws)

    def size_after(self, size: Size | None) -> Size | None:
        return _common({operation.size_after(size) for operation in self.operations})


@dataclass(frozen=True)
class InRandomOrder(Operation):
    """`RandomOrder`. With `weights`, only `count` are drawn, without replacement, as in timm."""

    operations: tuple[Operation, ...]
    weights: tuple[float, ...] | None = None
    count: int | None = None

    is_random = True

    def run(self, surface: Surface, draws: Draws) -> None:
        if not self.operations:
            return
        # Sorting exponential times, with the weights as rates, samples without replacement.
        fractions = np.column_stack([draws.uniform() for _ in self.operations])
        with np.errstate(divide="ignore"):
            waits = -np.log1p(-fractions) / (self.weights or 1)
        for picks in np.argsort(waits, axis=1).T[: self.count]:
            for number, operation in enumerate(self.operations):
                operation.run_where(picks == number, surface, draws)

    def size_after(self, size: Size | None) -> Size | None:
        return _common({size, *(operation.size_after(size) for operation in self.operations)})
