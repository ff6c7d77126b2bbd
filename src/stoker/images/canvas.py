"""A batch of images with the work that is still to be done on it, which one kernel then does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, ints
from stoker.batch import buffers

_TOLERANCE = 2e-6  # within which a straight line stands in for a table


class Unsupported(Exception):
    """These images are a case that is left to torchvision."""


@dataclass(frozen=True, eq=False)
class LookupTable:
    """What each byte becomes, by channel; and the same as a scale and a shift, if it is that."""

    table: Array
    lines: Array

    @staticmethod
    def of(table: Array) -> "LookupTable":
        if table.dtype != np.float32:
            return LookupTable(table, np.empty((len(table), 0)))
        exact = table.astype(np.float64)
        scale, shift = (exact[:, 255:] - exact[:, :1]) / 255, exact[:, :1]
        straight = np.allclose(scale * np.arange(256) + shift, exact, rtol=0, atol=_TOLERANCE)
        return LookupTable(table, np.hstack([scale, shift])[:, : 2 * straight].copy())


class Canvas:
    """`pixels` is [images, channels, height, width], with any strides.

    A pad only rewrites `_maps`: for each axis, the source of each position, or -1 for `_fill`. A
    crop or flip only rewrites `_places`: where each image starts in a map, and which way it goes.
    On bytes, a function of each value only rewrites `lookup`, its results for all 256.
    """

    def __init__(self, pixels: Array) -> None:
        self._reset(pixels)

    def _reset(self, pixels: Array) -> None:
        self.pixels, self.size = pixels, (pixels.shape[2], pixels.shape[3])
        self.lookup: LookupTable | None = None
        self._maps: list[Ints] | None = None
        self._places: Ints | None = None
        self._fill: Array | None = None

    def pad(self, sides: tuple[tuple[int, int], ...], mode: str, value: Any) -> None:
        if self._maps or self._places is not None or (self.lookup and mode == "constant"):
            self.render()
        if mode == "constant":
            wanted = np.resize(value, self.pixels.shape[1])
            self._fill = fill = wanted.astype(self.pixels.dtype)
            altered = fill.dtype.kind in "biu" and (fill != wanted).any()
            if altered or np.size(value) not in (1, len(fill)):
                raise Unsupported
        self._maps = []
        for size, (before, after) in zip(self.size, sides, strict=True):
            if mode == "constant":
                self._maps.append(ints([-1] * before + list(range(size)) + [-1] * after))
            else:
                self._maps.append(np.pad(np.arange(size), (before, after), mode))  # type: ignore[call-overload]
        self.size = len(self._maps[0]), len(self._maps[1])

    def crop(self, axis: int, starts: Ints | int, size: int) -> None:
        places = self._walks()[:, axis]
        places[:, 0] += starts * places[:, 1]
        self.size = (size, self.size[1]) if axis == 0 else (self.size[0], size)

    def flip(self, axis: int, chosen: Array) -> None:
        places = self._walks()[:, axis]
        places[:, 0] += chosen * (self.size[axis] - 1) * places[:, 1]
        places[:, 1] *= 1 - 2 * chosen

    def apply(self, function: Callable[[Array], Array], known: dict[Any, LookupTable]) -> None:
        """`known` is where the caller keeps this function's results from batch to batch."""
        if self.pixels.dtype != np.uint8:
            self._reset(function(self.render()))
            return
        key = self.lookup or self.pixels.shape[1]
        if key not in known:
            ramp = np.tile(np.arange(256, dtype=np.uint8), (self.pixels.shape[1], 1))
            given = (self.lookup.table if self.lookup else ramp)[None, :, None].copy()
            known[key] = LookupTable.of(np.ascontiguousarray(function(given)[0, :, 0]))
        if len(known[key].table) != self.pixels.shape[1]:  # one channel, broadcast to several
            raise Unsupported
        self.lookup = known[key]

    def view(self) -> Array:
        """The images as they now are, in any strides."""
        pending = self.lookup or self._maps or self._places is not None
        return self.render() if pending else self.pixels

    def render(self, out: Array | None = None) -> Array:
        """The images as they now are, in C order and in memory of their own."""
        pixels, shape = self.pixels, (*self.pixels.shape[:2], *self.size)
        lookup = self.lookup or LookupTable.of(
            np.empty((shape[1], 0), f"u{min(pixels.itemsize, 8)}")
        )
        dtype = (self.lookup.table if self.lookup else pixels).dtype
        out = buffers.empty(shape, dtype) if out is None else out
        if out.shape != shape or out.dtype != dtype or dtype.itemsize > 8 or not pixels.size:
            raise Unsupported
        if min(pixels.strides) < 0 or not pixels.flags.aligned:
            pixels = np.ascontiguousarray(pixels)
        # Values are only moved or looked up, so one kernel for each width serves all types.
        before, after = f"u{pixels.itemsize}", f"u{dtype.itemsize}"
        steps = ints(pixels.strides) // pixels.itemsize
        reach = int(steps @ (ints(pixels.shape) - 1)) + 1
        flat = np.lib.stride_tricks.as_strided(pixels.view(before), (reach,), (pixels.itemsize,))
        ys, xs = self._maps or map(np.arange, pixels.shape[2:])
        fill = np.zeros(shape[1], before) if self._fill is None else self._fill.view(before)
        tables = lookup.table.view(after), lookup.lines
        kernels.pixels.remap(flat, steps, ys, xs, self._walks(), fill, *tables, out.view(after))
        self._reset(out)
        return out

    def _walks(self) -> Ints:
        if self._places is None:
            self._places = np.zeros((len(self.pixels), 2, 2), np.int64)
            self._places[..., 1] = 1
        return self._places
