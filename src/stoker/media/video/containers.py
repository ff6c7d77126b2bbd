"""Opens MP4, Matroska and the other containers through PyAV, for their frames or their sound."""

import re
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import IO, Any

from stoker.codecs.foreign import HEAD, what_it_is
from stoker.errors import BadItem
from stoker.importing import import_extra
from stoker.media.item import REPLACE_IT, Item, LibraryStream, damaged

_MP4 = re.compile(rb"(?s)....(ftyp(?!avi[fs]|hei[cmsx]|m[is]f1|crx )|moov|mdat|wide|free|skip)")
_MATROSKA, _SEGMENT = b"\x1aE\xdf\xa3", b"\x18S\x80g"
_OTHERS = re.compile(
    rb"(?s)RIFF....AVI |FLV\x01|0&\xb2u\x8ef\xcf\x11|\0\0\x01[\xba\xb3]"  # then ASF, and MPEG
    rb"|G[\0\x40-\x5f].{186}G.{187}G|....G[\0\x40-\x5f].{190}G.{191}G"  # transport streams
    rb"|OggS\0.{23}(\x80theora|fishead)"
)
# FFmpeg goes by content, and a playlist under a video's name would have it open other addresses.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,flv,asf,mpeg,mpegvideo,mpegts,ogg,aac,mp3,flac",
    "protocol_whitelist": "file",
}
_MOST_PIXELS = 1 << 27  # of a frame


def import_av(subject: str = "Video, and sound in its containers or in AAC,") -> ModuleType:
    return import_extra("av", "video", subject)


def is_one(head: bytes) -> bool:
    """Whether a file that starts so is a container that may hold video."""
    return bool(_MP4.match(head) or head.startswith(_MATROSKA) or _OTHERS.match(head))


@contextmanager
def opened(item: Item, probes: bool = True, stream: LibraryStream | None = None) -> Iterator[Any]:
    """Open a container. Unless it `probes`, FFmpeg decodes nothing to learn about its streams."""
    av = import_av()
    options = _OPTIONS if probes else _OPTIONS | {"codec_whitelist": "none"}
    with stream or item.for_library() as source:
        try:
            with av.open(source, "r", options=options, metadata_errors="replace") as container:
                yield container
        except av.FFmpegError as error:
            raise damaged(error.strerror) from error


def only(container: Any, stream: Any) -> Any:
    """Make one stream the only one that is read, and set up its decoder."""
    if (decoder := stream.codec_context) is None:
        raise BadItem(f"PyAV has no decoder for its {stream.type}. Encode it again. {REPLACE_IT}")
    for other in container.streams:
        if other.index != stream.index:
            other.discard = import_av().stream.Discard.all
    # Stoker's threads each have a file, and a decoder's own would not survive a fork.
    decoder.thread_count = 1
    decoder.options = {"max_pixels": str(_MOST_PIXELS)}
    return stream


def check_whole(item: Item) -> list[range]:
    """Raise if a file is shorter than it says, which FFmpeg would take for a shorter video.

    Returns where the packets lie in an MP4 file.
    """
    head, end, packets = item.read(0, HEAD).tobytes(), 0, []
    if message := what_it_is(head, only_placeholders=True):
        raise BadItem(message)
    if _MP4.match(head):
        with item.open() as stream:
            for kind, box in _boxes(stream, item.size):
                packets += [box] * (kind == b"mdat")
                end = box.stop if kind in (b"mdat", b"moov", b"moof") else end
    elif head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        end = size if size < 0xFFFFFFFF else 0  # as written to a pipe
    elif head.startswith(_MATROSKA) and 0 < (at := head.find(_SEGMENT) + 4) - 3 < len(head) - 12:
        width = 9 - head[at].bit_length()  # leading zeros give the bytes that the size takes
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(head[at : at + width], "big") & unknown
        end = 0 if size == unknown else at + width + size
    if end > item.size:
        raise damaged(f"it has {item.size:,} of its {end:,} bytes")
    return packets


def _boxes(stream: IO[bytes], end: int) -> Iterator[tuple[bytes, range]]:
    """Yield the kind and the content of each outer box of an MP4 file."""
    at = 0
    while at + 16 <= end:
        stream.seek(at)
        size, kind, wide = struct.unpack(">I4sQ", stream.read(16).ljust(16))
        start, size = (16, wide) if size == 1 else (8, size or end - at)
        if size < start:
            return
        yield kind, range(at + start, at + size)
        at += size


class BlankingStream(LibraryStream):
    """Gives zeros for the ranges in `blank`, without reading them.

    An MP4 file has the times of all frames in its header, but FFmpeg tells them only with packets.
    """

    blank: list[range] = []  # noqa: RUF012 (it is replaced, and never changed)

    def read(self, size: int) -> bytes:
        at = self.tell()
        number = bisect_right(self.blank, at, key=lambda each: each.start) - 1
        if number < 0 or at >= self.blank[number].stop:
            return super().read(size)
        size = min(size, self.blank[number].stop - at)
        self.seek(at + size)
        return bytes(size)
