"""Undoes one filter on many small blocks in a call.

Each kernel replaces `sizes` with the sizes of the results, or with -1 where a block is bad.
"""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import array_at, call, inline, kernel, move

DEFLATE, LZF, ZSTD, BLOSC = range(4)


def decompress(
    codec: int, functions: Ints, sources: Ints, sizes: Ints, targets: Ints, room: int
) -> None:
    """Call a codec's C library. Deflate's functions are decode, allocate and free."""
    _decompress(codec, functions, sources, sizes, targets, room, np.zeros(1, np.int64))


@kernel
def _decompress(
    codec: int, functions: Ints, sources: Ints, sizes: Ints, targets: Ints, room: int, word: Ints
) -> None:
    """`word` receives a size from C."""
    decode = functions[0]
    state = call(functions[1], ()) if codec == DEFLATE else 0
    for i in range(len(sources)):
        source, size, target = sources[i], sizes[i], targets[i]
        result = -1
        if codec == DEFLATE and state:
            arguments = (state, source, size, target, room, word.ctypes.data)
            if np.int32(call(decode, arguments)) == 0:
                result = word[0]
        elif codec == LZF and size > 0:
            result = call(decode, (source, size, target, room)) & 0xFFFFFFFF
        elif codec == ZSTD:
            result = call(decode, (target, room, source, size))
        elif codec == BLOSC and size >= 16:
            # Blosc takes no size: it believes the one in bytes 12 to 16 of its header.
            move(word.ctypes.data, source + 12, 4)
            if 16 <= word[0] <= size:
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
    """Check and drop the last four bytes: a little-endian checksum of big-endian 16-bit words."""
    for i in range(len(sources)):
        size = sizes[i] - 4
        sizes[i] = -1
        if size < 0:
            continue
        data = array_at(sources[i], size + 4, np.uint8)
        low = high = np.int64(0)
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
        if (low - stored_low) % 65535 == 0 and (high - stored_high) % 65535 == 0:
            sizes[i] = size
