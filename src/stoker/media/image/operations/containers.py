"""Operations that run others: in turn, by chance, by choice, or in a random order."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from stoker.arrays import Array
from stoker.media.image.operations.operation import Operation, Size
from stoker.media.image.surface import Surface


def _shares(operations: tuple[Operation, ...], draws: Array) -> list[Array]:
    """Give each operation its own columns of the draws."""
    stops = accumulate(operation.draws for operation in operations)
    return [
        draws[:, stop - each.draws : stop] for each, stop in zip(operations, stops, strict=True)
    ]


def _common(sizes: set[Size | None]) -> Size | None:
    return sizes.pop() if len(sizes) == 1 else None


@dataclass(frozen=True)
class InTurn(Operation):
    """`Compose`. The order of the draws' columns is fixed, so that a seed keeps its results."""

    operations: tuple[Operation, ...] = ()

    @property
    def draws(self) -> int:
        return sum(operation.draws for operation in self.operations)

    def run(self, surface: Surface, draws: Array) -> None:
        for operation, share in zip(self.operations, _shares(self.operations, draws), strict=True):
            operation.run(surface, share)

    def size_after(self, size: Size | None) -> Size | None:
        for operation in self.operations:
            size = operation.size_after(size)
        return size


@dataclass(frozen=True)
class ByChance(Operation):
    """`RandomApply`, and the `p` of any transform."""

    chance: float
    operation: Operation

    @property
    def draws(self) -> int:
        return 1 + self.operation.draws

    def run(self, surface: Surface, draws: Array) -> None:
        self.operation.run_where(draws[:, 0] < self.chance, surface, draws[:, 1:])

    def size_after(self, size: Size | None) -> Size | None:
        after = self.operation.size_after(size)
        return after if self.chance >= 1 else _common({size, after})


@dataclass(frozen=True)
class OneOf(Operation):
    """`RandomChoice`. Without `weights`, all are equally likely."""

    operations: tuple[Operation, ...]
    weights: tuple[float, ...] | None = None

    @property
    def draws(self) -> int:
        return 1 + max(operation.draws for operation in self.operations)

    def run(self, surface: Surface, draws: Array) -> None:
        sums = np.cumsum(self.weights or [1] * len(self.operations))
        picks = np.searchsorted(sums[:-1], draws[:, 0] * sums[-1], "right")
        for number in range(len(sums)) if surface.is_trial else set(picks.tolist()):
            self.operations[number].run_where(picks == number, surface, draws[:, 1:])

    def size_after(self, size: Size | None) -> Size | None:
        return _common({operation.size_after(size) for operation in self.operations})


@dataclass(frozen=True)
class InRandomOrder(Operation):
    """`RandomOrder`. With `weights`, only `count` are drawn, without replacement, as in timm."""

    operations: tuple[Operation, ...]
    weights: tuple[float, ...] | None = None
    count: int | None = None

    @property
    def draws(self) -> int:
        return sum(1 + operation.draws for operation in self.operations)

    def run(self, surface: Surface, draws: Array) -> None:
        # Sorting exponential times, with the weights as rates, samples without replacement.
        with np.errstate(divide="ignore"):
            waits = -np.log1p(-draws[:, : len(self.operations)]) / (self.weights or 1)
        shares = _shares(self.operations, draws[:, len(self.operations) :])
        for picks in np.argsort(waits, axis=1).T[: self.count]:
            for number, operation in enumerate(self.operations):
                operation.run_where(picks == number, surface, shares[number])

    def size_after(self, size: Size | None) -> Size | None:
        return _common({size, *(operation.size_after(size) for operation in self.operations)})
