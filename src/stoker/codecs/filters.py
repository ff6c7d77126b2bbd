"""Undoes the filters of compressed chunks: many in one kernel if possible, or else one by one."""

import functools
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, address, ints
from stoker.runtime import libraries
from stoker.storage.ranges import memory_at

_LIBDEFLATE_STATE = ("libdeflate_alloc_decompressor", "libdeflate_free_decompressor")
# In the order of the constants in `kernels.io.codecs`. No wheel promises to export these.
_SYMBOLS = {
    "deflate": ("deflate._deflate", "libdeflate_zlib_decompress", *_LIBDEFLATE_STATE),
    "lzf": ("imagecodecs._lzf", "lzf_decompress"),
    "zstd": ("imagecodecs._zstd", "ZSTD_decompress"),
    "blosc": ("imagecodecs._blosc", "blosc_decompress_ctx"),
    "gzip": ("deflate._deflate", "libdeflate_gzip_decompress", *_LIBDEFLATE_STATE),
}


@dataclass(frozen=True)
class ChunkFilter:
    """One filter that was applied to a chunk when it was written.

    `name` is a codec, "shuffle" or "fletcher32". `width` is the item size in bytes, for shuffle.
    """

    name: str
    width: int = 1

    @property
    def is_codec(self) -> bool:
        return self.name in _SYMBOLS

    def undo(self, sources: Ints, sizes: Ints, room: int) -> tuple[Ints, Ints, Array | None]:
        """Undo the filter on the chunks at `sources`, allowing `room` bytes for each result.

        Returns the results' addresses, their sizes (-1 for a bad chunk), and the array that owns
        them, which the caller must keep alive. It is None if the results are in the source chunks.
        """
        sizes = sizes.copy()
        if self.name == "fletcher32":
            kernels.io.codecs.check_fletcher32(sources, sizes)
            return sources, sizes, None
        memory = np.empty((len(sources), room), np.uint8)
        targets = address(memory) + np.arange(len(sources)) * room
        if self.name == "shuffle":
            kernels.io.codecs.unshuffle(self.width, sources, sizes, targets, room)
        elif (functions := _functions(self.name)) is not None:
            codec = list(_SYMBOLS).index(self.name)
            kernels.io.codecs.decompress(codec, functions, sources, sizes, targets, room)
        else:
            for i, target in enumerate(memory):
                sizes[i] = _decompress(self.name, memory_at(sources[i], sizes[i]), target)
        return targets, sizes, memory


def _decompress(name: str, chunk: Array, target: Array) -> int:
    """Decompress one chunk with imagecodecs. Return the size of the result, or -1."""
    # Blosc believes the size in bytes 12 to 16 of its header, and could read past the chunk.
    if name == "blosc" and not 16 <= int.from_bytes(chunk[12:16], "little") <= len(chunk):
        return -1
    try:
        return len(_imagecodec(name, "decode")(chunk, out=target))
    except (RuntimeError, ValueError):
        return -1


def _imagecodec(name: str, direction: str) -> Any:
    import imagecodecs

    return getattr(imagecodecs, f"{name}_{direction}")


@functools.cache
def _functions(name: str) -> Ints | None:
    """Return the addresses of a codec's C functions, if they are exported and pass a self-test."""
    functions = libraries.exported(*_SYMBOLS[name])
    if functions is None:
        return None
    plain = bytes(range(64)) * 8
    encode = zlib.compress if name == "deflate" else _imagecodec(name, "encode")
    chunk, result = np.frombuffer(encode(plain), np.uint8), np.zeros(len(plain) + 8, np.uint8)
    sources, sizes, targets = ints([address(chunk)]), ints([len(chunk)]), ints([address(result)])
    codec = list(_SYMBOLS).index(name)
    kernels.io.codecs.decompress(codec, functions, sources, sizes, targets, len(result))
    return functions if result[: max(sizes[0], 0)].tobytes() == plain else None
