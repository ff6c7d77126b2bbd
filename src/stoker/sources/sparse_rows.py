"""The reader for CSR matrices, which gives their rows dense."""

import numpy as np

from stoker import kernels
from stoker.arrays import Array, Ints, groups, ints, offsets_of, ranges
from stoker.batch import buffers
from stoker.errors import DataError
from stoker.sources.boxes import BoxReader, StoredBoxes
from stoker.sources.layouts import SparseRows, shapes_of

_LONGEST_PIECE = 512  # items of a row that are one box


class SparseReader:
    """Reads boxes of CSR matrices, through a reader for their values and one for their columns."""

    def __init__(
        self, name: str, layouts: list[SparseRows], values: BoxReader, columns: BoxReader
    ) -> None:
        self._name = name
        self._layouts = layouts
        self._shapes = shapes_of(layouts)
        self.inner = [values, columns]

    def explain(self) -> str:
        return f"sparse rows made dense, from {self.inner[0].explain()}"

    def read(self, boxes: StoredBoxes) -> None:
        boxes.check_within(self._shapes)
        for number, picks in groups(boxes.segments):
            self._read_matrix(number, boxes[picks])

    def _read_matrix(self, number: int, boxes: StoredBoxes) -> None:
        layout, (height, width) = self._layouts[number], boxes.extents.tolist()
        rows = (boxes.starts[:, :1] + np.arange(height)).ravel()
        starts, stops = layout.offsets[rows], layout.offsets[rows + 1]
        values, columns, firsts = self._read_ranges(number, starts, stops)
        item = boxes.out.itemsize
        targets = (boxes.targets[:, None] + np.arange(height) * boxes.strides[0]).ravel() // item
        bad = kernels.io.sparse.fill_rows(
            (values, columns, firsts, firsts + stops - starts),
            (boxes.out.reshape(-1), targets, int(boxes.strides[1]) // item),
            np.repeat(boxes.starts[:, 1], height),
            width,
            layout.shape[1],
        )
        if bad >= 0:
            message = f"a column index is beyond the {layout.shape[1]:,} columns."
            remedy = "The file is damaged: copy or write it again."
            raise DataError(f"{message} {remedy}", layout.path, self._name, int(rows[bad]))

    def _read_ranges(self, number: int, starts: Ints, stops: Ints) -> tuple[Array, Array, Ints]:
        """Read ranges of the values and the columns, and return where each range starts in them.

        A reader takes boxes of one size. So a range is covered with several, of which the last
        overlaps the one before it, and a short range is widened to one box.
        """
        layout = self._layouts[number]
        total = layout.values.shape[0]
        piece = min(total // (2 * layout.shape[0]) + 1, _LONGEST_PIECE)  # half of an average row
        lows = np.minimum(starts, total - piece)
        sizes = np.where(stops > starts, np.maximum(stops - lows, piece), 0)
        firsts, counts = offsets_of(sizes), -(-sizes // piece)
        shifts = ranges(np.zeros_like(counts), counts) * piece
        shifts = np.minimum(shifts, np.repeat(sizes - piece, counts))
        sources, targets = np.repeat(lows, counts) + shifts, np.repeat(firsts[:-1], counts) + shifts
        found = []
        for reader, stored in zip(self.inner, (layout.values, layout.columns), strict=True):
            item = stored.dtype.itemsize
            out = buffers.scratch(int(firsts[-1]) * item).view(stored.dtype)
            if len(out):
                segments = np.full_like(sources, number)
                geometry = ints([piece]), out, targets * item, ints([item])
                reader.read(StoredBoxes(segments, sources[:, None], *geometry))
            found.append(out.astype(stored.dtype.newbyteorder("="), copy=False))
        return found[0], found[1], firsts[:-1] + starts - lows
