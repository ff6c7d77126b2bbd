"""Any text file as UTF-8, whatever encoding it was saved in."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain

from stoker.codecs import compression
from stoker.codecs.foreign import refuse_placeholder, refuse_zip
from stoker.errors import DataError
from stoker.runtime.notices import notice
from stoker.storage.files import File

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be", "cp1252")
_NON_ASCII_LINE = re.compile(rb"[\x80-\xff].*\n")


def csv_encoding(text: bytes) -> str:
    """Detect which of the encodings that spreadsheets write some text is in."""
    import chardet

    # chardet calls UTF-8 with one damaged byte cp1252, which would garble all its other letters.
    # So it sees one line, and damage further on is an error. Only UTF-16 has zeros, and needs more.
    line = None if b"\0" in text else _NON_ASCII_LINE.search(text)
    end = line.end() if line else len(text)
    # It takes text with control codes for binary data. That is UTF-8 or UTF-16, as JSON would be.
    found = chardet.detect(text, include_encodings=_ENCODINGS, max_bytes=end)
    return found["encoding"] or json.detect_encoding(text)


class DecodedText:
    """Yields a file's text in UTF-8 chunks, decompressed and transcoded as needed.

    Afterwards, `changed` says whether that differs from the file's bytes. Without an `encoding`,
    `detect` names it from the first chunk that is not plain ASCII. `limited` is passed to
    `compression.chunks`.
    """

    def __init__(
        self,
        file: File,
        encoding: str | None,
        detect: Callable[[bytes], str],
        limited: bool = False,
    ) -> None:
        self._file, self._detect, self._limited = file, detect, limited
        try:
            self._given = encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is not one that Python knows") from None
        refuse_placeholder(file)
        refuse_zip(file)
        self.changed = compression.codec_of(file) is not None

    def __iter__(self) -> Iterator[bytes]:
        chunks: Iterator[bytes] = filter(None, compression.chunks(self._file, self._limited))
        line = 1
        for chunk in chunks:
            if self._given or not chunk.isascii() or b"\0" in chunk:
                break
            line += chunk.count(b"\n")
            yield chunk
        else:
            return
        start = [chunk, next(chunks, b"")]  # the first may end in the middle of a character
        encoding = self._given or codecs.lookup(self._detect(b"".join(start))).name
        chunks = chain(filter(None, start), chunks)
        if encoding in ("utf-8", "utf-8-sig"):
            yield from chunks  # the parsers check it, and know the line
        else:
            yield from self._transcode(chunks, encoding, line)

    def _transcode(self, chunks: Iterator[bytes], encoding: str, line: int) -> Iterator[bytes]:
        self.changed, path = True, self._file.path
        if encoding == "cp1252" and not self._given:
            notice(f"{path} is not UTF-8, and is read as cp1252. Pass encoding= to settle it.")
        decoder = codecs.getincrementaldecoder(encoding)()
        for chunk in chain(chunks, [b""]):
            try:
                text = decoder.decode(chunk, not chunk)
            except UnicodeError as error:
                before = chunk[: getattr(error, "start", 0)].count(b"\n")
                raise not_text(path, line + before, encoding) from error
            line += text.count("\n")
            yield text.encode()


def not_text(path: str, line: int, encoding: str = "UTF-8") -> DataError:
    """Make the error for a line that is not valid in `encoding`."""
    remedy = "Mend it, or pass the file's encoding=, such as 'cp1252'."
    return DataError(f"this is not {encoding} text. {remedy}", path, line=line)
