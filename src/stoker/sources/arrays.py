"""The source for formats that hold arrays: a dense column for each field, over all segments."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from stoker.arrays import Ints, ints
from stoker.batch.box import Box, Wanted
from stoker.batch.field import Field
from stoker.batch.meaning import NO_MEANING, Meaning
from stoker.batch.reconciling import reconcile
from stoker.batch.values import Batch
from stoker.errors import listing
from stoker.sources.array_field import ArrayField
from stoker.sources.converted import in_line
from stoker.sources.in_chunks import ChunkReader
from stoker.sources.in_place import FileReader
from stoker.sources.layouts import (
    Compressed,
    Converted,
    InFile,
    InMemory,
    Layout,
    chunk_of,
    item_of,
    origin_of,
)
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.sources.template import FileStructure


@dataclass(frozen=True)
class SegmentArrays:
    """The arrays of one segment. `constants` hold for all its rows, as attributes do.

    `meanings` are those of rows, so their dimensions leave out the axis along which rows lie.
    """

    path: str
    layouts: dict[str, Layout]
    group: str | None = None
    constants: frozenset[str] = frozenset()
    structure: FileStructure | None = None
    meanings: dict[str, Meaning] = field(default_factory=dict)

    def row_field(self, name: str, row_axis: int | None) -> Field:
        """Return the field of an array's rows, for `reconcile`."""
        layout = self.layouts[name]
        shape = tuple(size for axis, size in enumerate(layout.shape) if axis != row_axis)
        field = Field(layout.dtype, shape, item_of(layout).kind)
        return field.meaning_as(self.meanings.get(name, NO_MEANING))


class Arrays(Source):
    """A source whose fields are arrays. `axis` is the row axis, or None if a segment is one row."""

    def __init__(
        self, by_segment: list[SegmentArrays], axis: int | None, ragged: Collection[str] = ()
    ) -> None:
        first = by_segment[0]
        self.segments = _count_rows(by_segment, axis)
        self._by_segment = by_segment
        self._constants = first.constants
        has_rows = np.diff(self.segments.offsets) > 0
        if axis is not None and has_rows.any() and not has_rows.all():
            # An empty array often has the default type and no other axes, and must not count.
            blank = _without_rows(by_segment[has_rows.argmax()], axis)
            by_segment = [each if has_rows[n] else blank for n, each in enumerate(by_segment)]
        self.columns: dict[str, ArrayField] = {}
        self._chunk_heights = np.zeros(len(by_segment), np.int64)
        self._layouts: list[Layout] = []
        for name in first.layouts:
            axes = len(by_segment[0].layouts[name].shape)
            row_axis = None if axis is None or name in first.constants else axis % axes
            layouts, meaning = _reconciled(by_segment, name, row_axis, self.segments)
            self._layouts += layouts
            if not any(layout.shape for layout in layouts):  # readers need an axis
                layouts = [_with_axis(layout) for layout in layouts]
                row_axis = 0
            is_ragged = name in ragged
            self.columns[name] = ArrayField(
                name, layouts, row_axis, self.segments, is_ragged, meaning
            )
            if row_axis is not None:
                heights = [chunk[row_axis] if (chunk := chunk_of(x)) else 0 for x in layouts]
                self._chunk_heights = np.maximum(self._chunk_heights, ints(heights))
        self.fields = {name: column.field for name, column in self.columns.items()}
        self.spans = frozenset(() if axis is None else self.fields.keys() - first.constants)

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        segments, rows = self.segments.locate(rows)
        return {
            name: self.columns[name].read(segments, self._stored_rows(name, rows), box)
            for name, box in wanted.items()
        }

    def explain(self, name: str) -> str:
        return "; ".join(reader.explain() for reader in self.columns[name].readers)

    def close(self) -> None:
        for reader in (each for column in self.columns.values() for each in column.all_readers()):
            if isinstance(reader, FileReader | ChunkReader):
                reader.close()

    def wasted_bytes(self, name: str) -> int:
        readers = self._multi_row_chunk_readers(name)
        return sum(reader.kept.size for reader in readers if not reader.kept.reserve())

    @property
    def is_downloaded_again(self) -> bool:
        readers = (reader for column in self.columns.values() for reader in column.all_readers())
        return any(isinstance(r, FileReader) and r.files.are_downloaded_again for r in readers)

    @staticmethod
    def chained(sources: list[Source]) -> "Arrays | None":
        """Return one source over the segments of all, if all are read in place and keep nothing."""
        plain = [source for source in sources if isinstance(source, Arrays)]
        by_segment = [arrays for source in plain for arrays in source._by_segment]
        axes = {column.axis for source in plain for column in source.columns.values()}
        kinds = {(arrays.group is None, arrays.constants) for arrays in by_segment}
        if len(plain) < len(sources) or len(axes) > 1 or len(kinds) > 1:
            return None
        layouts = (layout for source in plain for layout in source._layouts)
        is_dense = not any(field.ragged for field in plain[0].fields.values())
        if not is_dense or not all(isinstance(layout, InFile) for layout in layouts):
            return None
        return Arrays([replace(arrays, meanings={}) for arrays in by_segment], axes.pop())

    def room_to_keep(self) -> int:
        return sum(
            reader.kept.lacking()
            for name in self.columns
            for reader in self._multi_row_chunk_readers(name)
        )

    def _multi_row_chunk_readers(self, name: str) -> list[ChunkReader]:
        """The readers of a field that decode several rows to get at one."""
        axis, readers = self.columns[name].axis, self.columns[name].all_readers()
        chunked = [reader for reader in readers if isinstance(reader, ChunkReader)]
        tall = [reader for reader in chunked if axis is not None and reader.height(axis) > 1]
        return [reader for reader in tall if not reader.reads_in_place()]

    def decoded_bytes(self, name: str, rows: Ints, box: Box) -> int | None:
        segments, rows = self.segments.locate(rows)
        return self.columns[name].decoded_bytes(segments, self._stored_rows(name, rows), box)

    def contents(self) -> list[object] | None:
        origins = list(map(origin_of, self._layouts))
        return None if any(origin is None for origin in origins) else origins

    def chunk_edges(self) -> Ints:
        if self._chunk_heights.any():
            return self.edges_every(self._chunk_heights)
        return super().chunk_edges()

    def _stored_rows(self, name: str, rows: Ints) -> Ints:
        """Return the stored rows to read for a field. A constant has only row 0."""
        return np.zeros_like(rows) if name in self._constants else rows


