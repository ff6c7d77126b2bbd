"""Turns a function of single bytes, such as `ToTensor` with `Normalize`, into a table."""

from dataclasses import dataclass

import numpy as np

from stoker.arrays import Array

_TOLERANCE = 2e-6  # the error up to which a scale and a shift may replace a table


@dataclass(frozen=True, eq=False)
class LookupTable:
    """A new value for each channel and each of the 256 bytes.

    `affine` is [channels, 2], a scale and a shift, if the table is float32 and affine.
    """

    table: Array
    affine: Array | None

    @staticmethod
    def of(table: Array) -> "LookupTable":
        """Wrap a table of [channels, 256], and find its scale and shift if it has them."""
        table = np.ascontiguousarray(table)
        if table.dtype != np.float32:
            return LookupTable(table, None)
        exact = table.astype(np.float64)
        scale, shift = (exact[:, 255:] - exact[:, :1]) / 255, exact[:, :1]
        is_affine = np.abs(scale * np.arange(256) + shift - exact).max() <= _TOLERANCE
        return LookupTable(table, np.hstack([scale, shift]) if is_affine else None)


def all_bytes(channels: int) -> Array:
    """Return the table that changes nothing."""
    return np.tile(np.arange(256, dtype=np.uint8), (channels, 1))
