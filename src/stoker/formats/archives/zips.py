"""Where the members of a zip archive lie, for the formats that are zip archives."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from stoker.errors import DataError
from stoker.storage.files import File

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


@contextmanager
def opened(file: File) -> Iterator[tuple[zipfile.ZipFile, IO[bytes]]]:
    """Yield a zip archive and its raw stream. Damage found inside `with` is a `DataError`."""
    with file.open() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive, stream
        except _DAMAGE_ERRORS as error:
            message = f"the archive is truncated or damaged ({error}). Copy or write it again."
            raise DataError(message, file.path) from error


def start_of(member: zipfile.ZipInfo, stream: IO[bytes], file: File) -> int:
    """Return the offset of a member's data. Only its local header knows the padding before it."""
    stream.seek(member.header_offset)
    # The local header has 30 bytes, and ends with the lengths of the name and the extra field.
    signature, name, extra = struct.unpack("<4s22xHH", stream.read(30))
    if signature != b"PK\x03\x04" or member.flag_bits & 1:
        raise zipfile.BadZipFile(f"{member.filename} has a bad header, or is encrypted")
    start: int = member.header_offset + 30 + name + extra
    file.require(start + (member.compress_size if member.compress_type else member.file_size))
    return start
