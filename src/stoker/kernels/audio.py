"""Reads the headers of WAV, FLAC and MP3 files, and turns samples into floats."""

import numpy as np

from stoker.arrays import Array, Ints
from stoker.kernels.native import array_at, inline, kernel, subroutine

# A row of these describes interleaved samples. `WIDTH` is 2 for int16 and 4 for float32.
START, WIDTH, CHANNELS, FRAMES, RATE = range(5)

# Tags of four letters, as little-endian numbers.
_FLAC = 0x43614C66
_RIFF, _WAVE, _FORMAT, _DATA = 0x46464952, 0x45564157, 0x20746D66, 0x61746164
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# Layer III's bit rates in kb/s, by the index in a frame's header, for MPEG-1 and for later ones.
_MPEG1_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_SAMPLE_RATES = (44100, 48000, 32000, 0)


@inline
def _number(data: Array, at: int, size: int) -> int:
    value = 0
    for byte in range(size):
        value |= int(data[at + byte]) << 8 * byte
    return value


@subroutine
def _read_wav_header(head: Array, file_size: int, out: Ints) -> None:
    at, width, channels, rate = 12, 0, 0, 0
    while at + 8 <= len(head):
        tag, size = _number(head, at, 4), _number(head, at + 4, 4)
        at += 8
        if tag == _FORMAT and size >= 16 and at + size <= len(head):
            kind, bits = _number(head, at, 2), _number(head, at + 14, 2)
            if kind == _EXTENSIBLE and size >= 40:
                kind = _number(head, at + 24, 4)
            channels, rate = _number(head, at + 2, 2), _number(head, at + 4, 4)
            is_plain = (kind == _PCM and bits == 16) or (kind == _FLOAT and bits == 32)
            is_packed = _number(head, at + 12, 2) == channels * bits // 8
            width = bits // 8 if is_plain and is_packed and 0 < channels <= 64 else 0
        elif tag == _DATA:
            if width and 0 < size <= file_size - at:
                out[START], out[WIDTH], out[CHANNELS] = at, width, channels
                out[FRAMES], out[RATE] = size // (width * channels), rate
            return
        at += size + size % 2


@inline
def _read_flac_header(head: Array, out: Ints) -> None:
    """STREAMINFO has 20 bits of rate, 3 of channels, 5 of depth and 36 of length, or 0 for none."""
    word = 0
    for at in range(18, 26):
        word = word << 8 | int(head[at])
    if word & (1 << 36) - 1:
        out[WIDTH] = 2 if word >> 36 & 31 < 16 else 4
        out[CHANNELS], out[FRAMES] = (word >> 41 & 7) + 1, word & (1 << 36) - 1
        out[RATE] = word >> 44 & (1 << 20) - 1


@kernel
def read_headers(data: Array, offsets: Ints, sizes: Ints, out: Ints) -> None:
    """Describe each FLAC file, and each whole WAV file of int16 or float32, from its first bytes.

    Only a WAV file gets a `START`, and the rows of all other files stay zero.
    """
    for i in range(len(sizes)):
        head = data[offsets[i] : offsets[i + 1]]
        if len(head) < 26:
            continue
        if _number(head, 0, 4) == _RIFF and _number(head, 8, 4) == _WAVE:
            _read_wav_header(head, sizes[i], out[i])
        elif _number(head, 0, 4) == _FLAC and head[4] & 127 == 0:
            _read_flac_header(head, out[i])


@kernel
def count_mp3_frames(data: Array) -> tuple[int, int]:
    """Return how many whole Layer III frames lie end to end from the start, and where they end."""
    at, count = 0, 0
    while at + 4 <= len(data) and data[at] == 0xFF and data[at + 1] & 0xE6 == 0xE2:
        version, third = int(data[at + 1]) >> 3 & 3, int(data[at + 2])
        # Frames of another version or rate are another sound, which was appended to this one.
        if version != int(data[1]) >> 3 & 3 or third & 12 != data[2] & 12:
            break
        bits = _MPEG1_RATES[third >> 4] if version == 3 else _MPEG2_RATES[third >> 4]
        rate = _SAMPLE_RATES[third >> 2 & 3] >> (0 if version == 3 else 1 if version == 2 else 2)
        if not bits or not rate:
            break
        size = (144_000 if version == 3 else 72_000) * bits // rate + (third >> 1 & 1)
        if at + size > len(data):
            break
        at, count = at + size, count + 1
    return count, at


@inline
def _spread(samples: Array, channels: int, count: int, scale: np.float32, out: Array) -> None:
    """The common numbers of channels are constants here, so that their loops use SIMD."""
    if channels == 1:
        for n in range(count):
            out[n] = np.float32(samples[n]) * scale
    elif len(out) > count:
        for channel in range(channels):
            row = out[channel * count :]
            for n in range(count):
                row[n] = np.float32(samples[np.uint64(n * channels + channel)]) * scale
    elif channels == 2:
        for n in range(count):
            total = np.float32(samples[2 * n]) * scale + np.float32(samples[2 * n + 1]) * scale
            out[n] = total / np.float32(2)
    else:
        for n in range(count):
            total = np.float32(0)
            for channel in range(channels):
                total += np.float32(samples[n * channels + channel]) * scale
            out[n] = total / np.float32(channels)


@kernel
def to_floats(sounds: Ints, targets: Ints, is_mono: bool) -> None:
    """Write each sound, whose `START` is an address, as [channels, frames] or as their mean."""
    for i in range(len(sounds)):
        start, channels, count = sounds[i, START], sounds[i, CHANNELS], sounds[i, FRAMES]
        out = array_at(targets[i], count if is_mono else count * channels, np.float32)
        if sounds[i, WIDTH] == 2:
            shorts = array_at(start, count * channels, np.int16)
            _spread(shorts, channels, count, np.float32(1 / 32768), out)
        else:
            floats = array_at(start, count * channels, np.float32)
            _spread(floats, channels, count, np.float32(1), out)
