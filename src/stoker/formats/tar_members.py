"""Walks the members of a tar archive, and tells a whole archive from one that was cut short."""

import posixpath
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from stoker.errors import DataError
from stoker.storage import crew

BLOCK = 512
_LONGEST_HEADER = 1 << 20
_ZEROS = bytes(BLOCK)


class Member(NamedTuple):
    """`key` names its row and `field` its field. A link has the path of its `target`."""

    path: str
    key: str
    field: str
    offset: int
    size: int
    target: str | None


def members(stream: IO[bytes], path: str, size: int | None = None) -> Iterator[Member]:
    """The files that belong to rows. The stream stands at a member's data when it is yielded.

    With the archive's `size`, data is skipped by seeking. Without, the caller must read it all.
    """
    at, extra = 0, dict[str, str]()

    def damaged(problem: str) -> DataError:
        return DataError(f"the archive is {problem} at byte {at:,}. Copy or write it again.", path)

    def read(count: int) -> bytes:
        if len(data := stream.read(count)) != count:
            raise damaged("truncated")
        return data

    while True:
        crew.check_stopped()
        header = read(BLOCK)
        if header == _ZEROS:  # the end, unless archives were concatenated
            while (header := stream.read(BLOCK)) and not header.strip(b"\0"):
                at += len(header)
            if not header:
                return
            at, header = at + BLOCK, header.ljust(BLOCK, b"\1")
        try:
            kind, length = header[156:157], _number(header[124:136])
            if _number(header[148:156]) != sum(header) - sum(header[148:156]) + 8 * ord(" "):
                raise ValueError
            if kind in b"xXLKg":
                if length > _LONGEST_HEADER:
                    raise ValueError
                data = read(length + -length % BLOCK)[:length]
                at += BLOCK + length + -length % BLOCK
                extra |= (
                    _pax(data)
                    if kind in b"xX"
                    else {"path" if kind == b"L" else "linkpath": _text(data)}
                    if kind != b"g"
                    else {}
                )
                continue
            length = 0 if kind in b"123456" else int(extra.get("size", length))
            if length < 0 or kind == b"S" or any(key.startswith("GNU.sparse") for key in extra):
                raise ValueError
        except ValueError:
            raise damaged("damaged, sparse or not tar") from None
        prefix = _text(header[345:500]) if header[257:263] == b"ustar\0" else ""
        name = posixpath.normpath(extra.get("path") or posixpath.join(prefix, _text(header[:100])))
        folder = posixpath.dirname(name) if kind == b"2" else ""  # a symbolic link is relative
        target = (
            posixpath.normpath(
                posixpath.join(folder, extra.get("linkpath") or _text(header[157:257]))
            )
            if kind in b"12"
            else None
        )
        at, extra = at + BLOCK, {}
        if size is not None and at + length > size:
            raise damaged("truncated")
        base = posixpath.basename(name)
        stem, dot, field = base.partition(".")
        wanted = (
            kind in b"0127\0"
            and stem
            and dot
            and base != "Thumbs.db"
            and not re.match(r"__\w*__(/|$)|__MACOSX/", name)
        )
        if wanted:
            yield Member(name, name[: -len(field) - 1], field.lower(), at, length, target)
        at += length + -length % BLOCK
        if size is not None:
            stream.seek(at)
        else:
            for start in range(0, 0 if wanted else length, 1 << 20):
                read(min(length - start, 1 << 20))
            read(-length % BLOCK)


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
        found[_text(key)], at = _text(value), end
    return found
