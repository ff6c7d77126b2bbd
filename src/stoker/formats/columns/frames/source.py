"""The source for columns that lie in memory or in memory maps, each with a reader of its own."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Ints, slices
from stoker.batch.box import WHOLE, Box, Wanted
from stoker.batch.values import Batch, Ragged, Values
from stoker.errors import DataError
from stoker.formats.columns.frames.categories import Categories
from stoker.formats.columns.frames.column_reader import ColumnReader
from stoker.runtime.once import Once
from stoker.sources.chunked_values import BadOffsets
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.storage.files import File


def _read_column(column: ColumnReader, rows: Ints, box: Box) -> Values:
    if box.form == "shape" and column.field.shape == (None,):
        if (lengths := column.lengths(rows)) is not None:
            return box.cut_shapes(lengths[:, None])
    return box.cut(column.take(rows))


@dataclass(eq=False)
class Frame(Source):
    """Named columns of one length.

    `reopen` makes the source again, which is how it is pickled: that copies no mapped data. `files`
    are those that the columns lie in, and `recipe` is whatever else decides their values. With an
    `order`, row `i` is row `order[i]` of the columns. Closing it drops its `columns` for good,
    and a reopened frame has them from then on.
    """

    columns: dict[str, ColumnReader]
    segments: Segments
    reopen: Callable[[], "Frame"]
    hidden: frozenset[str] = frozenset()
    files: Sequence[File] = ()
    recipe: object = None
    order: Ints | None = None

    def __post_init__(self) -> None:
        self.fields = {name: column.field for name, column in self.columns.items()}
        self._reopened: Once[Frame] = Once()
        self._category_names = {name: self.fields[name].names for name in self._renumbered()}

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.reopen, self._category_names)

    def close(self) -> None:
        if self.files:
            self.columns, self._reopened = {}, Once()

    def _open_columns(self) -> dict[str, ColumnReader]:
        reopen = partial(_reopened, self.reopen, self._category_names)
        return self.columns or self._reopened.get(reopen).columns

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        # Reading a map of a file that has been cut short would kill the process.
        for file in self._files_of(rows):
            file.check()
        stored = rows if self.order is None else self.order[rows]
        batch, columns = {}, self._open_columns()
        for name, box in wanted.items():
            try:
                batch[name] = _read_column(columns[name], stored, box)
            except BadOffsets:
                message = "the offsets of this column are damaged. Copy or write the file again."
                raise DataError(message, self.files[0].path if self.files else None, name) from None
        return batch

    def explain(self, name: str) -> str:
        return self._open_columns()[name].explain()

    def contents(self) -> list[object]:
        names = [field.names for field in self.fields.values()]
        if self.files:
            return [*self.files, self.recipe, self.order, names]
        return [self._digest(np.arange(self.segments.length), self.fields), names]

    def identifying_values(self) -> list[object]:
        columns = {name: each.for_sample() for name, each in self._open_columns().items()}
        frame, length = replace(self, columns=columns), self.segments.length
        # Equal objects need not pickle alike.
        names = [name for name, f in frame.fields.items() if f.kind != "object" and not f.optional]
        return [frame._digest(np.arange(0, length, length // 4 + 1), names)]

    def _renumbered(self) -> dict[str, Categories]:
        columns = self.columns.items()
        return {n: c for n, c in columns if isinstance(c, Categories) and c.codes is not None}

    def _files_of(self, rows: Ints) -> Iterable[File]:
        if len(self.files) != len(self.segments.paths) or len(self.files) == 1:
            return self.files
        return [self.files[n] for n in np.unique(self.segments.locate(rows)[0]).tolist()]

    def _digest(self, rows: Ints, names: Iterable[str]) -> str:
        digest = hashlib.blake2b()
        for name in names:
            for section in slices(len(rows), (1 << 24) // max(self.fields[name].size, 1)):
                values = self.read(rows[section], {name: WHOLE})[name]
                while isinstance(values, Ragged):
                    digest.update(values.offsets.tobytes())
                    values = values.values
                # Saved states hold this digest, and the default protocol is 5 from Python 3.14.
                data = pickle.dumps(values, 4) if values.dtype.hasobject else values.tobytes()
                digest.update(data)
        return digest.hexdigest()


def _reopened(reopen: Callable[[], Frame], names: dict[str, Any]) -> Frame:
    """Another process has met other categories, but must give the same codes."""
    frame = reopen()
    kept = {name: each.numbered_as(names[name]) for name, each in frame._renumbered().items()}
    return replace(frame, columns=frame.columns | kept)
