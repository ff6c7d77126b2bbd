"""Text in any compression and encoding."""

import bz2
import gzip
import lzma

import imagecodecs
import pytest

import stoker
from tests.formats.helpers import ROWS, json_lines, read_all

CODECS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": imagecodecs.zstd_encode,
}


@pytest.mark.parametrize("extension", CODECS)
def test_several_streams_in_one_file_and_damage_to_any(tmp_path, memory, extension):
    first, second = (
        CODECS[extension](json_lines(part).encode()) for part in (ROWS[:25], ROWS[25:])
    )
    (path := tmp_path / f"a.jsonl{extension}").write_bytes(first + second)
    assert read_all(path) == ROWS
    for damaged in (
        first + second[:-3],
        first + second[:2],
        first + b"?" + second[1:],
        first + second[:20] + b"\0???" + second[24:],
        b"",
    ):
        path.write_bytes(damaged)
        for attempt in (stoker.open, lambda path: list(stoker.DataLoader(stoker.stream(path), 8))):
            with pytest.raises(stoker.DataError, match="a.jsonl"):
                attempt(path)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("ascii_rows", [0, 300_000])
def test_the_encoding_is_found_however_late_it_shows(tmp_path, encoding, ascii_rows):
    text = "name,n\n" + "Ann,1\n" * ascii_rows + "São Paulo €,2\nBrasília,3\n"
    (path := tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert stoker.open(path)["name"][-2:].tolist() == ["São Paulo €", "Brasília"]


def test_a_late_damaged_byte_in_utf8_is_an_error_and_not_another_encoding(tmp_path):
    text = "name,n\n" + "Zoë,1\n" * 10_000
    (path := tmp_path / "a.csv").write_bytes(text.encode() + b"B\xffb,3\n")
    with pytest.raises(stoker.DataError, match="line 10002.*not UTF-8"):
        stoker.open(path)
