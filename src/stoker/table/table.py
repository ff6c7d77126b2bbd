"""Table: rows with named fields, read only when they are asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from torch.utils.data import Dataset

from stoker.arrays import ints, slices
from stoker.batch.box import positions
from stoker.batch.rows import from_rows
from stoker.batch.values import as_array
from stoker.errors import DataError
from stoker.formats.arrays import memory
from stoker.formats.options import Options
from stoker.query.fill_values import fill_values
from stoker.query.lengths import read_lengths
from stoker.query.step import Step
from stoker.steps import join
from stoker.steps.align import aligned
from stoker.steps.cache.lengths import kept_lengths
from stoker.steps.cache.step import Cache
from stoker.steps.concat import Concat
from stoker.steps.crop.step import Crop
from stoker.steps.filter import passing_rows
from stoker.steps.pack.step import Pack, PackOptions
from stoker.steps.split.step import split
from stoker.steps.stored import Stored
from stoker.steps.subset import Subset
from stoker.steps.window import Window
from stoker.table.chain import Chain, Names, by_field, names_of
from stoker.table.column import Column, fetch, fresh_keys, rows_at
from stoker.table.output import Output, Rows


class Table(Chain, Dataset[Any]):
    """A map-style dataset of rows with named fields, made by `stoker.open`.

    It is immutable, lazy, picklable, and safe across threads and forks.
    """

    def __init__(self, step: Step, output: Output | None = None) -> None:
        self._step, self._output = step, output or Output()

    def _with(self, step: Step, output: Output) -> Self:
        return type(self)(step, output)

    def __len__(self) -> int:
        return self._step.schema.length

    def __repr__(self) -> str:
        return f"Table({len(self):,} rows; {self._describe()})"

    def __getitem__(self, index: Any) -> Any:
        """A `Column` for a name, a row for an int, and a batch for a slice, ints or a mask."""
        schema = self._step.schema
        if isinstance(index, str):
            return Column(self._step, index)
        if isinstance(index, tuple):
            raise IndexError("a table has one axis. For parts of rows, use table[field][rows, ...]")
        rows = rows_at(self._step, index)
        if rows.ndim > 1:
            raise IndexError(f"expected an index with one axis, found the shape {rows.shape}")
        wanted = self._output.wanted(schema, as_rows=not rows.ndim)
        batch = fetch(self._step, rows.reshape(-1), fresh_keys(schema, rows.size), wanted)
        if rows.ndim:
            return self._output.arrays(schema, batch)
        return self._output.rows(schema, batch, 1)[0]

    def __getitems__(self, indices: Sequence[int]) -> Rows:
        """Return the rows of a batch, unread as yet. PyTorch's `DataLoader` calls this."""
        rows, schema = positions(indices, len(self)), self._step.schema
        read = partial(fetch, self._step, rows, fresh_keys(schema, len(rows)))
        return Rows(self._output, schema, read, len(rows))

    def __iter__(self) -> Iterator[Any]:
        for rows in slices(len(self), 1 if self._step.schema.per_batch else 64):
            yield from self.__getitems__(range(rows.start, rows.stop))

    def close(self) -> None:
        """Let go of the files, which Windows lets nobody rewrite while they are mapped.

        Reading again opens them again. Leaving a `with` block closes the table too.
        """
        self._step.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def subset(self, rows: Any) -> Self:
        """The rows that a slice, a list or array of ints, or a mask picks."""
        if isinstance(rows, slice):
            return self._then(Subset(self._step, range(len(self))[rows]))
        picked = positions(rows, len(self))
        if picked.ndim != 1:
            raise IndexError(f"expected a slice, ints or a mask, found {rows!r:.80}")
        return self._then(Subset(self._step, picked))

    def filter(self, fn: Callable[[Mapping[str, Any]], Any], batched: bool = False) -> Self:
        """Keep the rows for which `fn` is true, or with `batched` those in the mask it returns.

        All rows are tested now. Only the fields that `fn` looks at are read.
        """
        return self._then(Subset(self._step, passing_rows(self._inner(), fn, batched)))

    def split(
        self,
        sizes: Sequence[float],
        seed: int = 0,
        by: Names | None = None,
        stratify: Names | None = None,
    ) -> list[Self]:
        """Split into random parts, with `sizes` as fractions or counts.

        `by` keeps equal values together, and `stratify` keeps a field's shares in each part.
        """
        parts = split(self._step, list(sizes), seed, names_of(by), names_of(stratify))
        return [self._then(Subset(self._step, rows)) for rows in parts]

    def join(
        self,
        other: "Table | Mapping[str, Any]",
        on: str | tuple[str, str] | None = None,
        key: Callable[[Any], Any] | None = None,
        missing: Literal["raise", "drop"] = "raise",
    ) -> Self:
        """Add the fields of a table or a dict: by position, or by `key(value)` of the field `on`.

        With `on`, the other side is a table that has that field too (or `on` names one for each
        side), or a dict from each new field to a mapping, a function or a sequence for the keys.
        `missing="drop"` leaves out the rows that have no partner.
        """
        left, drops = self._inner(), missing == "drop"
        if missing not in ("raise", "drop"):
            raise ValueError(f"missing must be 'raise' or 'drop', not {missing!r}")
        if on is None and (key is not None or drops):
            raise ValueError("key= and missing= are about the values of the field on=: pass that")
        pair = (on, on) if isinstance(on, str) else on
        if isinstance(other, Mapping) and pair and pair[1] not in other:
            found = join.look_up_columns(left, pair[0], key, other, drops)
            left, found = join.without_unmatched(left, found)
            other, pair = {name: as_array(from_rows(rows)) for name, rows in found.items()}, None
        if isinstance(other, Mapping):
            other = Table(Stored(memory.open_source(other, Options())))
        if not isinstance(other, Table):
            raise TypeError(
                f"can join a Table or a dict, not a {type(other).__name__}: use stoker.open on it"
            )
        right = other._inner()
        names = [name for name in right.schema.visible if not pair or name != pair[1]]
        if pair:
            partners = {"rows": join.matching_rows(left, right, pair, key, drops)}
            left, partners = join.without_unmatched(left, partners)
            right = Subset(right, ints(partners["rows"]))
        return self._then(join.Join(left, right, names, by_key=on is not None))

    def window(
        self,
        offsets: Mapping[Any, int | Iterable[int]],
        edge: str = "drop",
        by: Names | None = None,
        stride: int = 1,
    ) -> Self:
        """Give fields at offsets from every `stride`th row, never across a segment.

        A list of offsets adds an axis. `edge="drop"` leaves out rows whose window does not fit;
        `"repeat"` and `"zero"` fill it, and add `<field>_mask`. With `by`, windows run over the
        rows that share that field's value, in their order and across files.
        """
        return self._then(Window(self._inner(), by_field(offsets), edge, names_of(by), stride))

    def crop(
        self,
        fields: str | Sequence[str],
        size: int | Sequence[int],
        count: int = 1,
        stride: int | Sequence[int] | None = None,
        edge: Literal["raise", "zero"] = "raise",
        around: str | None = None,
        share: float = 1.0,
    ) -> Self:
        """Cut one box over the last axes from all `fields`: `count` random ones, or a grid.

        The grid's last box on each axis is flush with the end. Hidden `_origin` places a box.
        `edge="zero"` fills a row that is too short at its end. That `share` of the random boxes
        holds a nonzero value of the field `around`, if its row has one.
        """
        sizes = np.atleast_1d(size).tolist()
        step = Crop(self._inner(), names_of(fields), sizes, count, stride, edge, around, share)
        return self._then(step)

    def pack(self, field: Names, length: int, split: bool = False, value: Any = 0) -> Self:
        """Put documents together in rows of `length`, with `position_ids` and `segment_ids`.

        Documents stay whole, unless `split` has them joined in order and cut. The rest of a row is
        filled with `value`, as by `pad`.
        """
        inner = self._inner()
        options = PackOptions(fill_values(inner.schema, names_of(field), value), length, split)
        options.check(inner.schema)
        if split and inner.schema.random:
            raise ValueError(
                f"the pieces of a document would get different draws of {inner.schema.random}. "
                "Put that step after .pack."
            )
        names = list(options.values)
        lengths = kept_lengths(
            inner, names, lambda: options.common_lengths(inner, read_lengths(inner, names))
        )
        return self._then(Pack(inner, options, options.place(inner, lengths)))

    def cache(self, disk: bool | str = False) -> Self:
        """Keep the rows as they are here, for later epochs or, with `disk`, later runs.

        A string for `disk` is a label by which you vouch for code whose changes cannot be seen.
        """
        return self._then(Cache(self._inner(), disk))


def concat(tables: Iterable[Table]) -> Table:
    """Chain tables that have the same fields. Each keeps its segments and its `_index`."""
    tables = list(tables)
    if not tables:
        raise DataError("there are no tables to chain. Pass at least one.")
    if not all(isinstance(table, Table) for table in tables):
        raise TypeError("concat takes a list of tables, such as stoker.open returns")
    return Table(Concat(aligned([table._inner() for table in tables])))
