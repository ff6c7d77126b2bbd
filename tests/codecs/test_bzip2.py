"""bzip2 files against Python's `bz2`: whole, damaged, and with a reader left open."""

import bz2
import io
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.codecs import bzip2, compression
from stoker.storage.files import File

TEXT = np.random.default_rng(0).integers(97, 123, 250_000, np.uint8).tobytes()
FIRST = bz2.compress(TEXT, 1)  # three blocks
LAST = bz2.compress(b"end")
EMPTY = bz2.compress(b"")


@pytest.fixture(autouse=True)
def pieces_smaller_than_a_block(monkeypatch):
    monkeypatch.setattr(compression, "PIECE", 30_000)


def pieces_of(folder, content):
    (path := folder / "a.bz2").write_bytes(content)
    return compression.pieces(File(str(path)))


@pytest.mark.parametrize(
    "content",
    [FIRST, EMPTY, FIRST + EMPTY + LAST, EMPTY + LAST + EMPTY, bz2.compress(bytes(3 << 20))],
    ids=range(5),
)
def test_whole_streams_need_no_second_decoder(content):
    assert b"".join(bzip2.pieces(io.BytesIO(content), 30_000)) == bz2.decompress(content)


def test_streams_are_read_on_after_padding(tmp_path):
    assert b"".join(pieces_of(tmp_path, FIRST + bytes(9) + LAST + bytes(512))) == TEXT + b"end"


@pytest.mark.parametrize(
    "ending",
    [b"x", b"\n", b"B", b"BZh9", b"some other bytes", b"BXh" + LAST[3:], LAST[:7], LAST[:-1]],
    ids=range(8),
)
def test_anything_else_after_a_stream_is_an_error(tmp_path, ending):
    with pytest.raises(stoker.DataError, match="truncated or damaged"):
        list(pieces_of(tmp_path, FIRST + ending))


@given(st.integers(10, len(FIRST + LAST) - 2), st.integers(0, 7), st.booleans())
def test_damage_never_gives_a_wrong_byte(tmp_path, offset, bit, is_cut):
    content = bytearray(FIRST + LAST)
    content[offset] ^= 1 << bit
    if is_cut:
        del content[offset + (offset == len(FIRST)) :]
    found = bytearray()
    try:
        for piece in pieces_of(tmp_path, content):
            found += piece
    except stoker.DataError:
        assert (TEXT + b"end").startswith(found)
    else:
        assert found == TEXT + b"end"  # some bits mean nothing


@pytest.mark.parametrize("offset", [11, 15, 16, 3000, 70_000])
def test_a_block_that_fails_its_checksum_gives_nothing(tmp_path, offset):
    content = bytearray(FIRST)
    content[offset] ^= 4
    found = bytearray()
    with pytest.raises(stoker.DataError, match="truncated or damaged"):
        for piece in pieces_of(tmp_path, content):
            found += piece
    assert TEXT.startswith(found)


@pytest.mark.parametrize("failure", [OSError("gone"), KeyboardInterrupt(), SystemExit(3)])
@pytest.mark.posix
def test_what_a_read_raises_reaches_the_caller(failure):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise failure
            return super().read(size)

    with pytest.raises(type(failure)) as raised:
        list(bzip2.pieces(Failing(FIRST), 30_000))
    assert raised.value is failure


LEFT_OPEN = """
import os, signal, sys
from stoker.codecs import compression
from stoker.storage.files import File

compression.PIECE = 30_000
pieces = compression.pieces(File(sys.argv[1]))
whole = b"".join(compression.pieces(File(sys.argv[1])))
first = next(pieces)
if not os.fork():
    os._exit(b"".join(compression.pieces(File(sys.argv[1]))) != whole)
assert os.wait()[1] == 0 and first + b"".join(pieces) == whole
pieces = compression.pieces(File(sys.argv[1]))
next(pieces)
if sys.argv[2] == "interrupt":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)
"""


@pytest.mark.parametrize("ending, code", [("exit", 0), ("interrupt", -signal.SIGINT)])
def test_an_open_reader_harms_neither_a_fork_nor_the_exit(tmp_path, ending, code):
    (path := tmp_path / "a.bz2").write_bytes(FIRST * 3)
    done = subprocess.run([sys.executable, "-c", LEFT_OPEN, path, ending], capture_output=True)
    assert done.returncode == code, done.stderr
