"""Passes that change the colours of float32 images, by torchvision's formulas for tensors.

The first number of a pass is its factor or level, and the second is the value of white: 1, or 255
for bytes, which torchvision turns into floats and back around each of these.
"""

import math
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.image.passes import CONSTANTS, KEPT, WRITTEN, image_pass, job_at, number, planes
from stoker.kernels.native import array_at, inline


@inline
def clipped(value: Any, white: Any) -> Any:
    """Clip to `[0, white]`. A NaN stays NaN, as in torch."""
    return np.float32(0) if value < 0 else white if value > white else value


@inline
def _numbers(job: Ints) -> Any:
    return np.float32(number(job, 0)), np.float32(1 - number(job, 0)), np.float32(number(job, 1))


@inline
def _grey(source: Array, at: int, white: Any) -> Any:
    if len(source) == 1:
        return source[0, at]
    grey = source[0, at] * np.float32(0.2989) + source[1, at] * np.float32(0.587)
    grey += source[2, at] * np.float32(0.114)
    return grey if white == 1 else np.floor(grey)


@inline
def _blend_with_level(job: Ints, level: Any) -> None:
    (source, target), (factor, rest, white) = planes(job, np.float32), _numbers(job)
    for c in range(len(source)):
        for at in range(source.shape[1]):
            target[c, at] = clipped(source[c, at] * factor + level * rest, white)


@image_pass()
def brightness(address: int) -> int:
    _blend_with_level(job_at(address), np.float32(0))
    return WRITTEN


@image_pass()
def contrast(address: int) -> int:
    job = job_at(address)
    source, white, total = planes(job, np.float32)[0], _numbers(job)[2], 0.0
    for at in range(source.shape[1]):
        total += _grey(source, at, white)
    _blend_with_level(job, np.float32(total / source.shape[1]))
    return WRITTEN


@image_pass()
def saturation(address: int) -> int:
    job = job_at(address)
    (source, target), (factor, rest, white) = planes(job, np.float32), _numbers(job)
    if len(source) == 1:
        return KEPT
    for c in range(3):
        for at in range(source.shape[1]):
            target[c, at] = clipped(source[c, at] * factor + _grey(source, at, white) * rest, white)
    return WRITTEN


@image_pass()
def grayscale(address: int) -> int:
    job = job_at(address)
    (source, target), white = planes(job, np.float32), _numbers(job)[2]
    for c in range(len(target)):
        for at in range(source.shape[1]):
            target[c, at] = _grey(source, at, white)
    return WRITTEN


@inline
def _channel_of_hue(sixths: Any, phase: int, high: Any, spread: Any, white: Any) -> Any:
    """Return a channel that starts to fall `phase` sixths of a turn before the hue 0."""
    six, one = np.float32(6), np.float32(1)
    place = sixths + np.float32(phase)
    place -= six * np.floor(place / six)
    value = high - spread * clipped(min(place, np.float32(4) - place), one)
    # For bytes, torchvision scales [0, 1] by just under 256 before it truncates.
    return clipped(value, white) * (one if white == 1 else np.float32(255.999 / 255))


@image_pass()
def hue(address: int) -> int:
    job = job_at(address)
    (source, target), (shift, _, white) = planes(job, np.float32), _numbers(job)
    if len(source) == 1:
        return KEPT
    for at in range(source.shape[1]):
        red, green, blue = source[0, at], source[1, at], source[2, at]
        high = max(red, green, blue)
        spread = high - min(red, green, blue)
        lead = green - blue if red == high else blue - red if green == high else red - green
        sector = np.float32(0 if red == high else 2 if green == high else 4)
        sixths = sector + (lead / spread if spread else lead) + np.float32(6) * shift
        target[0, at] = _channel_of_hue(sixths, 5, high, spread, white)
        target[1, at] = _channel_of_hue(sixths, 3, high, spread, white)
        target[2, at] = _channel_of_hue(sixths, 1, high, spread, white)
    return WRITTEN


@image_pass()
def solarize(address: int) -> int:
    job = job_at(address)
    (source, target), (threshold, _, white) = planes(job, np.float32), _numbers(job)
    for c in range(len(source)):
        for at in range(source.shape[1]):
            target[c, at] = white - source[c, at] if source[c, at] >= threshold else source[c, at]
    return WRITTEN


@image_pass()
def posterize(address: int) -> int:
    job = job_at(address)
    (source, target), levels = planes(job, np.float32), np.float32(1 << int(number(job, 0)))
    for c in range(len(source)):
        for at in range(source.shape[1]):
            level = clipped(np.floor(source[c, at] * levels), levels - np.float32(1))
            target[c, at] = level / levels
    return WRITTEN


@image_pass()
def autocontrast(address: int) -> int:
    job = job_at(address)
    (source, target), white = planes(job, np.float32), _numbers(job)[2]
    for c in range(len(source)):
        plane, low, high = source[c], source[c, 0], source[c, 0]
        for value in plane:
            low, high = min(low, value), value if math.isnan(value) else max(high, value)
        unit = (high - low) * np.float32(1 / white) if high != low else np.float32(1)
        low = low if high != low else np.float32(0)
        for at in range(len(plane)):
            target[c, at] = clipped((plane[at] - low) / unit, white)
    return WRITTEN


@image_pass()
def normalize(address: int) -> int:
    """Constants: a float32 mean and deviation for each channel."""
    job = job_at(address)
    source, target = planes(job, np.float32)
    constants = array_at(job[CONSTANTS], (len(source), 2), np.float32)
    for c in range(len(source)):
        mean, deviation = constants[c, 0], constants[c, 1]
        for at in range(source.shape[1]):
            target[c, at] = (source[c, at] - mean) / deviation
    return WRITTEN


@image_pass()
def to_bytes(address: int) -> int:
    """Numbers: a scale, and whether to round and not truncate."""
    job = job_at(address)
    source, target = planes(job, np.float32)[0], planes(job, np.uint8)[1]
    scale, rounds = np.float32(number(job, 0)), number(job, 1)
    for c in range(len(source)):
        for at in range(source.shape[1]):
            value = clipped(source[c, at] * scale, np.float32(255))
            target[c, at] = np.int32(np.rint(value) if rounds else value)
    return WRITTEN
