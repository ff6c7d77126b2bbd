"""Walks the members of a tar archive, and tells a whole archive from one that was cut short."""

import posixpath
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from stoker.errors import DataError
from stoker.runtime.threads import check_stopped
from stoker.storage.archives.members import Link, Member

_UNIT = 512  # bytes of a header, and to a multiple of which data is padded
_LONGEST_HEADER = 1 << 20
_ZEROS = bytes(_UNIT)

# Kinds of member, by the type flag in the header.
_EXTENSIONS = b"xXLKg"  # they describe the members that follow
_FILES, _LINKS, _WITHOUT_DATA = b"07\0", b"12", b"123456"
_SYMBOLIC_LINK, _FOLDER, _SPARSE = b"2", b"5", b"S"


class TarMember(NamedTuple):
    """A file, a link to `target`, or a folder, whose path ends in a slash."""

    path: str
    offset: int
    size: int
    target: str | None
    is_symbolic: bool


def entries(stream: IO[bytes], path: str, size: int) -> Iterator[tuple[str, Member | Link]]:
    """Yield all members with their names."""
    earlier: dict[str, Member] = {}
    for name, offset, length, target, is_symbolic in members(stream, path, size):
        if target is None:
            earlier[name] = Member(offset, length, length)
            yield name, earlier[name]
        else:  # a hard link keeps the bytes that its target has now, whatever is appended later
            yield name, Link(target) if is_symbolic else earlier.get(target, Link(target))


def members(
    stream: IO[bytes], path: str, size: int | None, is_wanted: Callable[[str], bool] = bool
) -> Iterator[TarMember]:
    """Yield the members whose paths are wanted, each with the stream positioned at its data.

    With the archive's `size`, data is skipped by seeking. Without, the caller must read it all.
    """
    at = 0
    extra: dict[str, str] = {}  # what extensions have said of the next member

    def damaged(problem: str) -> DataError:
        return DataError(f"the archive is {problem} at byte {at:,}. Copy or write it again.", path)

    def read(count: int) -> bytes:
        if len(data := stream.read(count)) != count:
            raise damaged("truncated")
        return data

    while True:
        check_stopped()
        header = read(_UNIT)
        if header == _ZEROS:  # the end, unless archives were concatenated
            while (header := stream.read(_UNIT)) and not header.strip(b"\0"):
                at += len(header)
            if not header:
                return
            at, header = at + _UNIT, header.ljust(_UNIT, b"\1")
        try:
            kind, length = _kind_and_length(header)
            if kind in _EXTENSIONS:
                if length > _LONGEST_HEADER:
                    raise damaged("damaged, or has a header beyond the limit of 1 MiB,")
                data = read(_padded(length))[:length]
                at += _UNIT + _padded(length)
                extra |= _extension(kind, data)
                continue
            length = _data_length(kind, length, extra)
        except ValueError:
            raise damaged("damaged, sparse or not tar") from None
        at += _UNIT
        if size is not None and at + length > size:
            raise damaged("truncated")
        member = _member(header, kind, extra, at, length)
        if member := member if member and is_wanted(member.path) else None:
            yield member
        at, extra = at + _padded(length), {}
        if size is not None:
            stream.seek(at)
            continue
        if not member:
            for start in range(0, length, 1 << 20):
                read(min(length - start, 1 << 20))
        read(_padded(length) - length)


def _padded(length: int) -> int:
    return length + -length % _UNIT


def _kind_and_length(header: bytes) -> tuple[bytes, int]:
    kind, length, checksum = header[156:157], _number(header[124:136]), header[148:156]
    # The checksum is the sum of the header's bytes, with its own eight counted as spaces.
    if _number(checksum) != sum(header) - sum(checksum) + 8 * ord(" "):
        raise ValueError
    return kind, length


def _extension(kind: bytes, data: bytes) -> dict[str, str]:
    """Parse an extension header: GNU's long name (L) or long link (K), or pax records."""
    if kind == b"L":
        return {"path": _text(data)}
    if kind == b"K":
        return {"linkpath": _text(data)}
    return {} if kind == b"g" else _pax(data)


def _data_length(kind: bytes, declared: int, extra: dict[str, str]) -> int:
    length = 0 if kind in _WITHOUT_DATA else int(extra.get("size", declared))
    if length < 0 or kind == _SPARSE or any(key.startswith("GNU.sparse") for key in extra):
        raise ValueError
    return length


def _member(
    header: bytes, kind: bytes, extra: dict[str, str], at: int, size: int
) -> TarMember | None:
    """Describe a member. Returns None for a device or a pipe."""
    if kind not in _FILES + _LINKS + _FOLDER:
        return None
    prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
    name = extra.get("path") or posixpath.join(prefix, _text(header[:100]))
    path = posixpath.normpath(name) + "/" * (kind == _FOLDER or name.endswith("/"))
    target = None
    if kind in _LINKS:
        folder = posixpath.dirname(path) if kind == _SYMBOLIC_LINK else ""
        link = extra.get("linkpath") or _text(header[157:257])
        target = posixpath.normpath(posixpath.join(folder, link))
    return TarMember(path, at, size, target, kind == _SYMBOLIC_LINK)


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for sizes of 8 GiB and more
        return int.from_bytes(field[1:])
    value = int(field.partition(b"\0")[0].strip() or b"0", 8)
    if value < 0:
        raise ValueError
    return value


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _pax(data: bytes) -> dict[str, str]:
    """Records of the form `length key=value\\n`."""
    found, at = {}, 0
    while at < len(data):
        digits = data[at : at + 20].partition(b" ")[0]
        end = at + int(digits)
        if not at + len(digits) < end <= len(data):
            raise ValueError
        key, _, value = data[at + len(digits) + 1 : end - 1].partition(b"=")
        found[_text(key)] = _text(value)
        at = end
    return found
