"""A batch of images with the work that is still to be done on it, which one kernel then does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, ints
from stoker.batch import buffers

Pointwise = Callable[[Array], Array]


class Unfit(Exception):
    """These images are a case that is left to torchvision."""


class Canvas:
    """`pixels` is [images, channels, height, width], with any strides.

    Pads, crops and flips only rewrite `maps`: for each image and axis, the source of each position,
    or -1 for `fill`. On bytes, a function of each value only rewrites `table`, which holds its
    results for all 256. So the values are those of torchvision's own arithmetic.
    """

    def __init__(self, pixels: Array) -> None:
        self._reset(pixels)

    def _reset(self, pixels: Array) -> None:
        self.pixels = pixels
        self.maps: list[Ints | None] = [None, None]
        self.table: Array | None = None
        self.fill: Array | None = None

    @property
    def size(self) -> tuple[int, int]:
        height, width = (
            self.pixels.shape[2 + axis] if known is None else known.shape[1]
            for axis, known in enumerate(self.maps)
        )
        return height, width

    def map(self, axis: int) -> Ints:
        known, size = self.maps[axis], self.pixels.shape[2 + axis]
        return np.tile(np.arange(size), (len(self.pixels), 1)) if known is None else known

    def pad(self, sides: tuple[tuple[int, int], ...], mode: str, value: Any) -> None:
        if mode == "constant":
            dtype = (self.pixels if self.table is None else self.table).dtype
            fill = np.resize(value, self.pixels.shape[1]).astype(dtype)
            if np.size(value) not in (1, len(fill)) or (
                dtype.kind in "biu" and (fill != np.resize(value, len(fill))).any()
            ):
                raise Unfit
            if self.fill is not None and (self.fill != fill).any():
                self.render()
            self.fill = fill
        for axis, (size, pair) in enumerate(zip(self.size, sides, strict=True)):
            if mode in ("reflect", "symmetric") and max(pair) >= size:
                raise Unfit
            if mode == "constant":
                padded = np.full((len(self.pixels), size + sum(pair)), -1)
                padded[:, pair[0] : pair[0] + size] = self.map(axis)
                self.maps[axis] = padded
            else:
                self.maps[axis] = self.map(axis)[:, np.pad(np.arange(size), pair, mode)]  # type: ignore[call-overload]

    def crop(self, axis: int, starts: Ints, size: int) -> None:
        places, known = starts[:, None] + np.arange(size), self.maps[axis]
        self.maps[axis] = places if known is None else np.take_along_axis(known, places, 1)

    def flip(self, axis: int, chosen: Array) -> None:
        known = self.map(axis)
        self.maps[axis] = np.where(chosen[:, None], known[:, ::-1], known)

    def apply(self, function: Pointwise, tables: dict[Any, Array]) -> None:
        """`tables` is where the caller keeps this function's results from batch to batch."""
        if self.pixels.dtype != np.uint8:
            self._reset(function(self.render()))
            return
        ramp = (
            np.tile(np.arange(256, dtype=np.uint8), (self.pixels.shape[1], 1))
            if self.table is None
            else self.table
        )
        given = ramp if self.fill is None else np.column_stack([ramp, self.fill])
        key = given.dtype, given.shape, given.tobytes()
        if key not in tables:
            tables[key] = function(given[None, :, None].copy())[0, :, 0]
        self.table = np.ascontiguousarray(tables[key][:, :256])
        self.fill = None if self.fill is None else tables[key][:, 256].copy()

    def view(self) -> Array:
        """The images as they now are, in any strides."""
        idle = self.table is None and all(known is None for known in self.maps)
        return self.pixels if idle else self.render()

    def render(self, out: Array | None = None) -> Array:
        """The images as they now are, in C order and in memory of their own."""
        pixels, table = self.pixels, self.table
        dtype = (pixels if table is None else table).dtype
        out = buffers.empty((*pixels.shape[:2], *self.size), dtype) if out is None else out
        if out.shape != (*pixels.shape[:2], *self.size) or out.dtype != dtype or dtype.itemsize > 8:
            raise Unfit
        if min(pixels.strides) < 0 or not pixels.flags.aligned:
            pixels = np.ascontiguousarray(pixels)
        if out.size:
            # Values are only moved, so one kernel for each width serves all types.
            bits, steps = f"u{dtype.itemsize}", ints(pixels.strides) // pixels.itemsize
            reach = int(steps @ (ints(pixels.shape) - 1)) + 1
            flat = np.lib.stride_tricks.as_strided(
                pixels.view(f"u{pixels.itemsize}"), (reach,), (pixels.itemsize,)
            )
            table = np.empty((out.shape[1], 0), dtype) if table is None else table
            fill = np.zeros(out.shape[1], dtype) if self.fill is None else self.fill
            maps = ints(self.map(0)), ints(self.map(1))
            kernels.pixels.remap(
                flat, steps, *maps, table.view(bits), fill.view(bits), out.view(bits)
            )
        self._reset(out)
        return out
