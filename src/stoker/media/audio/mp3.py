"""Finds the true length of an MP3 file, which soundfile may only guess."""

import re
import struct

import numpy as np

from stoker import kernels
from stoker.errors import NoFastPath
from stoker.media.item import Item, damaged

_XING = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\3\7\13\17](.{8})")  # the frames and the bytes
_TAGS_AT_THE_END = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_OLD_TAG_BYTES, _LONGEST_FRAME = 128, 1441


def start_after_id3(item: Item) -> int:
    """Return where the sound starts, after any tags. Their sizes have seven bits in each byte."""
    start = 0
    while len(head := item.read(start, 10).tobytes()) == 10 and head.startswith(b"ID3"):
        start += sum(byte << 7 * n for n, byte in enumerate(head[:5:-1]))
        start += 20 if head[5] & 0x10 else 10
    return start


def true_length(item: Item, reported: int, rate: int) -> int:
    """Return the number of samples. Raises `NoFastPath` if soundfile would not give them all.

    Without a Xing header it guesses the length from the first frame, and stops there.
    """
    start = start_after_id3(item)
    declared = _declared(item, start)
    if declared and 0 <= item.size - start - declared[1] <= _OLD_TAG_BYTES:
        return reported
    count, has_gaps = item.parsed(_count_frames)
    if has_gaps:
        raise NoFastPath("its frames have gaps between them")
    if declared:
        check_frames(item)
        if count > declared[0] + 1:  # the header's own frame is not counted
            raise NoFastPath("it has more frames than its header says")
        return reported
    if (length := count * (1152 if rate >= 32000 else 576)) > reported:
        raise NoFastPath("its bit rate varies, and it has no Xing header")
    return length


def check_frames(item: Item) -> None:
    """Raise if frames are missing. The decoder would skip the hole, and give later samples."""
    declared, (count, _) = _declared(item, start_after_id3(item)), item.parsed(_count_frames)
    if declared and count < declared[0]:
        raise damaged(f"it breaks off after {count:,} of its {declared[0]:,} frames")


def _declared(item: Item, start: int) -> tuple[int, int] | None:
    xing = _XING.search(item.read(start, 64).tobytes())
    return struct.unpack(">2I", xing[1]) if xing else None


def _count_frames(item: Item) -> tuple[int, bool]:
    """Return how many frames lie end to end, and whether more than a tag or a stub follows them."""
    data = np.array(item.read(start_after_id3(item)))
    count, end = kernels.audio.count_mp3_frames(data)
    rest = data[end:].tobytes().lstrip(b"\0")
    is_stub = len(rest) < _LONGEST_FRAME and rest[:1] in (b"", b"\xff")
    return count, not is_stub and not rest.startswith(_TAGS_AT_THE_END)
