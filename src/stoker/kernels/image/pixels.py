"""Passes that move values of any type, or look bytes up: crops, flips, padding and `Normalize`."""

from typing import Any

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.image.passes import (
    ADDRESS,
    CHANNEL_STEP,
    CHANNELS,
    COLUMN_STEP,
    CONSTANTS,
    HEIGHT,
    IS_LAST,
    ITEM,
    KEPT,
    NEW_HEIGHT,
    NEW_WIDTH,
    ROW_STEP,
    SCRATCH,
    TARGET,
    VIEW,
    WIDTH,
    WRITTEN,
    image_pass,
    job_at,
    number,
    planes,
)
from stoker.kernels.native import array_at, inline, move, start_of
from stoker.kernels.vectors import move_stepping, split_quads, stream_scaled

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
# Which source pixel is the nearest: to Pillow, and to torch's two modes.
NEAREST_RULES = ("pillow", "nearest", "nearest-exact")


@inline
def move_item(target: int, source: int, item: int) -> None:
    """Copy one value. Each branch has a constant size, and so needs no call of `memcpy`."""
    if item == 1:
        move(target, source, 1)
    elif item == 4:
        move(target, source, 4)
    elif item == 8:
        move(target, source, 8)
    else:
        move(target, source, 2)


@inline
def _copy_bytes(target: int, pitch: int, source: int, job: Ints, rows: int, count: int) -> None:
    """Copy `count` bytes from each row, 16 at a time. The last 16 may overlap the ones before."""
    row_step, step = job[ROW_STEP], job[COLUMN_STEP]
    for y in range(rows):
        done = 0
        while done < count:
            at, done = min(done, count - 16), done + 16
            to_address, from_address = target + y * pitch + at, source + y * row_step + at * step
            # `move_stepping` needs its step at compile time.
            if step == 1:
                move_stepping(to_address, from_address, 1)
            elif step == -1:
                move_stepping(to_address, from_address, -1)
            elif step == 3:
                move_stepping(to_address, from_address, 3)
            else:
                move_stepping(to_address, from_address, -3)


@inline
def _copy_rows(target: int, pitch: int, source: int, job: Ints, rows: int, count: int) -> None:
    """Copy a rectangle of one channel of the job's view to rows that lie `pitch` bytes apart."""
    item, row_step, step = job[ITEM], job[ROW_STEP], job[COLUMN_STEP]
    # A step of 1 is a planar image, 3 is interleaved RGB, and a negative one is a flip.
    if item == 1 and count >= 16 and abs(step) in (1, 3):
        _copy_bytes(target, pitch, source, job, rows, count)
        return
    for y in range(rows):
        if step == item:
            move(target + y * pitch, source + y * row_step, count * item)
        else:
            for x in range(count):
                move_item(target + y * pitch + x * item, source + y * row_step + x * step, item)


@image_pass(VIEW)
def gather(address: int) -> int:
    """Make the image contiguous, with its channels first."""
    job = job_at(address)
    height, pitch = job[HEIGHT], job[WIDTH] * job[ITEM]
    for c in range(job[CHANNELS]):
        source = job[ADDRESS] + c * job[CHANNEL_STEP]
        _copy_rows(job[TARGET] + c * height * pitch, pitch, source, job, height, job[WIDTH])
    return WRITTEN


@image_pass(VIEW)
def permute(address: int) -> int:
    """Numbers: for each new channel, the old one that it is."""
    job = job_at(address)
    height, pitch = job[HEIGHT], job[WIDTH] * job[ITEM]
    for c in range(job[CHANNELS]):
        source = job[ADDRESS] + int(number(job, c)) * job[CHANNEL_STEP]
        _copy_rows(job[TARGET] + c * height * pitch, pitch, source, job, height, job[WIDTH])
    return WRITTEN


@image_pass(VIEW)
def gather_rgbx(address: int) -> int:
    """`gather` for a whole RGB image as Pillow holds it, with four bytes a pixel."""
    job = job_at(address)
    size = job[HEIGHT] * job[WIDTH]
    source, target = job[ADDRESS], job[TARGET]
    for at in range(0, size - 15, 16):
        split_quads(target + at, size, source + 4 * at)
    for at in range(size - size % 16, size):
        for c in range(3):
            move(target + c * size + at, source + 4 * at + c, 1)
    return WRITTEN


