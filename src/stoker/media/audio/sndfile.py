"""Reads sounds through soundfile, which for each codec is trusted only as far as it is right."""

import os
import re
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
from stoker.media.audio import mp3, ogg
from stoker.media.item import Item, damaged

_SHORT = ("PCM_S8", "PCM_U8", "PCM_16", "ULAW", "ALAW")  # these fit int16 exactly
_SEEKS_EXACTLY = (*_SHORT, "PCM_24", "PCM_32", "FLOAT", "DOUBLE")
# The samples after a seek from which a lossy codec gives those of a full decode. An MP3 frame may
# use bytes of the 85 before it, and Opus predicts speech from the past with a slow decay.
_WARM_UP = {"VORBIS": 1 << 13, "MPEG_LAYER_III": 1 << 16, "OPUS": 1 << 18}
# Even then, MP3's rounding and the noise that fills Opus's pauses depend on where decoding began.
_SECTION = 1 << 19
_MOST_MP3_SECTIONS = 32  # a seek in an MP3 goes through all the frames before it
_UNKNOWN_SIZE = 0x7F000000  # a writer to a pipe puts this or more in place of the data's size
_SIZE_OF_SAMPLES = re.compile(r"(?m)^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)")
_SIZE_OF_FILE = re.compile(r"(?m)^ *(?:riff|Riff size) *: (\d+) \(should be (\d+)\)")
_SPHERE_LENGTH = re.compile(rb"sample_count -i (\d+)")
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
    kind: str = ""  # as soundfile names the format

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
                kind=kind,
            )
        _check_size(item, kind, log)
        if sound.frames > 1 << 62 or (
            codec.startswith("MPEG") and (kind, codec[-3:]) != ("MP3", "III")
        ):
            raise NoFastPath("its header has no length")
        declared = _SPHERE_LENGTH.search(item.read(0, 1024).tobytes()) if kind == "NIST" else None
        if sound.frames < (int(declared[1]) if declared else 0):
            raise damaged(f"it has {sound.frames:,} samples, which is less than its header says")
        if kind == "MP3":
            frames = mp3.true_length(item, sound.frames, sound.rate)
            return replace(
                sound, frames=frames, section=max(_SECTION, frames // _MOST_MP3_SECTIONS)
            )
        if kind == "OGG":
            last_page = ogg.samples_in_last_page(item)
            if codec == "OPUS":
                return replace(sound, section=_SECTION)
            if "nonsensical" in log:  # it was cut without encoding, and all seeks are off
                return replace(sound, warm_up=None)
            # In Vorbis, a seek into the last page lands in the wrong place.
            return replace(sound, last_seek=sound.frames - last_page - _WARM_UP["VORBIS"])
        return sound

    def read(self, item: Item, start: int, stop: int) -> Array:
        if self.kind == "MP3":
            mp3.check_frames(item)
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
        is_ogg = self.kind == "OGG"
        with _opened(item, as_stream=is_ogg) as file:
            # Without a seek even to the start, Opus may keep the samples that it is to skip.
            if first or self.warm_up:
                file.seek(first)
            file.seekable = lambda: False  # or it would seek again after the read, at some cost
            offset = file.name.tell() if is_ogg and first else 0
            found = len(file.read(out=out))
            if is_ogg:
                ogg.check_pages(
                    item, offset, item.size if stop == self.frames else file.name.tell()
                )
        if found < len(out):
            raise damaged(f"it ends after {first + found:,} of its {self.frames:,} samples")
        return out[start - first :]


@contextmanager
def _opened(item: Item, as_stream: bool = False) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "audio", "Audio")
    with item.for_library(as_stream) as source:
        if not isinstance(source, str):
            # Both ends are read now, or the opening would wait for a bucket with the lock held.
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
            raise damaged(
                f"or soundfile lacks its codec: {reason or 'it is not decoded'}"
            ) from error


def _check_size(item: Item, kind: str, log: str) -> None:
    """soundfile takes a truncated file for a shorter one, and only logs what it has expected."""
    pattern = _SIZE_OF_FILE if kind in ("W64", "RF64") else _SIZE_OF_SAMPLES
    for declared, present in (map(int, pair) for pair in pattern.findall(log)):
        is_unknown = declared >> 62 or (kind not in ("W64", "RF64") and declared >= _UNKNOWN_SIZE)
        if declared > present + 1 and not is_unknown:  # some writers count a byte of padding
            raise damaged(f"it has {present:,} of its {declared:,} bytes")