def _reconciled(
    by_segment: list[SegmentArrays], name: str, axis: int | None, segments: Segments
) -> tuple[list[Layout], Meaning]:
    """Return a field's layouts, converted so that they have one meaning, and that meaning."""
    layouts = [arrays.layouts[name] for arrays in by_segment]
    meanings = [arrays.meanings.get(name, NO_MEANING) for arrays in by_segment]
    if meanings.count(meanings[0]) == len(meanings):
        return layouts, meanings[0]
    fields, paths = (
        [arrays.row_field(name, axis) for arrays in by_segment],
        [arrays.path for arrays in by_segment],
    )
    conversions = reconcile(name, fields, paths, name_of=segments.name)
    pairs = zip(layouts, conversions, strict=True)
    return [in_line(*pair, axis) for pair in pairs], conversions[0].field.meaning


def _without_rows(arrays: SegmentArrays, axis: int) -> SegmentArrays:
    """Return an empty segment with the same dtypes and row shapes."""
    layouts = dict(arrays.layouts)
    for name in layouts.keys() - arrays.constants:
        shape = list(layouts[name].shape)
        shape[axis] = 0
        layouts[name] = InMemory(np.empty(shape, layouts[name].dtype), item_of(layouts[name]))
    return replace(arrays, layouts=layouts)


def _with_axis(layout: Layout) -> Layout:
    """Return a scalar's layout as an array of length 1."""
    if isinstance(layout, InFile):
        return replace(layout, shape=(1,), strides=(layout.dtype.itemsize,))
    if isinstance(layout, Converted):
        return replace(layout, stored=_with_axis(layout.stored))
    assert isinstance(layout, InMemory | Compressed)
    return InMemory(layout.array[None], item_of(layout))


def _count_rows(by_segment: list[SegmentArrays], axis: int | None) -> Segments:
    """Raise unless all segments have the same fields, and those of each have the same length."""
    first = by_segment[0]
    paths = [arrays.path for arrays in by_segment]
    groups = None if first.group is None else [arrays.group or "" for arrays in by_segment]
    uncounted = Segments.of(paths, [0] * len(paths), groups)
    for number, arrays in enumerate(by_segment):
        for name in first.layouts.keys() ^ arrays.layouts.keys():
            lacks, has = (arrays, first) if name in first.layouts else (first, arrays)
            message = (
                f"this field is missing, though {has.group or has.path} has it. The fields "
                f"here are: {listing(lacks.layouts)}. Choose shared ones with fields=."
            )
            raise uncounted.error(message, number if lacks is arrays else 0, name, None)
    lengths = [_length(arrays, axis, uncounted, n) for n, arrays in enumerate(by_segment)]
    return Segments.of(paths, lengths, groups)


def _length(arrays: SegmentArrays, axis: int | None, segments: Segments, number: int) -> int:
    shapes = {name: x.shape for name, x in arrays.layouts.items() if name not in arrays.constants}
    if axis is None or not shapes:
        return 1
    lengths = {s[axis] if -len(s) <= axis < len(s) else None for s in shapes.values()}
    if len(lengths) == 1 and (length := lengths.pop()) is not None:
        return length
    found = listing(f"{name} {shape}" for name, shape in shapes.items())
    message = (
        f"expected fields of one length on axis {axis}, found: {found}. Choose those that belong "
        "together with fields=[...], or say what a row is with rows= or group=."
    )
    raise segments.error(message, number, None, None)
