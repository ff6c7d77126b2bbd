"""What the known transforms do to a canvas. Each gets `draws` uniform numbers for each image."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from stoker import kernels
from stoker.arrays import Array, ints
from stoker.batch.tensors import from_tensor, to_torch
from stoker.images.canvas import Canvas, LookupTable, Unsupported
from stoker.images.resizing import resized

_ATTEMPTS = 10  # at a box that fits, as in torchvision
Pair = tuple[float, float]


class Operation:
    draws: ClassVar[int] = 0

    @property
    def sizing(self) -> bool:
        """Whether its results have one size, whatever the size of the images."""
        return getattr(self, "size", None) is not None

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        raise NotImplementedError

    def reach(self, draws: Array, height: int, width: int) -> int:
        """How many rows from the top of one image it looks at."""
        return height


@dataclass
class Pointwise(Operation):
    """A transform of each value by itself, which may depend on the channel."""

    transform: Any
    _known: dict[Any, LookupTable] = field(default_factory=dict, repr=False)

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        canvas.apply(lambda array: from_tensor(self.transform(to_torch(array))), self._known)
        return canvas


@dataclass
class Padding(Operation):
    sides: tuple[tuple[int, int], tuple[int, int]]  # above and below, left and right
    mode: str
    fill: Any
    pil: bool

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        if not self.pil and self.mode in ("reflect", "symmetric"):  # torch mirrors only once
            room = np.subtract(canvas.size, self.mode == "reflect")
            if (np.max(self.sides, axis=1) > room).any():
                raise Unsupported
        canvas.pad(self.sides, self.mode, self.fill)
        return canvas


@dataclass
class RandomCrop(Operation):
    draws = 2
    size: tuple[int, int]
    fill: Any = None  # if images that are too small are to be padded

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        lacks = [max(goal - size, 0) for goal, size in zip(self.size, canvas.size, strict=True)]
        if any(lacks):
            if self.fill is None:
                raise Unsupported
            canvas.pad(tuple((lack, lack) for lack in lacks), "constant", self.fill)
        for axis, (goal, size) in enumerate(zip(self.size, canvas.size, strict=True)):
            canvas.crop(axis, (draws[:, axis] * (size - goal + 1)).astype(np.int64), goal)
        return canvas


@dataclass
class CenterCrop(Operation):
    size: tuple[int, int]

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        lacks = [max(goal - size, 0) for goal, size in zip(self.size, canvas.size, strict=True)]
        if any(lacks):
            canvas.pad(tuple((lack // 2, (lack + 1) // 2) for lack in lacks), "constant", 0)
        for axis, (goal, size) in enumerate(zip(self.size, canvas.size, strict=True)):
            canvas.crop(axis, round((size - goal) / 2), goal)
        return canvas


@dataclass
class Flip(Operation):
    draws = 1
    axis: int
    chance: float

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        canvas.flip(self.axis, draws[:, 0] < self.chance)
        return canvas


@dataclass
class Erase(Operation):
    draws = 4 + 2 * _ATTEMPTS
    chance: float
    scale: Pair
    ratio: Pair
    value: Any  # None for noise

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        images = canvas.render()
        height, width = canvas.size
        areas = height * width * _between(self.scale, draws[:, 4::2])
        ratios = np.exp(_between(np.log(self.ratio), draws[:, 5::2]))
        heights, widths = np.rint(np.sqrt(areas * ratios)), np.rint(np.sqrt(areas / ratios))
        fits = (heights < height) & (widths < width)
        chosen = np.flatnonzero((draws[:, 0] < self.chance) & fits.any(axis=1))
        first = fits[chosen].argmax(axis=1)
        heights, widths = heights[chosen, first], widths[chosen, first]
        tops = draws[chosen, 1] * (height - heights + 1)
        lefts = draws[chosen, 2] * (width - widths + 1)
        boxes = ints(np.column_stack([chosen, tops, lefts, heights, widths]))
        if self.value is None and images.dtype.kind == "f":
            for number, top, left, rows, columns in boxes.tolist():
                rng = np.random.default_rng(int(draws[number, 3] * 2**53))
                noise = rng.standard_normal((images.shape[1], rows, columns))
                images[number, :, top : top + rows, left : left + columns] = noise
        elif self.value is not None and np.size(self.value) in (1, images.shape[1]):
            values = np.resize(np.float32(self.value), images.shape[1]).astype(images.dtype)
            bits = f"u{images.itemsize}"
            kernels.pixels.erase(images.view(bits), boxes, values.view(bits))
        else:
            raise Unsupported
        return canvas


@dataclass
class Resize(Operation):
    """To `size`, or else so that the shorter side is `short` and the longer at most `longest`."""

    mode: str
    size: tuple[int, int] | None
    short: int = 0
    longest: int | None = None

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        size = self.size
        if size is None:
            low, high = sorted(canvas.size)
            short, long = self.short, int(self.short * high / low)
            if self.longest is not None and long > self.longest:
                short, long = int(self.longest * short / long), self.longest
            size = (long, short) if canvas.size[1] <= canvas.size[0] else (short, long)
        return canvas if size == canvas.size else Canvas(resized(canvas.view(), size, self.mode))


@dataclass
class RandomResizedCrop(Operation):
    draws = 2 + 2 * _ATTEMPTS
    size: tuple[int, int]
    mode: str
    scale: Pair
    ratio: Pair

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        results = []
        for image, own in zip(canvas.view(), draws.tolist(), strict=True):
            top, left, height, width = self._box(*canvas.size, own)
            part = image[None, :, top : top + height, left : left + width]
            results.append(resized(part, self.size, self.mode))
        return Canvas(results[0] if len(results) == 1 else np.concatenate(results))

    def reach(self, draws: Array, height: int, width: int) -> int:
        top, _, rows, _ = self._box(height, width, draws[: self.draws].tolist())
        return top + rows

    def _box(self, height: int, width: int, draws: list[float]) -> tuple[int, int, int, int]:
        logs = math.log(self.ratio[0]), math.log(self.ratio[1])
        for first, second in zip(draws[2::2], draws[3::2], strict=True):
            area = height * width * _between(self.scale, first)
            ratio = math.exp(_between(logs, second))
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = draws[0] * (height - rows + 1), draws[1] * (width - columns + 1)
                return int(top), int(left), rows, columns
        rows, columns = height, width
        if width / height < min(self.ratio):
            rows = round(width / min(self.ratio))
        elif width / height > max(self.ratio):
            columns = round(height * max(self.ratio))
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def _between(limits: Any, draws: Any) -> Any:
    return limits[0] + (limits[1] - limits[0]) * draws
