"""Reads one member as a stream, and decompresses it on the way."""

import bz2
import lzma
from collections.abc import Callable
from typing import IO, Any

from isal import igzip_lib, isal_zlib

from stoker.arrays import Array
from stoker.runtime.threads import check_stopped
from stoker.storage import ranges
from stoker.storage.archives.members import BZIP2, DEFLATE, STORED, UNKNOWN, Member, damaged
from stoker.storage.seekable import SeekableStream

BAD_CHECKSUM = "this member fails its checksum"

_PIECE = 1 << 16  # compressed bytes that are read at a time
_MOST_SKIPPED = 1 << 20  # bytes that a seek passes by decompressing them
_MOST_FOR_LZMA = 1 << 31  # bytes of memory


class MemberStream(SeekableStream):
    """A member, whose checksum is tested if it is read from its start to its end.

    A compressed one can only be read in order. After any other seek, `whole` gives all its bytes.
    """

    def __init__(
        self, archive: IO[bytes], member: Member, path: str, whole: Callable[[], Array] | None
    ) -> None:
        super().__init__(path, member.size)
        self._archive, self._member, self._whole = archive, member, whole
        self._passed = self._crc = 0  # the bytes that were read in order, and their checksum
        self._consumed = 0  # of the compressed bytes
        self._decoder: Any = None
        self._content: Array | None = None

    def readinto(self, buffer: Any) -> int:
        member, at = self._member, self._at
        if not (out := memoryview(buffer).cast("B")[: max(member.size - at, 0)]):
            return 0
        is_near = self._content is None and 0 <= at - self._passed <= _MOST_SKIPPED
        if member.method == STORED:
            out[:] = self._read_stored(at, len(out))
            if at == self._passed:
                self._note(out)
        elif is_near or self._whole is None:
            self._decompress_into(memoryview(bytearray(at - self._passed)))
            self._decompress_into(out)
        else:
            self._content = self._whole() if self._content is None else self._content
            out[:] = self._content[at : at + len(out)].data
        self._at += len(out)
        return len(out)

    def _read_stored(self, offset: int, size: int) -> bytes:
        try:
            self._archive.seek(self._member.start + offset)
            data = self._archive.read(size)
        except OSError as error:
            raise ranges.unreadable(self._path, error) from error
        if len(data) != size:
            raise damaged(self._path, "it ends in this member")
        return data

    def _note(self, data: memoryview) -> None:
        self._passed += len(data)
        if self._member.crc != UNKNOWN:
            self._crc = isal_zlib.crc32(data, self._crc)
            if self._passed == self._member.size and self._crc != self._member.crc:
                raise damaged(self._path, BAD_CHECKSUM)

    def _decompress_into(self, out: memoryview) -> None:
        decoder = self._decoder = self._decoder or _new_decoder(self._member.method)
        while out:
            check_stopped()
            if decoder.eof:
                raise damaged(self._path, "this member ends early")
            data = self._next_piece() if decoder.needs_input else b""
            try:
                piece = decoder.decompress(data, min(len(out), _MOST_SKIPPED))
            except Exception as error:  # each library has its own
                raise damaged(self._path, error) from error
            if not piece and not data:
                raise damaged(self._path, "this member ends early")
            out[: len(piece)] = piece
            self._note(memoryview(piece))
            out = out[len(piece) :]

    def _next_piece(self) -> bytes:
        start = self._consumed
        data = self._read_stored(start, min(_PIECE, self._member.stored - start))
        self._consumed += len(data)
        if start or self._member.method in (DEFLATE, BZIP2):
            return data
        # Zip has four bytes of its own before LZMA's five of properties, and no size after them.
        return data[4:9] + b"\xff" * 8 + data[9:]


def _new_decoder(method: int) -> Any:
    if method == DEFLATE:
        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE)
    if method == BZIP2:
        return bz2.BZ2Decompressor()
    return lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MOST_FOR_LZMA)
