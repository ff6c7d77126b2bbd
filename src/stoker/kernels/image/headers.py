"""Reads the sizes of plain JPEG and PNG files from their headers. Checks all bounds."""

from typing import Any

from stoker.arrays import Array, Ints
from stoker.kernels.native import inline, kernel

OTHER, JPEG, PNG = range(3)
# The columns of a header. `HEIGHT_AT` is the offset of a JPEG's height in its file.
FORMAT, HEIGHT, WIDTH, CHANNELS, HEIGHT_AT = range(5)


@inline
def _number(data: Array, start: int, size: int) -> Any:
    value = 0
    for at in range(start, start + size):
        value = value << 8 | int(data[at])
    return value


@inline
def _read_jpeg(data: Array, header: Ints) -> None:
    """Accept 8 bits in one or three channels, and only a file that is complete.

    libjpeg would fill a truncated image with grey. Zeros after the end marker are padding.
    """
    end, at = len(data), 2
    while end > 2 and not data[end - 1]:
        end -= 1
    if _number(data, end - 2, 2) != 0xFFD9:
        return
    # 0xDA starts the image data, and 0xFF is a fill byte. Neither can be skipped by its length.
    while at + 10 <= end and data[at] == 0xFF and data[at + 1] != 0xDA and data[at + 1] != 0xFF:
        if 0xC0 <= data[at + 1] <= 0xC2:  # baseline, extended and progressive frames
            if data[at + 4] == 8 and (data[at + 9] == 1 or data[at + 9] == 3):
                header[FORMAT], header[CHANNELS], header[HEIGHT_AT] = JPEG, data[at + 9], at + 5
                header[HEIGHT], header[WIDTH] = _number(data, at + 5, 2), _number(data, at + 7, 2)
            return
        at += 2 + _number(data, at + 2, 2)


@inline
def _read_png(data: Array, header: Ints) -> None:
    """Accept plain 8-bit grey or RGB: no interlacing, and no chunk libpng acts on or warns of."""
    if len(data) < 33 or data[24] != 8 or (data[25] != 0 and data[25] != 2) or data[28]:
        return
    at = 8
    while at + 8 <= len(data):
        name = _number(data, at + 4, 4)
        if name == 0x49444154:  # IDAT
            header[FORMAT], header[CHANNELS] = PNG, data[25] + 1
            header[HEIGHT], header[WIDTH] = _number(data, 20, 4), _number(data, 16, 4)
            return
        if name not in (0x49484452, 0x70485973, 0x74455874, 0x74494D45):  # IHDR, pHYs, tEXt, tIME
            return
        at += 12 + _number(data, at, 4)


@kernel
def read(data: Array, offsets: Ints, most_pixels: int, out: Ints) -> None:
    """Read each file's header into a row of `out`, which must start as zeros."""
    for i in range(len(out)):
        file = data[offsets[i] : offsets[i + 1]]
        if len(file) >= 8 and _number(file, 0, 3) == 0xFFD8FF:
            _read_jpeg(file, out[i])
        elif len(file) >= 8 and _number(file, 1, 7) == 0x504E470D0A1A0A and file[0] == 0x89:
            _read_png(file, out[i])
        # A file that claims more pixels than its bytes can hold is judged by `codecs.pillow`.
        room = len(file) * (512 if out[i, FORMAT] == JPEG else 1032)
        if not 0 < float(out[i, HEIGHT]) * out[i, WIDTH] <= min(most_pixels, room):
            out[i, FORMAT] = OTHER
