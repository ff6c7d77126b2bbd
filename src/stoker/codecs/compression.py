"""Reads a file that may be compressed. It may hold several streams, and each must be complete."""

import bz2
import io
import lzma
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, Any

from stoker.codecs import bzip2
from stoker.errors import NoFastPath
from stoker.runtime.threads import check_stopped
from stoker.storage import limits
from stoker.storage.archives.members import damaged
from stoker.storage.files import File

PIECE = 1 << 20
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    # The header is ordinary text, so the marker of a block or of the end must follow it.
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
    # A file may start with a skippable frame, which has magic numbers of its own.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_MAX_WINDOW_LOG = 31  # a decoder may take 2**31 bytes for its window


def codec_in(head: bytes) -> str | None:
    """Return the codec of the bytes that start so, or None if they are not compressed."""
    return next((name for name, start in _SIGNATURES.items() if re.match(start, head)), None)


def codec_of(source: File) -> str | None:
    """Detect the codec from a file's first bytes. Return None if the file is not compressed."""
    head, path = source.head(10), source.path
    codec = codec_in(head)
    if codec is None and len(head) < 10 and path.endswith((".gz", ".bz2", ".xz", ".zst", ".tgz")):
        raise damaged(path, "it is too short to be an archive")
    return codec


def pieces(source: File, limited: bool = False) -> Generator[bytes, None, None]:
    """Yield a file's decompressed bytes, in pieces whose sizes do not depend on timing.

    A caller that keeps them all passes `limited`. The limit goes by the bytes read so far, and not
    by the file's size, so that absurd input is refused before it has filled the disk.
    """
    codec, decoded = codec_of(source), 0
    with source.open() as file:
        for piece in _decompressed(file, codec, source.path):
            decoded += len(piece)
            if limited and codec:
                limits.check_inflation(decoded, file.tell(), source.path)
            yield piece


def _decompressed(file: IO[bytes], codec: str | None, path: str) -> Iterator[bytes]:
    if codec is None:
        return iter(lambda: file.read(PIECE), b"")
    return _bzip2_pieces(file, path) if codec == "bz2" else in_order(file, codec, path)


def _bzip2_pieces(file: IO[bytes], path: str) -> Iterator[bytes]:
    done = 0
    with suppress(NoFastPath):
        for piece in bzip2.pieces(file, PIECE):
            done += len(piece)
            yield piece
        return
    # libbz2 tells padding and old kinds of streams from damage. It gives out bytes before it has
    # checked them, so it goes through the whole file first.
    file.seek(0)
    for _ in in_order(file, "bz2", path):
        pass
    file.seek(0)
    for piece in in_order(file, "bz2", path):
        yield piece[done:]
        done = max(done - len(piece), 0)


@contextmanager
def open_decompressed(source: File) -> Iterator[IO[bytes]]:
    """Open a file for reading its decompressed bytes from start to end."""
    with closing(pieces(source)) as decoded:
        yield io.BufferedReader(_PieceReader(decoded), PIECE)


class _PieceReader(io.RawIOBase):
    """A file object that reads from an iterator of byte strings."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        # An empty piece would look like the end of the file.
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def in_order(file: IO[bytes], codec: str, path: str, piece_size: int = PIECE) -> Iterator[bytes]:
    """Decompress the streams of a file one after the other, on this thread."""
    data = b""
    while data or (data := file.read(piece_size >> 2)):
        if not (data := data.lstrip(b"\0")):  # padding between streams
            continue
        decoder = _new_decoder(codec)
        while not decoder.eof:
            check_stopped()
            out_of_input = decoder.needs_input and not (data := data or file.read(piece_size >> 2))
            try:
                piece, data = decoder.decompress(data, piece_size), b""
            except Exception as error:  # each library has its own
                raise damaged(path, f"{codec}: {error}") from error
            if out_of_input and not piece and not decoder.eof:
                raise damaged(path, f"it ends in the middle of a {codec} stream")
            yield piece
        data = decoder.unused_data


def _new_decoder(codec: str) -> Any:
    if codec == "gzip":
        from isal import igzip_lib

        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    if codec == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        options = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
        return zstd.ZstdDecompressor(options=options)
    if codec == "bz2":
        return bz2.BZ2Decompressor()
    return lzma.LZMADecompressor(memlimit=1 << _MAX_WINDOW_LOG)
