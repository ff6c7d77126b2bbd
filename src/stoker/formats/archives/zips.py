"""Where the members of a zip archive lie, for the formats that are zip archives."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from stoker.storage.archives import zips
from stoker.storage.files import File


@contextmanager
def opened(file: File) -> Iterator[tuple[zipfile.ZipFile, IO[bytes]]]:
    """Yield a zip archive and its raw stream. Damage found inside `with` is a `DataError`."""
    with file.open() as stream, zips.opened(stream, file.path) as archive:
        yield archive, stream


def start_of(member: zipfile.ZipInfo, stream: IO[bytes], file: File) -> int:
    """Return the offset of a member's data."""
    if member.flag_bits & 1:
        raise zipfile.BadZipFile(f"{member.filename} is encrypted")
    start = zips.start_of(member.header_offset, stream, file.path)
    file.require(start + (member.compress_size if member.compress_type else member.file_size))
    return start
