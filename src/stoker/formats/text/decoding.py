"""Any text file as UTF-8, whatever encoding it was saved in."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

from stoker.codecs import compression
from stoker.errors import DataError
from stoker.runtime.notices import notice
from stoker.storage.files import File

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNMARKED = {rb"([^\0]\0){2}": "utf-16-le", rb"(\0[^\0]){2}": "utf-16-be"}
_MULTIBYTE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


class DecodedText:
    """Iterate for the bytes. Afterwards, `changed` says whether they differ from the file's.

    Text that is not UTF-8 is taken for `fallback`, if nothing near or before it was UTF-8.
    """

    def __init__(self, file: File, encoding: str | None, fallback: str | None = None) -> None:
        self._file, self._path, self._fallback = file, file.path, fallback
        try:
            self._encoding = encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is not one that Python knows") from None
        self.changed = compression.codec_of(file) is not None

    def __iter__(self) -> Iterator[bytes]:
        chunks: Iterator[bytes] = filter(None, compression.chunks(self._file))
        head = next(chunks, b"")
        chunks = chain([head], chunks)
        encoding, line = self._encoding or _wide_encoding(head), 1
        if encoding is None and self._fallback:
            for chunk in chunks:  # ASCII reads the same either way
                if not chunk.isascii():
                    chunk += next(chunks, b"")
                    encoding = "utf-8" if _is_mostly_utf8(chunk) else self._fallback
                    chunks = chain([chunk], chunks)
                    break
                line += chunk.count(b"\n")
                yield chunk
        if encoding is None or encoding in ("utf-8", "utf-8-sig"):
            yield from chunks  # the parsers check it, and know the line
        else:
            yield from self._recoded(chunks, encoding, line)

    def _recoded(self, chunks: Iterator[bytes], encoding: str, line: int) -> Iterator[bytes]:
        self.changed = True
        if encoding == self._fallback and not self._encoding:
            message = f"{self._path} is not UTF-8, and is read as {encoding}."
            notice(f"{message} Pass encoding= to settle it.")
        decoder = codecs.getincrementaldecoder(encoding)()
        for chunk in chain(chunks, [b""]):
            try:
                text = decoder.decode(chunk, not chunk)
            except UnicodeError as error:
                before = chunk[: getattr(error, "start", 0)].count(b"\n")
                raise not_text(self._path, line + before, encoding) from error
            line += text.count("\n")
            yield text.encode()


def not_text(path: str, line: int, encoding: str = "UTF-8") -> DataError:
    remedy = "Mend it, or pass the file's encoding=, such as 'cp1252'."
    return DataError(f"this is not {encoding} text. {remedy}", path, line=line)


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file starts like one of them."""
    marked = (name for mark, name in _MARKS.items() if head.startswith(mark))
    unmarked = (name for pattern, name in _UNMARKED.items() if re.match(pattern, head))
    return next(chain(marked, unmarked), None)


def _is_mostly_utf8(data: bytes) -> bool:
    good = len(_MULTIBYTE.findall(data, 0, 1 << 22))
    return good >= codecs.utf_8_decode(data, "replace", False)[0].count("\ufffd")
