"""Undoes one filter (compression, byte shuffle or checksum) on many small blocks in one call.

Block `i` is `sizes[i]` bytes at the address `sources[i]`. Its result goes to `targets[i]`, which
has `room` bytes. Each kernel replaces `sizes` with the sizes of the results, or with -1 where a
block is bad.
"""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import array_at, call, inline, kernel, move

DEFLATE, LZF, ZSTD, BLOSC, GZIP = range(5)


def decompress(
    codec: int, functions: Ints, sources: Ints, sizes: Ints, targets: Ints, room: int
) -> None:
    """Decompress each block by calling the codec's C library.

    `functions` holds the address of the decode function. For deflate and gzip, it is followed by
    those that allocate and free a decompressor.
    """
    _decompress(codec, functions, sources, sizes, targets, room, np.zeros(1, np.int64))


@kernel
def _decompress(
    codec: int,
    functions: Ints,
    sources: Ints,
    sizes: Ints,
    targets: Ints,
    room: int,
    size_out: Ints,
) -> None:
    """Run `decompress`. `size_out` is one zeroed integer of scratch space, for C to write to."""
    decode = functions[0]
    state = call(functions[1], ()) if codec in (DEFLATE, GZIP) else 0
    for i in range(len(sources)):
        source, size, target = sources[i], sizes[i], targets[i]
        result = -1
        if state:
            arguments = (state, source, size, target, room, size_out.ctypes.data)
            if np.int32(call(decode, arguments)) == 0:
                result = size_out[0]
        elif codec == LZF and size > 0:
            # LZF and Blosc return 32 bits, so the upper half of the register is undefined.
            result = call(decode, (source, size, target, room)) & 0xFFFFFFFF
        elif codec == ZSTD:
            result = call(decode, (target, room, source, size))
        elif codec == BLOSC and size >= 16:
            # Blosc takes no size: it believes the one in bytes 12 to 16 of its header.
            move(size_out.ctypes.data, source + 12, 4)
            if 16 <= size_out[0] <= size:
                result = call(decode, (source, target, room, 1)) & 0xFFFFFFFF
        sizes[i] = result if 0 < result <= room else -1
    if state:
        call(functions[2], (state,))


@inline
def _interleave(source: Array, target: Array, count: int, width: int) -> None:
    for i in range(count):
        for byte in range(width):
            target[np.uint64(i * width + byte)] = source[np.uint64(byte * count + i)]


@kernel
def unshuffle(width: int, sources: Ints, sizes: Ints, targets: Ints, room: int) -> None:
    """Interleave byte planes into items of `width` bytes. Bytes left over stay at the end."""
    for i in range(len(sources)):
        size = sizes[i]
        if size > room:
            sizes[i] = -1
            continue
        source = array_at(sources[i], size, np.uint8)
        target = array_at(targets[i], size, np.uint8)
        count = size // width
        # With a constant width, LLVM unrolls the inner loop and vectorises the outer one.
        if width == 2:
            _interleave(source, target, count, 2)
        elif width == 4:
            _interleave(source, target, count, 4)
        elif width == 8:
            _interleave(source, target, count, 8)
        else:
            _interleave(source, target, count, width)
        move(targets[i] + count * width, sources[i] + count * width, size - count * width)


@kernel
def check_fletcher32(sources: Ints, sizes: Ints) -> None:
    """Verify each block's Fletcher-32 checksum, and drop it from the block's size.

    The checksum is the last four bytes. It is little-endian, and sums big-endian 16-bit words.
    """
    for i in range(len(sources)):
        size = sizes[i] - 4
        sizes[i] = -1
        if size < 0:
            continue
        data = array_at(sources[i], size + 4, np.uint8)
        low = high = np.int64(0)
        # Summing 4096 words at a time cannot overflow, and keeps the modulo out of the inner loop.
        for start in range(0, size // 2, 4096):
            count = min(4096, size // 2 - start)
            plain = weighted = np.int64(0)
            for j in range(count):
                at = np.uint64(2 * (start + j))
                value = np.int64(data[at]) * 256 + np.int64(data[at + np.uint64(1)])
                plain += value
                weighted += value * (count - j)
            high, low = (high + low * count + weighted) % 65535, (low + plain) % 65535
        if size % 2:
            low += data[size - 1] * 256
            high += low
        stored_low = data[size] + 256 * data[size + 1]
        stored_high = data[size + 2] + 256 * data[size + 3]
        # Compared modulo 65535, because a sum of 0 may be stored as 65535.
        if (low - stored_low) % 65535 == 0 and (high - stored_high) % 65535 == 0:
            sizes[i] = size
