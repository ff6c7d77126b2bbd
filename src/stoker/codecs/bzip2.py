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

_BLOCK, _END = 0x314159265359, 0x177245385090
_READ = 1 << 20


class Irregular(Exception):
    """The file is damaged, or only looks so. Decoding it in order will tell."""


def chunks(file: IO[bytes]) -> Iterator[bytes]:
    with current_pool() as pool:
        jobs = (partial(_decode, *block) for block in _blocks(file))
        yield from pool.prefetch(jobs, pool.size)


def _blocks(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Each block's bits as a number, and how many they are."""
    data, first, combined = b"", 32, 0  # `first` is the bit at which the next marker must be
    while more := file.read(_READ):
        data += more
        found = np.empty(len(data) // 6 + 1, np.int64)
        count = kernels.lines.find_bits(np.frombuffer(data, np.uint8), _BLOCK, _END, found)
        marks = found[:count].tolist()
        if marks[:1] != [first] or len(data) > 4 * _READ:
            raise Irregular
        for start, stop in pairwise(marks):
            marker, checksum = divmod(_bits(data, start, start + 80), 1 << 32)
            if marker == _BLOCK:
                combined = (combined << 1 & 0xFFFFFFFF | combined >> 31) ^ checksum
                yield _bits(data, start, stop), stop - start
                continue
            after = (start + 87) // 8
            has_header = re.match(rb"BZh[1-9]", data[after : after + 4])
            if checksum != combined or stop != 8 * after + 32 or not has_header:
                raise Irregular
            combined = 0
        data, first = data[marks[-1] // 8 :], marks[-1] % 8
    if len(data) != (first + 87) // 8 or _bits(data, first, first + 80) != _END << 32 | combined:
        raise Irregular


def _bits(data: bytes, start: int, stop: int) -> int:
    return int.from_bytes(data[start // 8 : (stop + 7) // 8]) >> -stop % 8 & (1 << stop - start) - 1


def _decode(bits: int, count: int) -> bytes:
    decoder = bz2.BZ2Decompressor()
    try:
        ending = _END << 32 | bits >> count - 80 & 0xFFFFFFFF
        stream = ((bits << 80 | ending) << -count % 8).to_bytes((count + 87) // 8)
        data = decoder.decompress(b"BZh9" + stream)
    except (OSError, ValueError) as error:
        raise Irregular from error
    if not decoder.eof or decoder.unused_data:
        raise Irregular
    return data
