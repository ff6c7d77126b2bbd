"""Makes the draws that torchvision's transforms would, from torch's generator and in their order.

Each of their calls takes one 32-bit word from the generator for each number. So the words for a
whole batch are made at once on a copy of it, and the real one is then moved on by as many as were used.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from stoker import kernels
from stoker.adapters.own.columns import Refused
from stoker.arrays import Array, ints
from stoker.images.canvas import Canvas
from stoker.images.operations import colors, crops, noise, policies, registry, resizes, warps
from stoker.images.operations.containers import ByChance, InRandomOrder, InTurn
from stoker.images.operations.operation import ATTEMPTS, Operation, Size, is_v2
from stoker.images.surface import Surface

_AS_GIVEN = (0.0, 1.0)  # limits between which a draw is the parameter itself
_YES, _NO = -1.0, 2.0  # draws that are below, and above, any chance
_PLAIN = ("Identity", "AutoContrast", "Equalize", "Invert")  # augmentations without a magnitude


class Words:
    """The next `count` words of torch's global generator. `used` counts those taken."""

    def __init__(self, count: int) -> None:
        self._start, self._count, self.used = torch.default_generator.clone_state(), count, 0
        pairs = torch.empty(count // 2 + 1, dtype=torch.int64)
        pairs.random_(-(2**63), None, generator=self._start.clone_state())
        self._words = pairs.numpy().view(np.uint32).reshape(-1, 2)[:, ::-1].ravel().tolist()
        self._floats: dict[Any, list[float]] = {}

    def below(self, limit: int) -> int:
        """`torch.randint(limit, ())`."""
        self.used += 1
        return self._words[self.used - 1] % limit

    def pick(self, limit: int) -> float:
        """Like `below`, but as the draw from which an operation gets that integer."""
        self.used += 1
        return (self._words[self.used - 1] % limit + 0.5) / limit

    def is_below(self, chance: float) -> bool:
        """`torch.rand(1) < chance`."""
        self.used += 1
        value = (self._words[self.used - 1] & 0xFFFFFF) * 2.0**-24
        if -1e-7 < value - chance < 1e-7:  # transforms differ in `<` or `<=`, and in precision
            raise Refused("a draw is too close to a transform's p to be sure")
        return value < chance

    def uniform(self, low: float, high: float, then_exp: bool = False) -> float:
        """`torch.empty(1).uniform_(low, high)`. torch computes it, since builds round it differently."""
        if (key := (low, high, then_exp)) not in self._floats:
            values = torch.empty(self._count, dtype=torch.float32)
            values.uniform_(low, high, generator=self._start.clone_state())
            self._floats[key] = (values.exp() if then_exp else values).tolist()
        self.used += 1
        return self._floats[key][self.used - 1]

    def commit(self) -> None:
        torch.empty(self.used, dtype=torch.int32).random_()


@dataclass(frozen=True)
class ExactStep:
    """An operation, and the function that gives its draws for one image, from up to `words` words."""

    operation: Operation
    draw: Callable[[Words, Size], list[float]] | None = None
    words: int = 0


def exact_step(transform: Any) -> ExactStep:
    """Return how to run one of torchvision's transforms on its own draws, or raise `Refused`."""
    operation, name = registry.operation_for(transform), type(transform).__name__
    if not registry.is_random(transform) and not operation.draws:
        return ExactStep(operation)
    if name not in _STEPS or not type(transform).__module__.startswith("torchvision."):
        raise Refused(f"{name} has no kernel with torchvision's own draws and bytes")
    if not isinstance(operation, ByChance):
        return _STEPS[name](transform, operation)
    inner, chance = _STEPS[name](transform, operation.operation), operation.chance
    skipped = [_NO] + [0.0] * inner.operation.draws

    def draw(words: Words, size: Size) -> list[float]:
        if not words.is_below(chance):
            return skipped
        return [_YES, *inner.draw(words, size)] if inner.draw else [_YES]

    return ExactStep(ByChance(chance, inner.operation), draw, 1 + inner.words)


def in_turn(steps: list[ExactStep]) -> ExactStep:
    """Join steps. Each must know the size that it is given from the size at the start."""
    plans: dict[Size, list[tuple[Callable[[Words, Size], list[float]], Size]]] = {}

    def plan(size: Size | None) -> list[tuple[Callable[[Words, Size], list[float]], Size]]:
        found = []
        for step in steps:
            if step.draw is not None:
                if size is None:
                    raise Refused("a random transform follows one whose size is random")
                found.append((step.draw, size))
            size = step.operation.size_after(size)
        return found

    def draw(words: Words, size: Size) -> list[float]:
        if size not in plans:
            plans[size] = plan(size)
        found: list[float] = []
        for one, given in plans[size]:
            found += one(words, given)
        return found

    words = sum(step.words for step in steps)
    return ExactStep(
        InTurn(tuple(step.operation for step in steps)), draw if words else None, words
    )


def _random_apply(transform: Any, _: Operation) -> ExactStep:
    return in_turn(
        [exact_step(p) for each in transform.transforms for p in registry.flattened(each)]
    )


def _random_crop(transform: Any, crop: Any) -> ExactStep:
    if not isinstance(crop, crops.RandomCrop):
        raise Refused("RandomCrop pads twice")
    down, across = (
        b + a - n
        for b, a, n in zip(crop.padding.before, crop.padding.after, crop.size, strict=True)
    )
    separately = is_v2(transform)  # v1 draws for both axes unless neither has room

    def draw(words: Words, size: Size) -> list[float]:
        rows, columns = abs(size[0] + down), abs(size[1] + across)
        if (rows and columns) or (not separately and (rows or columns)):
            return [words.pick(rows + 1), words.pick(columns + 1)]
        return [words.pick(rows + 1) if rows else 0.0, words.pick(columns + 1) if columns else 0.0]

    return ExactStep(crop, draw, 2)


def _log_limits(ratio: Any) -> list[float]:
    return torch.log(torch.tensor(ratio)).tolist()


@dataclass(frozen=True)
class _GivenCrop(Operation):
    """Its draws are a rectangle's top, left, height and width."""

    draws = 4

    def run(self, surface: Surface, draws: Array) -> None:
        surface.crop(ints(draws[:, :2]), ints(draws[:, 2:4]))


def _random_resized_crop(transform: Any, crop: Any) -> ExactStep:
    logs = _log_limits(transform.ratio)

    def draw(words: Words, size: Size) -> list[float]:
        for _ in range(ATTEMPTS):
            area = size[0] * size[1] * words.uniform(*crop.scale)
            ratio = words.uniform(logs[0], logs[1], then_exp=True)
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= size[0] and 0 < columns <= size[1]:
                return [
                    words.below(size[0] - rows + 1),
                    words.below(size[1] - columns + 1),
                    rows,
                    columns,
                ]
        rows, columns = crop.central(ints([size]))[0].tolist()
        return [(size[0] - rows) // 2, (size[1] - columns) // 2, rows, columns]

    return ExactStep(
        InTurn((_GivenCrop(), resizes.Resize(crop.how, crop.size))), draw, 2 * ATTEMPTS + 2
    )


@dataclass(frozen=True)
class _GivenErase(Operation):
    """Its draws are a rectangle's top, left, height and width."""

    value: tuple[float, ...]

    draws = 4

    def run(self, surface: Surface, draws: Array) -> None:
        assert isinstance(surface, Canvas)
        if surface.form.dtype != np.float32 or len(self.value) not in (1, surface.form.channels):
            raise Refused("RandomErasing is given other than float32 of its number of channels")
        values = np.resize(np.array(self.value, np.float32), surface.form.channels)
        surface.add_pass(kernels.pixels.erase, *draws[:, :4].T, constants=values)


def _random_erasing(transform: Any, erase: Any) -> ExactStep:
    if not isinstance(erase, noise.Erase) or isinstance(erase.value, str) or transform.inplace:
        raise Refused("RandomErasing writes noise, or in place")
    logs = _log_limits(transform.ratio)

    def draw(words: Words, size: Size) -> list[float]:
        for _ in range(ATTEMPTS):
            area = size[0] * size[1] * words.uniform(*erase.scale)
            ratio = words.uniform(logs[0], logs[1], then_exp=True)
            rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if rows < size[0] and columns < size[1]:
                return [
                    words.below(size[0] - rows + 1),
                    words.below(size[1] - columns + 1),
                    rows,
                    columns,
                ]
        return [0, 0, 0, 0]

    return ExactStep(_GivenErase(erase.value), draw, 2 * ATTEMPTS + 2)


def _random_rotation(transform: Any, rotation: Any) -> ExactStep:
    return ExactStep(
        replace(rotation, degrees=_AS_GIVEN), lambda words, _: [words.uniform(*rotation.degrees)], 1
    )


@dataclass(frozen=True)
class _GivenAffine(Operation):
    """Its draws are an angle, two shifts, a scale and two shears."""

    options: warps.RandomAffine

    draws = 6

    def run(self, surface: Surface, draws: Array) -> None:
        degrees, shift, scale, shear = draws[:, 0], draws[:, 1:3].T, draws[:, 3], draws[:, 4:6].T
        warps.affine(surface, self.options.how, degrees, shift, scale, shear, self.options.center)


def _random_affine(transform: Any, affine: Any) -> ExactStep:
    shifts, scales, shears = (
        transform.translate is not None,
        transform.scale is not None,
        len(transform.shear or ()),
    )

    def draw(words: Words, size: Size) -> list[float]:
        found = [words.uniform(*affine.degrees)]
        for share, extent in zip(affine.translate, size[::-1], strict=True):
            found.append(round(words.uniform(-share * extent, share * extent)) if shifts else 0)
        found.append(words.uniform(*affine.scale) if scales else 1.0)
        return found + [
            words.uniform(*affine.shear[n : n + 2]) if n < shears else 0.0 for n in (0, 2)
        ]

    return ExactStep(_GivenAffine(affine), draw, 6)


def _color_jitter(transform: Any, _: Operation) -> ExactStep:
    names = ("brightness", "contrast", "saturation", "hue")
    limits = {
        n: getattr(transform, name)
        for n, name in enumerate(names)
        if getattr(transform, name) is not None
    }

    def draw(words: Words, size: Size) -> list[float]:
        order = [0, 1, 2, 3]
        for at in range(3):  # `torch.randperm(4)`
            other = at + words.below(4 - at)
            order[at], order[other] = order[other], order[at]
        return [order.index(n) / 4 for n in limits] + [
            words.uniform(*pair) for pair in limits.values()
        ]

    return ExactStep(
        InRandomOrder(tuple(colors.Adjust(names[n], _AS_GIVEN) for n in limits)), draw, 7
    )


def _any_augmentation(transform: Any, repeats: Any) -> ExactStep:
    if not repeats.operations:
        return ExactStep(repeats)
    once: policies.AnyAugmentation = repeats.operations[0]
    space, by_rand = (
        [(name, signed) for name, (_, signed) in once.space.at(1, 1).items()],
        is_v2(transform),
    )

    def draw(words: Words, size: Size) -> list[float]:
        found = []
        for _ in repeats.operations:
            name, signed = space[int((pick := words.pick(len(space))) * len(space))]
            level = words.pick(once.space.bins) if once.bin is None and name not in _PLAIN else 0.0
            is_negative = signed and (words.is_below(0.5) if by_rand else words.below(2))
            found += [pick, level, 0.0 if is_negative else 1.0]
        return found

    return ExactStep(repeats, draw, 3 * len(repeats.operations))


def _auto_augment(transform: Any, auto: Any) -> ExactStep:
    signed, by_step = [sign for _, sign in auto.space.at(1, 1).values()], is_v2(transform)

    def draw(words: Words, size: Size) -> list[float]:
        pick, applied, signs = words.pick(len(auto.policies)), [], []
        for number, chance, _ in auto.policies[int(pick * len(auto.policies))]:
            applied.append(_YES if words.is_below(chance) else _NO)
            if by_step:
                signs.append(
                    0.0 if applied[-1] == _YES and signed[number] and words.is_below(0.5) else 1.0
                )
        return [pick, *applied, *(signs or (words.below(2), words.below(2)))]

    return ExactStep(auto, draw, 5)


# Each is given the transform, and its operation without the `ByChance` that may be round it.
_STEPS: dict[str, Callable[[Any, Any], ExactStep]] = {
    "AutoAugment": _auto_augment,
    "ColorJitter": _color_jitter,
    "RandAugment": _any_augmentation,
    "RandomAffine": _random_affine,
    "RandomApply": _random_apply,
    "RandomCrop": _random_crop,
    "RandomErasing": _random_erasing,
    "RandomResizedCrop": _random_resized_crop,
    "RandomRotation": _random_rotation,
    "TrivialAugmentWide": _any_augmentation,
    **dict.fromkeys(
        [
            "RandomHorizontalFlip",
            "RandomVerticalFlip",
            "RandomGrayscale",
            "RandomInvert",
            "RandomSolarize",
            "RandomPosterize",
            "RandomEqualize",
            "RandomAutocontrast",
            "RandomAdjustSharpness",
        ],
        lambda _, operation: ExactStep(operation),
    ),
}
