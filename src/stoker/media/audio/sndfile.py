"""Reads sounds through soundfile, which for each codec is trusted only as far as it is right."""

import os
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from stoker import kernels
from stoker.arrays import Array, ints
from stoker.batch import buffers
from stoker.errors import NoFastPath
from stoker.importing import import_extra
from stoker.media.item import Item, damaged

_SHORT = ("PCM_S8", "PCM_U8", "PCM_16", "ULAW", "ALAW")  # these fit int16 exactly
_SEEKS_EXACTLY = (*_SHORT, "PCM_24", "PCM_32", "FLOAT", "DOUBLE")
# The samples after a seek from which a lossy codec gives those of a full decode. An MP3 frame may
# use bytes of the 85 before it, and Opus predicts speech from the past with a slow decay.
_WARM_UP = {"VORBIS": 1 << 13, "MPEG_LAYER_III": 1 << 15, "OPUS": 1 << 19}
_LOW_MP3_WARM_UP, _LOW_MP3_SECTION = 1 << 16, 1 << 19
_UNKNOWN_SIZE = 0x7F000000  # a writer to a pipe puts this or more in place of the data's size
_SHORTFALL = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_LONGEST_OGG_PAGE = 27 + 255 + 255 * 255
_MP3_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_NO_FILE = 7  # the code of "File does not exist", which libsndfile also gives for a bad MP3

# soundfile opens files under a lock, which would stay locked in a child that was forked meanwhile.
_opening = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release
    )


@dataclass(frozen=True)
class Sndfile:
    """A sound that soundfile reads.

    Decoding begins `warm_up` frames early, or with None at the start, and never after `last_seek`.
    With a `section`, it begins anew at each multiple of that, and nowhere else.
    """

    rate: int
    channels: int
    frames: int
    dtype: str
    warm_up: int | None
    last_seek: int
    section: int | None = None

    @staticmethod
    def of(item: Item, head: Array) -> "Sndfile":
        """Read the header. Raises `NoFastPath` for a sound of which soundfile would miss a part."""
        found = np.zeros((1, 5), np.int64)
        kernels.audio.read_headers(np.array(head), ints([0, len(head)]), ints([item.size]), found)
        _, width, channels, frames, rate = found[0].tolist()
        if rate:
            return Sndfile(rate, channels, frames, "int16" if width == 2 else "float32", 0, frames)
        with _opened(item) as file:
            kind, codec, log = file.format, file.subtype, file.extra_info
            sound = Sndfile(
                file.samplerate,
                file.channels,
                file.frames,
                "int16" if codec in _SHORT else "float32",
                0 if codec in _SEEKS_EXACTLY else _WARM_UP.get(codec),
                last_seek=file.frames,
            )
        for declared, present in (map(int, pair) for pair in _SHORTFALL.findall(log)):
            if present + 1 < declared < _UNKNOWN_SIZE:  # some writers count a byte of padding
                raise damaged(f"it has {present:,} of its {declared:,} bytes of samples")
        if sound.frames > 1 << 62 or codec in ("MPEG_LAYER_I", "MPEG_LAYER_II"):
            raise NoFastPath("its header has no length")
        if sound.frames < 0:
            raise damaged(f"its header gives {sound.frames:,} samples")
        if kind == "MP3":
            return _checked_mp3(item, sound)
        if kind == "OGG":
            return _checked_ogg(item, sound, codec)
        return sound

    def read(self, item: Item, start: int, stop: int) -> Array:
        section = self.section or stop + 1
        cuts = [start, *range(start - start % section + section, stop, section), stop]
        pieces = [self._read_section(item, *pair) for pair in pairwise(cuts)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _read_section(self, item: Item, start: int, stop: int) -> Array:
        first = start - start % (self.section or 1)
        first = 0 if self.warm_up is None else max(min(first - self.warm_up, self.last_seek), 0)
        size = (stop - first) * self.channels * np.dtype(self.dtype).itemsize
        item.check_growth(size, "crop it, or save it as WAV")
        out = buffers.scratch(size).view(self.dtype).reshape(-1, self.channels)
        with _opened(item) as file:
            # `soundfile.read` seeks even to the start, which changes the rounding in an MP3.
            if first or self.section:
                file.seek(first)
            file.seekable = lambda: False  # or it would seek again after the read, at some cost
            found = len(file.read(out=out))
        if found < len(out):
            raise damaged(f"it ends after {first + found:,} of its {self.frames:,} samples")
        return out[start - first :]


@contextmanager
def _opened(item: Item) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "audio", "Audio")
    with item.for_library() as source:
        if not isinstance(
            source, str
        ):  # or the opening would wait for a bucket, with the lock held
            for offset in (0, item.size - 1):
                source.seek(offset)
                source.read(1)
            source.seek(0)
        try:
            with _opening:
                file = soundfile.SoundFile(source)
            with file:
                yield file
        except soundfile.LibsndfileError as error:
            reason = "" if error.code == _NO_FILE else error.error_string.rstrip(".")
            raise damaged(reason or "it cannot be decoded") from error


