"""Checks the pages of an Ogg file, since soundfile skips a bad one without a word."""

import re
import struct
import zlib
from typing import NamedTuple

from stoker.errors import NoFastPath
from stoker.media.item import Item, damaged

_HEADER = struct.Struct("<6xqIIIB")
_START = re.compile(rb"(?s)OggS\0[\0-\7].{21}")
_LONGEST_PAGE = _HEADER.size + 255 + 255 * 255
# Ogg's CRC is zlib's with the bits of each byte, and of the result, in the other order.
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Page(NamedTuple):
    start: int
    stop: int
    samples: int  # up to its end, or -1 if no packet ends in it
    serial: int
    number: int
    checksum: int


def samples_in_last_page(item: Item) -> int:
    """Also raises for a truncated file, and `NoFastPath` for several sounds end to end."""
    tail = item.read(item.size - 2 * _LONGEST_PAGE).tobytes()
    pages = _pages_in(tail)
    if not pages or pages[-1].serial != _HEADER.unpack(item.read(0, _HEADER.size).data)[1]:
        raise NoFastPath("it holds several streams")
    if pages[-1].stop > len(tail) or tail[pages[-1].stop :].startswith(b"O"):
        raise damaged("it ends in the middle of a page")
    return pages[-1].samples - max((page.samples for page in pages[:-1]), default=0)


def check_pages(item: Item, start: int, stop: int) -> None:
    """Raise if a page is damaged or missing between two offsets, or where a seek began for them."""
    start = max(start - 3 * _LONGEST_PAGE, 0)
    data = item.read(start, stop + _LONGEST_PAGE - start).tobytes()
    previous = None
    for page in _pages_in(data):
        if page.stop > len(data):
            return
        bare = data[page.start : page.start + 22] + bytes(4) + data[page.start + 26 : page.stop]
        crc = zlib.crc32(bare.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        is_sound = int(f"{crc:032b}"[::-1], 2) == page.checksum
        if previous is None and not is_sound and start:
            continue  # in the middle of a page, any bytes may look like the start of one
        if not is_sound or (previous and page.number != previous.number + 1):
            raise damaged(f"the page at byte {start + page.start:,} is bad or out of order")
        previous = page


def _pages_in(data: bytes) -> list[_Page]:
    pages, at = [], 0
    while found := _START.search(data, at):
        *header, segments = _HEADER.unpack_from(data, found.start())
        at = found.end() + segments + sum(data[found.end() : found.end() + segments])
        pages.append(_Page(found.start(), at, *header))
    return pages