@image_pass(VIEW)
def crop(address: int) -> int:
    """Numbers: the top and the left of a window that lies inside the image."""
    job = job_at(address)
    job[ADDRESS] += int(number(job, 0)) * job[ROW_STEP] + int(number(job, 1)) * job[COLUMN_STEP]
    job[HEIGHT], job[WIDTH] = job[NEW_HEIGHT], job[NEW_WIDTH]
    return KEPT


@image_pass(VIEW)
def flip(address: int) -> int:
    """Numbers: the axis, which is 0 for the height and 1 for the width."""
    job = job_at(address)
    axis = int(number(job, 0))
    job[ADDRESS] += (job[HEIGHT + axis] - 1) * job[ROW_STEP + axis]
    job[ROW_STEP + axis] *= -1
    return KEPT


@inline
def _mirrored(position: int, size: int, mode: int) -> int:
    """Return the position inside an axis that padding repeats at `position`, as `np.pad` does."""
    if mode == 1 or size == 1 or 0 <= position < size:
        return min(max(position, 0), size - 1)
    repeats_edge = mode - 2
    period = 2 * (size - 1 + repeats_edge)
    position %= period
    return position if position < size else period - repeats_edge - position


@inline
def _fill_plane(target: int, size: int, value: int, item: int) -> None:
    if item == 1:
        array_at(target, size, np.uint8)[:] = array_at(value, 1, np.uint8)[0]
    else:
        for at in range(size):
            move_item(target + at * item, value, item)


@image_pass(VIEW)
def window(address: int) -> int:
    """Pad and crop at once.

    Numbers: the top and the left of a window, which may reach outside the image, and the index of
    a padding mode. Constants: the fill value of each channel.
    """
    job = job_at(address)
    top, left, mode = int(number(job, 0)), int(number(job, 1)), int(number(job, 2))
    height, width, item = job[NEW_HEIGHT], job[NEW_WIDTH], job[ITEM]
    y0, y1 = max(-top, 0), min(job[HEIGHT] - top, height)
    x0, x1 = max(-left, 0), min(job[WIDTH] - left, width)
    for c in range(job[CHANNELS]):
        source = job[ADDRESS] + c * job[CHANNEL_STEP]
        target = job[TARGET] + c * height * width * item
        if mode == 0:
            _fill_plane(target, height * width, job[CONSTANTS] + c * item, item)
        for y in range(height if mode else 0):
            row = source + _mirrored(top + y, job[HEIGHT], mode) * job[ROW_STEP]
            inside = y0 <= y < y1 and x0 < x1
            for start, stop in ((0, x0), (x1, width)) if inside else ((0, width), (0, 0)):
                for x in range(start, stop):
                    column = _mirrored(left + x, job[WIDTH], mode) * job[COLUMN_STEP]
                    move_item(target + (y * width + x) * item, row + column, item)
        if x0 < x1:
            corner = source + (top + y0) * job[ROW_STEP] + (left + x0) * job[COLUMN_STEP]
            _copy_rows(
                target + (y0 * width + x0) * item, width * item, corner, job, y1 - y0, x1 - x0
            )
    return WRITTEN


@inline
def _nearest_offsets(size: int, step: int, rule: int, out: Ints) -> None:
    """Fill in the source offset of each new position on an axis, with each library's rounding."""
    scale = size / len(out)
    narrow, position = np.float32(size) / np.float32(len(out)), scale * 0.5
    for at in range(len(out)):
        found = position if rule == 0 else np.float32((at + 0.5 * (rule - 1)) * narrow)
        out[at] = min(int(found), size - 1) * step
        position += scale


@image_pass(VIEW)
def resize_nearest(address: int) -> int:
    """Numbers: the index of a rule in `NEAREST_RULES`. Scratch: 8 bytes a new row and column."""
    job = job_at(address)
    rule, item, target = int(number(job, 0)), job[ITEM], job[TARGET]
    rows = array_at(job[SCRATCH], job[NEW_HEIGHT], np.int64)
    columns = array_at(job[SCRATCH] + rows.nbytes, job[NEW_WIDTH], np.int64)
    _nearest_offsets(job[HEIGHT], job[ROW_STEP], rule, rows)
    _nearest_offsets(job[WIDTH], job[COLUMN_STEP], rule, columns)
    for c in range(job[CHANNELS]):
        for row in rows:
            source = job[ADDRESS] + c * job[CHANNEL_STEP] + row
            for column in columns:
                move_item(target, source + column, item)
                target += item
    return WRITTEN


