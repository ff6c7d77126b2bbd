"""Decodes one bzip2 file on many threads, by handing each of its blocks to `bz2` as a stream.

Blocks start at any bit, with a marker and a checksum. A stream ends with another marker and a
checksum of those checksums, so a block that is lost or falsely found cannot go unnoticed.
"""

import bz2
import re
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import IO

import numpy as np

from stoker import kernels
from stoker.runtime.threads import current_pool

# Each marker is 48 bits, and is followed by a 32-bit checksum: 80 bits together.
_BLOCK_MARKER, _END_MARKER = 0x314159265359, 0x177245385090
_READ_BYTES = 1 << 20


class ParallelDecodeFailed(Exception):
    """Parallel decoding failed. A sequential decode will tell whether the file is damaged."""


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the blocks in order, decoded ahead in parallel, or raise `ParallelDecodeFailed`."""
    with current_pool() as pool:
        jobs = (partial(_decode, *block) for block in _blocks(file))
        yield from pool.prefetch(jobs, pool.size)


def _blocks(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yield each block as an integer that holds its bits, and the number of those bits."""
    # A stream starts with a header of 32 bits: "BZh" and a digit for the block size.
    data, first, combined = b"", 32, 0  # `first` is the bit at which the next marker must be
    while more := file.read(_READ_BYTES):
        data += more
        found = np.empty(len(data) // 6 + 1, np.int64)
        count = kernels.text.lines.find_bits(
            np.frombuffer(data, np.uint8), _BLOCK_MARKER, _END_MARKER, found
        )
        markers = found[:count].tolist()
        # A block holds at most about 900 kB, so the next marker is never several reads away.
        if markers[:1] != [first] or len(data) > 4 * _READ_BYTES:
            raise ParallelDecodeFailed
        for start, stop in pairwise(markers):
            marker, checksum = divmod(_bits(data, start, start + 80), 1 << 32)
            if marker == _BLOCK_MARKER:
                combined = (combined << 1 & 0xFFFFFFFF | combined >> 31) ^ checksum
                yield _bits(data, start, stop), stop - start
                continue
            # The end of a stream is padded to a whole byte, and another stream may follow it.
            after = (start + 87) // 8
            has_header = re.match(rb"BZh[1-9]", data[after : after + 4])
            if checksum != combined or stop != 8 * after + 32 or not has_header:
                raise ParallelDecodeFailed
            combined = 0
        data, first = data[markers[-1] // 8 :], markers[-1] % 8
    if (
        len(data) != (first + 87) // 8
        or _bits(data, first, first + 80) != _END_MARKER << 32 | combined
    ):
        raise ParallelDecodeFailed


def _bits(data: bytes, start: int, stop: int) -> int:
    """Return bits `start` to `stop` as an integer. Each byte's most significant bit is first."""
    return int.from_bytes(data[start // 8 : (stop + 7) // 8]) >> -stop % 8 & (1 << stop - start) - 1


def _decode(bits: int, count: int) -> bytes:
    """Decode one block of `count` bits, by wrapping it in a stream of its own."""
    decoder = bz2.BZ2Decompressor()
    try:
        # The checksum of a stream with one block is that of the block. "BZh9" allows any size.
        ending = _END_MARKER << 32 | bits >> count - 80 & 0xFFFFFFFF
        stream = ((bits << 80 | ending) << -count % 8).to_bytes((count + 87) // 8)
        data = decoder.decompress(b"BZh9" + stream)
    except (OSError, ValueError) as error:
        raise ParallelDecodeFailed from error
    if not decoder.eof or decoder.unused_data:
        raise ParallelDecodeFailed
    return data
