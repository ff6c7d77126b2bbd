"""Plain text with a line a row. Blank lines are rows too, so that parallel files stay aligned."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from stoker.errors import no_such_field
from stoker.formats.columns import arrow
from stoker.formats.options import Options
from stoker.formats.text.decoding import DecodedText, not_text
from stoker.formats.text.records import ColumnRequest, Dialect, Marks, Records
from stoker.formats.text.streamed import streamed
from stoker.formats.text.table import TextTable
from stoker.sources.blobs import read_blobs
from stoker.sources.source import Source
from stoker.sources.stream_source import StreamSource
from stoker.storage.files import File
from stoker.storage.paths import Paths


def open_source(paths: Paths, options: Options) -> Source:
    return TextTable(paths, options, partial(PlainLines, options.extra.get("encoding")))


def open_stream(paths: Paths, options: Options) -> StreamSource:
    return streamed(paths, options, partial(PlainLines, options.extra.get("encoding")))


@dataclass
class PlainLines(Dialect):
    """One text file. Its field "text" has each line without the line end."""

    encoding: str | None
    path: str
    marks = Marks(keeps_blank=True)
    header = ("text",)

    def decoded(self, limited: bool = False) -> DecodedText:
        return DecodedText(File(self.path), self.encoding, limited)

    def columns(
        self, records: Records, wanted: ColumnRequest | None
    ) -> dict[str, arrow.ArrowColumn]:
        for name in (wanted or {}).keys() - {"text"}:
            raise no_such_field(name, ["text"], self.path)
        sizes = records.ends - records.starts
        sizes -= (sizes > 0) & (records.text[records.ends - 1] == ord("\r"))
        lines = read_blobs(records.text, np.zeros_like(sizes), records.starts, sizes)
        memory = [None, pa.py_buffer(lines.offsets), pa.py_buffer(lines.values)]
        column = pa.Array.from_buffers(pa.large_string(), len(lines), memory)
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            found = (
                n for n, x in enumerate(records.each()) if x.decode(errors="ignore").encode() != x
            )
            raise not_text(self.path, records.line_of(next(found, 0)) or 1) from error
        return {"text": column}