@image_pass()
def erase(address: int) -> int:
    """Numbers: a rectangle's top, left, height and width. Constants: each channel's value."""
    job = job_at(address)
    height, width, item = job[HEIGHT], job[WIDTH], job[ITEM]
    move(job[TARGET], job[ADDRESS], job[CHANNELS] * height * width * item)
    top, left = int(number(job, 0)), int(number(job, 1))
    for c in range(job[CHANNELS]):
        for y in range(top, top + int(number(job, 2))):
            start = job[TARGET] + ((c * height + y) * width + left) * item
            _fill_plane(start, int(number(job, 3)), job[CONSTANTS] + c * item, item)
    return WRITTEN


@image_pass()
def look_up(address: int) -> int:
    """Numbers: the size of a new value. Constants: 256 new values for each channel."""
    job = job_at(address)
    source, item = planes(job, np.uint8)[0], int(number(job, 0))
    for c in range(len(source)):
        plane, table = source[c], job[CONSTANTS] + c * 256 * item
        target = job[TARGET] + c * len(plane) * item
        for at in range(len(plane) if item == 4 else 0):  # by far the commonest
            move(target + at * 4, table + plane[at] * 4, 4)
        for at in range(len(plane) if item != 4 else 0):
            move_item(target + at * item, table + plane[at] * item, item)
    return WRITTEN


@inline
def _look_up_rows(job: Ints, item: Any) -> None:
    channels, height, width = job[CHANNELS], job[HEIGHT], job[WIDTH]
    table = array_at(job[CONSTANTS], (256, channels), item)
    target = array_at(job[TARGET], (height, width, channels), item)
    for y in range(height):
        for c in range(channels):
            source, step = (
                job[ADDRESS] + y * job[ROW_STEP] + c * job[CHANNEL_STEP],
                job[COLUMN_STEP],
            )
            for x in range(width):
                target[y, x, c] = table[array_at(source + x * step, 1, np.uint8)[0], c]


@image_pass(VIEW)
def look_up_interleaved(address: int) -> int:
    """Like `look_up`, but the table and the result have the channels last, as NumPy's images do."""
    job = job_at(address)
    if number(job, 0) == 4:
        _look_up_rows(job, np.uint32)
    else:
        _look_up_rows(job, np.uint64)
    return WRITTEN


@inline
def _scale_part(plane: Array, coefficients: Any, out: Array) -> None:
    for at in range(len(plane)):
        x = np.float32(plane[at])
        out[at] = x * coefficients[0] + (x * coefficients[1] + coefficients[2])


@image_pass()
def scale(address: int) -> int:
    """Turn bytes into float32. Constants: a float64 scale and shift for each channel.

    The scale is split so that a byte times its first 16 bits is exact in float32. That is as quick
    as one product, and makes `ToTensor` give exactly the values that dividing by 255 gives.
    """
    job = job_at(address)
    source, target = planes(job, np.uint8)[0], planes(job, np.float32)[1]
    lines = array_at(job[CONSTANTS], (len(source), 2), np.float64)
    for c in range(len(source)):
        plane, out, factor = source[c], target[c], lines[c, 0]
        # Veltkamp's split: multiplying by 2**8 + 1 leaves the upper 16 of 24 bits in `coarse`.
        wide = np.float32(factor) * np.float32(257)
        coarse = wide - (wide - np.float32(factor))
        coefficients = (coarse, np.float32(factor - coarse), np.float32(lines[c, 1]))
        # The last pass writes whole cache lines with stores that bypass the CPU's caches. An
        # earlier pass does not, since the next one is about to read its result.
        head = min(-start_of(out) % 64 // 4, len(out)) if job[IS_LAST] else len(out)
        tail = head + (len(out) - head) // 16 * 16
        for at in range(head, tail, 16):
            stream_scaled(start_of(out) + 4 * at, start_of(plane) + at, coefficients)
        _scale_part(plane[:head], coefficients, out[:head])
        _scale_part(plane[tail:], coefficients, out[tail:])
    return WRITTEN