def start_after_id3(item: Item) -> int:
    """Return where the sound starts, after any tags. Their sizes have seven bits in each byte."""
    start = 0
    while len(head := item.read(start, 10).tobytes()) == 10 and head.startswith(b"ID3"):
        start += sum(byte << 7 * n for n, byte in enumerate(head[:5:-1]))
        start += 20 if head[5] & 0x10 else 10
    return start


def _checked_mp3(item: Item, sound: Sndfile) -> Sndfile:
    """Without a Xing header, soundfile guesses the length from the first frame, and stops there."""
    if sound.rate < 32000:  # here the rounding depends on the frame at which decoding began
        sound = replace(sound, warm_up=_LOW_MP3_WARM_UP, section=_LOW_MP3_SECTION)
    start = start_after_id3(item)
    xing = re.search(rb"(?s)(?:Xing|Info)\0\0\0[\3\7\13\17](.{8})", item.read(start, 64).tobytes())
    frames, size = struct.unpack(">2I", xing[1]) if xing else (0, 0)
    if xing and 0 <= item.size - start - size <= 128:  # the size of the old kind of tag
        return sound
    data = np.array(item.read(start))
    count, end = kernels.audio.count_mp3_frames(data)
    rest = data[end:].tobytes().lstrip(b"\0")
    is_cut = len(rest) < 1441 and rest[:1] in (b"", b"\xff")  # less than one more frame
    if not is_cut and not rest.startswith(_MP3_TAGS):
        raise NoFastPath("its frames have gaps between them")
    if xing and count < frames:
        raise damaged(f"it has {count:,} of its {frames:,} frames")
    length = count * (576 if sound.rate < 32000 else 1152)
    if count > frames + 1 if xing else length > sound.frames:
        raise NoFastPath("it is an MP3 whose header does not give its length")
    return sound if xing else replace(sound, frames=length)


def _checked_ogg(item: Item, sound: Sndfile, codec: str) -> Sndfile:
    """The last pages show a truncated or chained file, and where a seek in Vorbis goes wrong."""
    tail = item.read(item.size - 2 * _LONGEST_OGG_PAGE).tobytes()
    serial = item.read(14, 4).tobytes()
    pages = [found.start() for found in re.finditer(rb"(?s)OggS\0[\0-\7].{21}", tail)]
    if not pages or tail[pages[-1] + 14 :][:4] != serial:
        raise NoFastPath("it holds several streams")
    table = tail[pages[-1] + 27 :][: tail[pages[-1] + 26]]
    end = pages[-1] + 27 + tail[pages[-1] + 26] + sum(table)
    if end > len(tail) or tail[end : end + 1] == b"O":
        raise damaged("it ends in the middle of a page")
    if codec != "VORBIS":
        return sound
    # A page holds the number of samples up to its end, or -1 if no packet ends in it.
    ends = [struct.unpack_from("<q", tail, page + 6)[0] for page in pages]
    before = max((each for each in ends[:-1] if each >= 0), default=None)
    last_page = sound.frames if before is None else ends[-1] - before
    return replace(sound, last_seek=sound.frames - last_page - _WARM_UP[codec])
