"""Draws the same random numbers as torchvision's transforms would, in the same order."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from stoker import kernels
from stoker.arrays import Array, ints
from stoker.datasets.lifting.generator_words import TOO_CLOSE, Words
from stoker.errors import NoFastPath
from stoker.media.image.canvas import Canvas
from stoker.media.image.operations import colors, crops, noise, policies, registry, resizes, warps
from stoker.media.image.operations.containers import ByChance, InRandomOrder, InTurn
from stoker.media.image.operations.operation import ATTEMPTS, Operation, Size, is_v2
from stoker.media.image.surface import Surface

_AS_GIVEN = (0.0, 1.0)  # with this range, an operation uses a draw unchanged as its parameter
_YES, _NO = -1.0, 2.0  # draws that are below, and above, any chance
_PLAIN = ("Identity", "AutoContrast", "Equalize", "Invert")  # augmentations without a magnitude


@dataclass(frozen=True)
class ExactStep:
    """An operation, and the function that draws its random parameters for one image.

    `words` is the most 32-bit words that `draw` takes from torch's generator.
    """

    operation: Operation
    draw: Callable[[Words, Size], list[float]] | None = None
    words: int = 0
    # Given an image size, returns a version of `draw` for many images at once, or None if the
    # images may take different numbers of words.
    in_bulk: Callable[[Size], Callable[[Array], Array] | None] = lambda size: None


def exact_step(transform: Any) -> ExactStep:
    """Return how to run one of torchvision's transforms on its own draws, or raise `NoFastPath`."""
    operation, name = registry.operation_for(transform), type(transform).__name__
    if not registry.is_random(transform) and not operation.draws:
        return ExactStep(operation)
    if name not in _STEPS or not type(transform).__module__.startswith("torchvision."):
        raise NoFastPath(f"{name} has no kernel with torchvision's own draws and bytes")
    if not isinstance(operation, ByChance):
        return _STEPS[name](transform, operation)
    inner, chance = _STEPS[name](transform, operation.operation), operation.chance
    skipped = [_NO] + [0.0] * inner.operation.draws

    def draw(words: Words, size: Size) -> list[float]:
        if not words.is_below(chance):
            return skipped
        return [_YES, *inner.draw(words, size)] if inner.draw else [_YES]

    def draw_all(words: Array) -> Array:
        distances = (words & 0xFFFFFF) * 2.0**-24 - chance
        if np.abs(distances).min() < TOO_CLOSE:
            raise NoFastPath("a draw is too close to a transform's p to be sure")
        return np.where(distances < 0, _YES, _NO)

    operation = ByChance(chance, inner.operation)
    return ExactStep(operation, draw, 1 + inner.words, lambda _: None if inner.words else draw_all)


def in_turn(steps: list[ExactStep]) -> ExactStep:
    """Join steps. Each must know the size that it is given from the size at the start."""
    plans: dict[Size, list[tuple[Callable[[Words, Size], list[float]], Size]]] = {}

    def plan(size: Size | None) -> list[tuple[Callable[[Words, Size], list[float]], Size]]:
        found = []
        for step in steps:
            if step.draw is not None:
                if size is None:
                    raise NoFastPath("a random transform follows one whose size is random")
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

    def in_bulk(size: Size) -> Callable[[Array], Array] | None:
        drawing = [step for step in steps if step.draw]
        found = [step.in_bulk(given) for step, (_, given) in zip(drawing, plan(size), strict=True)]
        parts = [each for each in found if each is not None]
        if len(parts) < len(found):
            return None
        cuts = np.cumsum([step.words for step in drawing])[:-1]
        return lambda words: np.hstack(
            [f(w) for f, w in zip(parts, np.split(words, cuts, 1), strict=True)]
        )

    words, operation = sum(step.words for step in steps), InTurn(tuple(s.operation for s in steps))
    return ExactStep(operation, draw if words else None, words, in_bulk)


def _random_apply(transform: Any, _: Operation) -> ExactStep:
    return in_turn(
        [exact_step(p) for each in transform.transforms for p in registry.flattened(each)]
    )


def _random_crop(transform: Any, crop: Any) -> ExactStep:
    if not isinstance(crop, crops.RandomCrop):
        raise NoFastPath("RandomCrop pads twice")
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

    def in_bulk(size: Size) -> Callable[[Array], Array] | None:
        limits = np.abs(np.add(size, (down, across))) + 1
        return (lambda words: (words % limits + 0.5) / limits) if limits.min() > 1 else None

    return ExactStep(crop, draw, 2, in_bulk)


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
            raise NoFastPath("RandomErasing is given other than float32 of its number of channels")
        values = np.resize(np.array(self.value, np.float32), surface.form.channels)
        surface.add_pass(kernels.image.pixels.erase, *draws[:, :4].T, constants=values)


def _random_erasing(transform: Any, erase: Any) -> ExactStep:
    if not isinstance(erase, noise.Erase) or isinstance(erase.value, str) or transform.inplace:
        raise NoFastPath("RandomErasing writes noise, or in place")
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


# Each is given the transform, and its operation without the `ByChance` that may wrap it.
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
