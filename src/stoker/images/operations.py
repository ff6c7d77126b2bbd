"""The operations that stand in for torchvision's transforms. Each one acts on a `Canvas`."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from stoker import kernels
from stoker.arrays import Array, ints
from stoker.batch.tensors import from_tensor, to_torch
from stoker.images.canvas import Canvas, LookupTable, Unsupported
from stoker.images.resizing import resized

_ATTEMPTS = 10  # tries at drawing a box that fits, as in torchvision
Pair = tuple[float, float]


class Operation:
    """One transform. `draws` is how many uniform random numbers it needs for each image."""

    draws: ClassVar[int] = 0

    @property
    def has_fixed_size(self) -> bool:
        """Whether its results have one size, whatever the size of the images."""
        return getattr(self, "size", None) is not None

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        """Apply the operation. `draws` is [images, self.draws], with numbers in [0, 1)."""
        raise NotImplementedError

    def reach(self, draws: Array, height: int, width: int) -> int:
        """Return how many rows from the top of an image are needed, so decoding can stop there."""
        return height


@dataclass
class Pointwise(Operation):
    """Transforms each value by itself, as `Normalize` does. Channels may be treated differently."""

    transform: Any
    _tables: dict[Any, LookupTable] = field(default_factory=dict, repr=False)

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        canvas.apply(lambda array: from_tensor(self.transform(to_torch(array))), self._tables)
        return canvas


@dataclass
class Padding(Operation):
    """Pads the images. `pil` says whether torchvision would be given a PIL image."""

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
    fill: Any = None  # for padding images that are too small; None leaves them to torchvision

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        shortfalls = [
            max(goal - size, 0) for goal, size in zip(self.size, canvas.size, strict=True)
        ]
        if any(shortfalls):
            if self.fill is None:
                raise Unsupported
            canvas.pad(
                tuple((shortfall, shortfall) for shortfall in shortfalls), "constant", self.fill
            )
        for axis, (goal, size) in enumerate(zip(self.size, canvas.size, strict=True)):
            canvas.crop(axis, (draws[:, axis] * (size - goal + 1)).astype(np.int64), goal)
        return canvas


@dataclass
class CenterCrop(Operation):
    size: tuple[int, int]

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        shortfalls = [
            max(goal - size, 0) for goal, size in zip(self.size, canvas.size, strict=True)
        ]
        if any(shortfalls):
            canvas.pad(
                tuple((shortfall // 2, (shortfall + 1) // 2) for shortfall in shortfalls),
                "constant",
                0,
            )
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
    """Overwrites a random rectangle, as `RandomErasing` does."""

    # Whether to erase, top, left and the seed of the noise; then an area and a ratio per attempt.
    draws = 4 + 2 * _ATTEMPTS
    chance: float
    scale: Pair
    ratio: Pair
    value: Any  # None for noise

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        images = canvas.render()
        height, width = canvas.size
        areas = height * width * _scale_to(self.scale, draws[:, 4::2])
        ratios = np.exp(_scale_to(np.log(self.ratio), draws[:, 5::2]))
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
    """Resizes to `size`, or else the short side to `short`, with the long one at most `longest`."""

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
    # Top and left; then an area and a ratio per attempt.
    draws = 2 + 2 * _ATTEMPTS
    size: tuple[int, int]
    mode: str
    scale: Pair
    ratio: Pair

    def run(self, canvas: Canvas, draws: Array) -> Canvas:
        results = []
        for image, image_draws in zip(canvas.view(), draws.tolist(), strict=True):
            top, left, height, width = self._box(*canvas.size, image_draws)
            part = image[None, :, top : top + height, left : left + width]
            results.append(resized(part, self.size, self.mode))
        return Canvas(results[0] if len(results) == 1 else np.concatenate(results))

    def reach(self, draws: Array, height: int, width: int) -> int:
        top, _, rows, _ = self._box(height, width, draws[: self.draws].tolist())
        return top + rows

    def _box(self, height: int, width: int, draws: list[float]) -> tuple[int, int, int, int]:
        """Choose the top, left, height and width of one image's crop."""
        logs = math.log(self.ratio[0]), math.log(self.ratio[1])
        for first, second in zip(draws[2::2], draws[3::2], strict=True):
            area = height * width * _scale_to(self.scale, first)
            ratio = math.exp(_scale_to(logs, second))
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = draws[0] * (height - rows + 1), draws[1] * (width - columns + 1)
                return int(top), int(left), rows, columns
        # No attempt fits, so take a centre crop with the nearest allowed ratio, as torchvision
        # does.
        rows, columns = height, width
        if width / height < min(self.ratio):
            rows = round(width / min(self.ratio))
        elif width / height > max(self.ratio):
            columns = round(height * max(self.ratio))
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def _scale_to(limits: Any, draws: Any) -> Any:
    return limits[0] + (limits[1] - limits[0]) * draws
