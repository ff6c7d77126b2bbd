"""Sounds as a medium."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from stoker.arrays import Array
from stoker.batch.field import Field
from stoker.codecs.foreign import HEAD, what_it_is
from stoker.errors import REPLACE_IT, BadItem, NoFastPath
from stoker.media.audio import samples
from stoker.media.audio.mp3 import start_after_id3
from stoker.media.audio.sndfile import Sndfile
from stoker.media.audio.tracks import Track
from stoker.media.encoded import EncodedItems
from stoker.media.item import Item, damaged
from stoker.media.item_cache import KeptItems
from stoker.media.medium import Header, ItemBatch, Medium, Slices
from stoker.media.video import containers

_FOR_SOUNDFILE = re.compile(
    rb"(?s)(RIFF|RIFX|RF64)....WAVE|riff\.\x91|fLaC|OggS\0|FORM....AIF[FC]|caff\0\x01|\.snd\0"
    rb"|NIST_1A\n|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd]"
)
# AAC, and MP3 after padding.
_FOR_PYAV = re.compile(rb"(?s)\xff[\xf0\xf1\xf8\xf9]|\0*\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")


@dataclass(frozen=True)
class AudioDecoder(Medium):
    """Decodes sounds to float32 [channels, time], or with `mono` to their mean.

    Without a `rate` to resample to, all must have the `common_rate`, which is that of the first.
    """

    name = "audio"
    extensions = ".wav .flac .mp3 .ogg .oga .opus .m4a .aac .aif .aiff .aifc .au .caf .sph .w64"
    signatures: ClassVar[tuple[bytes, ...]] = (b"fLaC\0", b"fLaC\x80")
    options = ("rate", "mono")
    found_in = ("video",)
    is_ragged = is_minor = True

    rate: int | None = None
    mono: bool = False
    common_rate: int | None = None

    @classmethod
    def of(cls, rate: int | None = None, mono: bool = False) -> Self:  # type: ignore[override]
        if rate is not None and rate not in range(samples.LEAST_RATE, samples.MOST_RATE + 1):
            raise ValueError(f"rate must be a whole number of Hz, from 100 to a million: {rate!r}")
        return cls(rate and int(rate), bool(mono))

    @classmethod
    def recognizes(cls, item: Item) -> bool:
        head = item.read(start_after_id3(item), HEAD).tobytes()
        return bool(_FOR_SOUNDFILE.match(head) or _FOR_PYAV.match(head)) or containers.is_one(head)

    def like(self, first: Header) -> Self:
        return replace(self, common_rate=first.rate)

    def usual_header(self) -> Header | None:
        return (
            Header(np.dtype(np.float32), (0,), (0,), self.rate) if self.mono and self.rate else None
        )

    def read_header(self, item: Item) -> Header:
        sound = item.parsed(_parse)
        if self.rate is None and self.common_rate not in (None, sound.rate):
            raise BadItem(
                f"its rate is {sound.rate:,} Hz, but the first sound has {self.common_rate:,}. "
                "Pass rate= to stoker.open or .decode, to resample them all."
            )
        rate = self.rate or sound.rate
        if rate != sound.rate and not samples.LEAST_RATE <= sound.rate <= samples.MOST_RATE:
            raise damaged(f"its rate is {sound.rate:,} Hz")
        frames = samples.resampled_length(sound.frames, sound.rate, rate)
        shape = (frames,) if self.mono else (sound.channels, frames)
        return Header(np.dtype(np.float32), shape, (len(shape) - 1,), rate)

    def decode(self, item: Item, box: Slices) -> Array:
        """Return a stretch of time as [frames, channels], in the narrowest form, for `Sounds`."""
        sound, header = item.parsed(_parse), self.read_header(item)
        wanted = range(header.shape[-1])[box[-1] if box else slice(None)]
        if not wanted:
            return np.empty((0, sound.channels), np.float32)
        item.check_growth(header.nbytes * len(wanted) // header.shape[-1], "crop it")
        if header.rate != sound.rate:
            rates = (sound.rate, header.rate or sound.rate)
            return samples.resample(
                partial(sound.read, item), sound.frames, rates, wanted, self.mono
            )
        found = sound.read(item, wanted.start, wanted.stop)
        if not self.mono or found[0].nbytes <= 4:
            return found
        samples.to_floats(found, mean := np.empty((len(found), 1), np.float32), is_mono=True)
        return mean

    def describe(self, item: Item) -> dict[str, str | float]:
        sound = item.parsed(_parse)
        return {
            "rates": f"{sound.rate} Hz",
            "layouts": {1: "mono", 2: "stereo"}.get(sound.channels, f"{sound.channels} channels"),
            "seconds": sound.frames / sound.rate,
        }

    def open_batch(self, items: EncodedItems, field: Field, kept: KeptItems | None) -> ItemBatch:
        from stoker.media.audio.batches import Sounds  # it imports Numba, which takes a while

        return Sounds(self, items, field, kept, resamples=self.rate is not None)


def _parse(item: Item) -> Sndfile | Track:
    head = (start := item.read(0, HEAD)).tobytes()
    if head.startswith(b"ID3"):
        head = item.read(start_after_id3(item), HEAD).tobytes()
    if _FOR_SOUNDFILE.match(head) and not containers.is_one(head):
        try:
            return Sndfile.of(item, start)
        except NoFastPath as reason:
            containers.import_av(f"{item.path or 'A sound'} ({reason})")
    elif not (_FOR_PYAV.match(head) or containers.is_one(head)):
        raise BadItem(what_it_is(head) or f"it is no sound of a known kind. {REPLACE_IT}")
    return Track.of(item)
