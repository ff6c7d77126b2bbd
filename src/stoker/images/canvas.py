"""Records pads, crops, flips and lookups on a batch of images, and applies them in one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, ints
from stoker.batch import buffers

_TOLERANCE = 2e-6  # the error up to which a scale and a shift may replace a lookup table


class Unsupported(Exception):
    """The fused path cannot handle these images, so torchvision must transform them."""


@dataclass(frozen=True, eq=False)
class LookupTable:
    """The result of a pointwise transform for each channel and each of the 256 byte values.

    `table` is [channels, 256]. `lines` is [channels, 2], a scale and a shift, if the table is
    float32 and affine. Otherwise it has no columns.
    """

    table: Array
    lines: Array

    @staticmethod
    def of(table: Array) -> "LookupTable":
        """Wrap a table, and find its scale and shift if it has them."""
        if table.dtype != np.float32:
            return LookupTable(table, np.empty((len(table), 0)))
        exact = table.astype(np.float64)
        scale, shift = (exact[:, 255:] - exact[:, :1]) / 255, exact[:, :1]
        is_affine = np.allclose(scale * np.arange(256) + shift, exact, rtol=0, atol=_TOLERANCE)
        return LookupTable(table, np.hstack([scale, shift])[:, : 2 * is_affine].copy())


class Canvas:
    """A batch of images with pending operations, which `render` applies in one pass.

    `pixels` is [images, channels, height, width], with any strides. An `axis` is 0 for the height
    and 1 for the width.

    A pad only changes `_index_maps`: for each axis, the source of each position, or -1 for `_fill`.
    A crop or flip only changes `_walks`: where each image starts in a map, and in which direction
    it goes. On uint8, a pointwise function only changes `lookup`.
    """

    def __init__(self, pixels: Array) -> None:
        self._reset(pixels)

    def _reset(self, pixels: Array) -> None:
        self.pixels, self.size = pixels, (pixels.shape[2], pixels.shape[3])
        self.lookup: LookupTable | None = None
        self._index_maps: list[Ints] | None = None
        self._walks: Ints | None = None
        self._fill: Array | None = None

    def pad(self, sides: tuple[tuple[int, int], ...], mode: str, value: Any) -> None:
        """Pad each axis by its `(before, after)` in `sides`. `mode` is one of `np.pad`'s."""
        # The kernel pads once, before it crops and flips, and passes the fill through the lookup
        # table. Any other order needs a pass of its own.
        if self._index_maps or self._walks is not None or (self.lookup and mode == "constant"):
            self.render()
        if mode == "constant":
            wanted = np.resize(value, self.pixels.shape[1])
            self._fill = fill = wanted.astype(self.pixels.dtype)
            altered = fill.dtype.kind in "biu" and (fill != wanted).any()
            if altered or np.size(value) not in (1, len(fill)):
                raise Unsupported
        self._index_maps = []
        for size, (before, after) in zip(self.size, sides, strict=True):
            if mode == "constant":
                self._index_maps.append(ints([-1] * before + list(range(size)) + [-1] * after))
            else:
                self._index_maps.append(np.pad(np.arange(size), (before, after), mode))  # type: ignore[call-overload]
        self.size = len(self._index_maps[0]), len(self._index_maps[1])

    def crop(self, axis: int, starts: Ints | int, size: int) -> None:
        """Keep `size` positions of an axis, from one start for all images or one for each."""
        walks = self._ensure_walks()[:, axis]
        walks[:, 0] += starts * walks[:, 1]
        self.size = (size, self.size[1]) if axis == 0 else (self.size[0], size)

    def flip(self, axis: int, chosen: Array) -> None:
        """Reverse an axis of the images where the mask `chosen` is true."""
        walks = self._ensure_walks()[:, axis]
        walks[:, 0] += chosen * (self.size[axis] - 1) * walks[:, 1]
        walks[:, 1] *= 1 - 2 * chosen

    def apply(self, function: Callable[[Array], Array], cache: dict[Any, LookupTable]) -> None:
        """Apply a pointwise function: through a lookup table on uint8, and otherwise at once.

        `cache` is where the caller keeps this function's tables from batch to batch.
        """
        if self.pixels.dtype != np.uint8:
            self._reset(function(self.render()))
            return
        key = self.lookup or self.pixels.shape[1]
        if key not in cache:
            identity = np.tile(np.arange(256, dtype=np.uint8), (self.pixels.shape[1], 1))
            given = (self.lookup.table if self.lookup else identity)[None, :, None].copy()
            cache[key] = LookupTable.of(np.ascontiguousarray(function(given)[0, :, 0]))
        if len(cache[key].table) != self.pixels.shape[1]:  # one channel, broadcast to several
            raise Unsupported
        self.lookup = cache[key]

    def view(self) -> Array:
        """Return the images in any strides, rendering them only if operations are pending."""
        pending = self.lookup or self._index_maps or self._walks is not None
        return self.render() if pending else self.pixels

    def render(self, out: Array | None = None) -> Array:
        """Apply the pending operations, and return the images in `out` or a new C-ordered array."""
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
        source_type, target_type = f"u{pixels.itemsize}", f"u{dtype.itemsize}"
        item_strides = ints(pixels.strides) // pixels.itemsize
        span = int(item_strides @ (ints(pixels.shape) - 1)) + 1
        flat = np.lib.stride_tricks.as_strided(
            pixels.view(source_type), (span,), (pixels.itemsize,)
        )
        ys, xs = self._index_maps or map(np.arange, pixels.shape[2:])
        fill = (
            np.zeros(shape[1], source_type) if self._fill is None else self._fill.view(source_type)
        )
        tables = lookup.table.view(target_type), lookup.lines
        kernels.pixels.remap(
            flat, item_strides, ys, xs, self._ensure_walks(), fill, *tables, out.view(target_type)
        )
        self._reset(out)
        return out

    def _ensure_walks(self) -> Ints:
        """Return [images, axis, (start, direction)], which starts out as no crop and no flip."""
        if self._walks is None:
            self._walks = np.zeros((len(self.pixels), 2, 2), np.int64)
            self._walks[..., 1] = 1
        return self._walks
