"""Headerless binary files, and those that only seem so."""

import io
import re

import numpy as np
import pytest
from PIL import Image

import stoker
from tests.support import same, write_h5


def test_dtype_never_turns_a_header_into_rows(tmp_path):
    np.save(path := tmp_path / "a.npy", tokens := np.arange(64, dtype="u2").reshape(16, 4))
    same(stoker.open(path, dtype="uint16")["data"][:], tokens)
    same(stoker.open(path, dtype="uint16", shape=8)["data"][:], tokens.reshape(8, 8))
    assert len(stoker.open(path, dtype="uint8", offset=0)) == path.stat().st_size
    np.savez(tmp_path / "a.npz", tokens), write_h5(tmp_path / "a.h5", {"x": tokens})
    for name in ("a.npy", "a.npz", "a.h5"):
        with pytest.raises(stoker.DataError, match=f"{name}.*header.*Leave out dtype="):
            stoker.open(tmp_path / name, dtype="uint8")


def image(kind):
    Image.new("L", (4, 4)).save(stream := io.BytesIO(), kind)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"RIFF\x24\0\0\0WAVEfmt " + bytes(40), "audio"),
        (b"NIST_1A\n   1024\n" + bytes(40), "audio"),
        (b"\0\0\0\x18ftypisom" + bytes(40), "video"),
        ((348).to_bytes(344, "little") + b"n+1\0" + bytes(8), "NIfTI"),
        (b"\x1f\x8b\x08\0" + bytes(8), "gzip. Decompress it"),
        *((image(kind), "an image") for kind in ("PNG", "JPEG", "TIFF", "BMP", "PPM")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_is_read_as_values_only_if_that_is_asked_for(tmp_path, data, kind):
    (path := tmp_path / "a.dat").write_bytes(data)
    with pytest.raises(stoker.DataError, match=f"headerless.*{kind}.*offset=0"):
        stoker.open(path, dtype="uint8")
    assert stoker.open(path, dtype="uint8", offset=0)["data"][:].tobytes() == data


@pytest.mark.parametrize(
    "header",
    [
        np.array([0x801, 2], ">i4"),
        np.array([0x803, 2, 1, 1], ">i4"),
        np.pad(np.array([20240520, 1, 2], "<i4"), (0, 253)),
    ],
)
def test_the_offset_that_an_error_gives_skips_the_header(tmp_path, header):
    (path := tmp_path / "a.bin").write_bytes(header.tobytes() + b"\7\3")
    with pytest.raises(stoker.DataError) as error:
        stoker.open(path, dtype="uint8")
    offset = int(re.search(r"Pass offset=(\d+)", str(error.value))[1])
    assert stoker.open(path, dtype="uint8", offset=offset)["data"][:].tolist() == [7, 3]
