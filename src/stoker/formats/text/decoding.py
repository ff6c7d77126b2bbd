"""Any text file as UTF-8, whatever encoding it was saved in."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain

import numpy as np

from stoker.codecs import compression
from stoker.codecs.foreign import refuse_placeholder, refuse_zip
from stoker.errors import DataError
from stoker.storage.files import File

UTF = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_CODE_PAGES = ("gb18030", *(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1259))))
_LEAD, _WINDOW = 1 << 8, 1 << 16  # what chardet sees before and from the first byte beyond ASCII
_NOT_ASCII = re.compile(rb"[\0\x80-\xff]")


class DecodedText:
    """Yields a file's text in UTF-8 pieces, decompressed and transcoded as needed.

    Afterwards, `changed` says whether that differs from the file's bytes. Without an `encoding`,
    chardet chooses among the `candidates` once the text is no longer ASCII. `limited` is passed to
    `compression.pieces`.
    """

    def __init__(
        self,
        file: File,
        encoding: str | None,
        limited: bool = False,
        candidates: tuple[str, ...] = UTF + _CODE_PAGES,
    ) -> None:
        self._file = file
        self._candidates = candidates
        self._limited = limited
        try:
            self._given = encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"encoding={encoding!r} is not one that Python knows") from None
        refuse_placeholder(file)
        refuse_zip(file)
        self.changed = compression.codec_of(file) is not None

    def __iter__(self) -> Iterator[bytes]:
        pieces: Iterator[bytes] = filter(None, compression.pieces(self._file, self._limited))
        line, before = 1, b""
        for piece in pieces:
            if self._given or not piece.isascii() or b"\0" in piece:
                break
            line += int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord("\n")))
            before = (before + piece[-_LEAD:])[-_LEAD:]
            yield piece
        else:
            return
        encoding = self._given
        if not encoding:
            # Neither end of the window may depend on the pieces, which differ from codec to codec.
            start = first.start() if (first := _NOT_ASCII.search(piece)) else 0
            while len(piece) < start + _WINDOW and (more := next(pieces, None)):
                piece += more
            before = (before + piece[:start])[-_LEAD:]
            encoding = self._detect(before + piece[start : start + _WINDOW], line)
        pieces = chain([piece], pieces)
        if encoding in ("ascii", "utf-8", "utf-8-sig"):
            yield from pieces  # the parsers check it, and know the line
        else:
            yield from self._transcode(pieces, encoding, line)

    def _detect(self, window: bytes, line: int) -> str:
        import chardet

        found = chardet.detect(
            window,
            include_encodings=("ascii", *self._candidates),
            compat_names=False,
            no_match_encoding="utf-8",
        )
        if not found["encoding"]:
            raise not_text(self._file.path, line)
        return codecs.lookup(found["encoding"]).name

    def _transcode(self, pieces: Iterator[bytes], encoding: str, line: int) -> Iterator[bytes]:
        self.changed = True
        path = self._file.path
        decoder = codecs.getincrementaldecoder(encoding)()
        for piece in chain(pieces, [b""]):
            try:
                text = decoder.decode(piece, not piece)
            except UnicodeError as error:
                before = piece[: getattr(error, "start", 0)].count(b"\n")
                raise not_text(path, line + before, encoding) from error
            line += text.count("\n")
            yield text.encode()


def not_text(path: str, line: int, encoding: str = "UTF-8") -> DataError:
    """Make the error for a line that is not valid in `encoding`."""
    remedy = "Mend it, or pass the file's encoding=, such as 'cp1252'."
    return DataError(f"this is not {encoding} text. {remedy}", path, line=line)
