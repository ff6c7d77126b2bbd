"""Reads the directory of a zip archive."""

import posixpath
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np

from stoker.arrays import Array, Ints, ints
from stoker.storage.archives.members import ENCRYPTED, STORED, UNKNOWN, Link, Member, damaged

# It ends with the lengths of the name and the extra field, which follow it.
LOCAL_HEADER = np.dtype([("signature", "S4"), ("other", "V22"), ("lengths", "<u2", 2)])

_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    RuntimeError,
    struct.error,
    OverflowError,
    OSError,
)
_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800  # flags of a member
_UNICODE_PATH = 0x7075  # Info-ZIP's extra field, which WinZip and WinRAR write too
_LONGEST_LINK = 4096


@contextmanager
def opened(stream: IO[bytes], path: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip archive. Damage that is found inside `with` is a `DataError`."""
    try:
        with zipfile.ZipFile(stream) as archive:
            yield archive
    except _DAMAGE_ERRORS as error:
        raise damaged(path, error) from error


def entries(stream: IO[bytes], path: str, size: int) -> Iterator[tuple[str, Member | Link]]:
    """Yield all members with their names. That of a folder ends in a slash."""
    with opened(stream, path) as archive:
        for info in archive.infolist():
            # PowerShell writes backslashes.
            name = _name_of(info).replace("\\", "/")
            stored, header = info.compress_size, info.header_offset
            method = ENCRYPTED if info.flag_bits & _IS_ENCRYPTED else info.compress_type
            is_odd = info.file_size >> 62 or (method == STORED and stored != info.file_size)
            if is_odd or not 0 <= header <= size - stored:
                raise zipfile.BadZipFile(f"the sizes of {name} cannot be right")
            if stat.S_ISLNK(info.external_attr >> 16) and method != ENCRYPTED:
                with archive.open(info) as link:
                    target = link.read(_LONGEST_LINK).decode(errors="surrogateescape")
                yield name, Link(posixpath.join(posixpath.dirname(name), target))
            else:
                yield name, Member(UNKNOWN, stored, info.file_size, method, info.CRC, header)


def start_of(header: int, stream: IO[bytes], path: str) -> int:
    """Return the offset of a member's data. Only its local header knows the padding before it."""
    stream.seek(header)
    data = stream.read(LOCAL_HEADER.itemsize).ljust(LOCAL_HEADER.itemsize)
    if (start := int(starts_after(ints([header]), np.frombuffer(data, LOCAL_HEADER))[0])) < 0:
        raise damaged(path, "a member has a bad header")
    return start


def starts_after(offsets: Ints, headers: Array) -> Ints:
    """As `start_of` for the `LOCAL_HEADER`s at some offsets, with -1 for a bad one."""
    starts = offsets + LOCAL_HEADER.itemsize + headers["lengths"].sum(axis=1, dtype=np.int64)
    return np.where(headers["signature"] == b"PK\x03\x04", starts, -1)


def _name_of(info: zipfile.ZipInfo) -> str:
    """The format says code page 437 unless it is flagged, but macOS and Linux write UTF-8."""
    if info.flag_bits & _IS_UTF8 or (info.orig_filename.isascii() and not info.extra):
        return info.filename
    raw, extra = info.orig_filename.encode("cp437"), info.extra
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        # It has a version and the checksum of the name that it translates, before its own.
        if kind == _UNICODE_PATH and extra[4:9] == struct.pack("<BI", 1, zlib.crc32(raw)):
            raw = extra[9 : 4 + length]
        extra = extra[4 + length :]
    with suppress(UnicodeDecodeError):
        return raw.decode().partition("\0")[0]
    return info.filename
