"""Mixes and resamples sounds, which are [frames, channels] of int16 or float32."""

import math
from collections.abc import Callable
from itertools import product
from typing import TypeVar

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints, slices
from stoker.importing import import_extra

# In samples at the lower rate. soxr's filter reaches about 100 of them to each side.
_BLOCK, _MARGIN = 3840, 160
_BLOCKS_PER_CALL = 128
LEAST_RATE, MOST_RATE = 100, 10**6  # beyond these, a rate to be resampled is a damaged header's

Length = TypeVar("Length", int, Ints)


def described(samples: Array) -> Ints:
    """Return the row by which `kernels.audio` takes contiguous samples, which must stay alive."""
    return ints([address(samples), samples.itemsize, samples.shape[1], len(samples)])


def to_floats(samples: Array, out: Array, is_mono: bool) -> None:
    """Fill `out`, which is contiguous, with [channels, frames] or with their mean."""
    samples = np.ascontiguousarray(samples)
    kernels.audio.to_floats(described(samples)[None], ints([address(out)]), is_mono)


def resampled_length(frames: Length, source: Length, target: int) -> Length:
    """As soxr rounds it."""
    return (2 * frames * target + source) // (2 * source)


def resample(
    read: Callable[[int, int], Array],
    frames: int,
    rates: tuple[int, int],
    wanted: range,
    is_mono: bool,
) -> Array:
    """Return the `wanted` frames at the second rate, of a sound whose frames `read` gives.

    soxr's rounding depends on where its input starts. So a sound is always resampled in the same
    blocks, and a crop is the slice of the whole bit for bit. A block starts at a time that both
    rates have a sample for, and has margins that are thrown away.
    """
    soxr = import_extra("soxr", "audio", "Resampling")
    source_unit, target_unit = (rate // math.gcd(*rates) for rate in rates)
    units, margin = (-(-size // min(source_unit, target_unit)) for size in (_BLOCK, _MARGIN))
    units = max(units, margin + 1)
    first, stop = wanted.start // (units * target_unit), -(-wanted.stop // (units * target_unit))
    # The first block has no margin before it, since soxr treats a start unlike silence.
    starts = [max(block * units - margin, 0) for block in range(first, stop)]
    length = (units + 2 * margin) * source_unit
    low, high = starts[0] * source_unit, starts[-1] * source_unit + length
    samples = read(low, min(high, frames))
    floats = np.empty((1 if is_mono else samples.shape[1], len(samples)), np.float32)
    to_floats(samples, floats, is_mono)
    out = np.empty((stop - first, units * target_unit, len(floats)), np.float32)
    for channel, some in product(range(len(floats)), slices(stop - first, _BLOCKS_PER_CALL)):
        blocks = np.zeros((some.stop - some.start, length), np.float32)
        for block, start in zip(blocks, starts[some], strict=True):
            inside = floats[channel, start * source_unit - low :][:length]
            block[: len(inside)] = inside
        # As channels of one call, the blocks share the making of the filter.
        made = soxr.resample(blocks.T, *rates).T
        out[some, :, channel] = made[:, margin * target_unit :][:, : out.shape[1]]
        if not starts[some.start]:
            out[0, :, channel] = made[0, : out.shape[1]]
    return out.reshape(-1, len(floats))[wanted.start - first * out.shape[1] :][: len(wanted)]
