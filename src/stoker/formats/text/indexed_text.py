"""Finds the text of any rows by the index: in the files themselves, or in their decoded text."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from stoker.arrays import Array, Ints, ints, offsets_of
from stoker.batch.values import Blobs
from stoker.formats.text.index import Index
from stoker.formats.text.records import Dialect, record_chunks
from stoker.runtime.once import Once
from stoker.runtime.threads import parallel_map
from stoker.sources.blobs import read_blobs
from stoker.storage.file_sets import Files
from stoker.storage.spool import Spool


@dataclass(frozen=True)
class _SpooledText:
    """The text of the files that are not read in place, and where each chunk is in it."""

    text: Array
    offsets: Ints


class TextSpooler:
    """Collects decoded chunks from several files at once."""

    def __init__(self, files: Files) -> None:
        others = " and the other files" if len(files.files) > 1 else ""
        self._spool = Spool(f"The decoded text of {files.files[0].path}{others}")
        self._lock = threading.Lock()
        self.offsets: list[list[int]] = [[] for _ in files.files]  # of each file's chunks

    def add(self, number: int, text: Array) -> None:
        with self._lock:
            self.offsets[number].append(self._spool.size)
            self._spool.write(text)

    def finish(self, chunk_counts: list[int]) -> _SpooledText:
        """The chunks of files that are read in place get the offset 0."""
        offsets = []
        for spooled, count in zip(self.offsets, chunk_counts, strict=True):
            offsets += spooled or [0] * count
        return _SpooledText(self._spool.finish(), ints(offsets))


class IndexedText:
    """The indexes of all files as one, in which rows and chunks are numbered through."""

    def __init__(self, files: Files, dialects: list[Dialect], indexes: Sequence[Index]) -> None:
        self.files = files
        self.dialects = dialects
        self.chunk_counts = [len(index.counts) for index in indexes]
        self.chunk_files = np.repeat(np.arange(len(indexes)), self.chunk_counts)
        self.edges = offsets_of([count for index in indexes for count in index.counts])
        self.in_place = np.array([index.in_place for index in indexes])
        self._chunk_offsets = ints([offset for index in indexes for offset in index.offsets])
        self._starts = np.concatenate([index.starts for index in indexes])
        self._spooled: Once[_SpooledText] = Once()  # a pickled copy decodes again if it must

    @property
    def size(self) -> int:
        """The bytes of all decoded text."""
        return int(self._starts[self.edges[1:] + np.arange(len(self.chunk_files))].sum())

    def adopt(self, spooler: TextSpooler) -> None:
        """Take over the text that indexing has spooled, and complete it before any worker forks."""
        self._spooled.get(partial(self._complete, spooler))

    def locate(self, rows: Ints, chunks: Ints) -> tuple[Ints, Ints]:
        """Return where each row starts in its chunk, and its size."""
        entries = rows + chunks  # each chunk before it has one entry more than it has rows
        starts = self._starts[entries]
        return starts, self._starts[entries + 1] - starts

    def gather(self, rows: Ints, chunks: Ints) -> Blobs:
        """Return the text of rows, with a line end after each. All are in place, or none is."""
        starts, sizes = self.locate(rows, chunks)
        files = self.chunk_files[chunks]
        if self.in_place[files[0]]:
            return read_blobs(self.files, files, starts + self._chunk_offsets[chunks], sizes, b"\n")
        spooled = self._spooled.get(lambda: self._complete(TextSpooler(self.files)))
        return read_blobs(spooled.text, files, starts + spooled.offsets[chunks], sizes, b"\n")

    def _complete(self, spooler: TextSpooler) -> _SpooledText:
        """Decode the chunks that the spooler lacks, which are the first ones of each file."""
        lacking = self.chunk_counts - ints(list(map(len, spooler.offsets)))

        def decode(number: int) -> None:
            dialect, later = self.dialects[number], spooler.offsets[number]
            spooler.offsets[number] = []
            for records in islice(record_chunks(dialect.decoded(), dialect), lacking[number]):
                spooler.add(number, records.text)
            spooler.offsets[number] += later
            self.files.files[number].check()

        parallel_map(decode, np.flatnonzero(~self.in_place & (lacking > 0)).tolist(), "Decoding")
        return spooler.finish(self.chunk_counts)
