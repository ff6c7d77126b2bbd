"""Text files as a table: any rows are found by the index, gathered, and parsed together."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from stoker import kernels
from stoker.arrays import Array, Ints, address, groups, ints, offsets_of, slices
from stoker.batch.box import Wanted
from stoker.batch.field import Field
from stoker.batch.values import Batch, Ragged, Values, concatenate, merge, size_of, take
from stoker.columns.segments import Segments
from stoker.columns.source import Source
from stoker.errors import DataError, no_such_field
from stoker.formats import arrow
from stoker.formats.options import Options
from stoker.formats.text import index as indexing
from stoker.formats.text.records import Dialect, Records, blocks, split
from stoker.storage import budget, compression, crew, scratch
from stoker.storage.files import File, Files
from stoker.storage.once import Once
from stoker.storage.paths import Paths
from stoker.storage.progress import progress
from stoker.storage.spool import Spool

_SLICE = 1 << 20
_GROWTH, _RATIO = 6, 8  # guesses: memory while parsing over text, and text over compressed text


@dataclass(frozen=True)
class _Decoded:
    """The text of the files that are not read in place, and where each block is in it."""

    text: Array
    offsets: Ints


class _Store:
    def __init__(self, paths: Paths) -> None:
        self._what = f"The decoded text of {paths[0]}" + " and the other files" * (len(paths) > 1)
        self._spool, self._lock = Spool(self._what), threading.Lock()
        self.offsets: list[list[int]] = [[] for _ in range(len(paths))]

    def add(self, number: int, text: Array) -> None:
        with self._lock:
            self.offsets[number].append(self._spool.size)
            self._spool.write(text)

    def finish(self, counts: list[int]) -> _Decoded:
        if self._spool.on_disk:
            scratch.announce(self._what, self._spool.size)
        offsets = [
            at for own, count in zip(self.offsets, counts, strict=True) for at in own or [0] * count
        ]
        return _Decoded(self._spool.finish(), ints(offsets))


class TextTable(Source):
    def __init__(
        self, paths: Paths, options: Options, dialect_of: Callable[[str], Dialect]
    ) -> None:
        self._paths, self._files = paths, Files([File(path) for path in paths])
        self._dialects = [dialect_of(path) for path in paths]
        packed = [compression.codec_of(path) is not None for path in paths]
        sizes = [
            file.size * (_RATIO if flag else 1)
            for file, flag in zip(self._files.files, packed, strict=True)
        ]
        keep, store = budget.fits(_GROWTH * sum(sizes)), _Store(paths)

        def scan(number: int) -> indexing.Index:
            make = partial(
                indexing.scan, self._dialects[number], options, keep, partial(store.add, number)
            )
            found = make() if packed[number] else indexing.cached(paths[number], options, make)
            self._files.files[number].check()
            advance(sizes[number])
            return found

        order = sorted(range(len(paths)), key=lambda number: -sizes[number])
        with progress("Indexing", sum(sizes)) as advance:
            indexes = [
                found for _, found in sorted(zip(order, crew.each(scan, order), strict=True))
            ]
        self._learn_fields(indexes, options)
        self.segments = Segments.of(paths, [sum(found.counts) for found in indexes])
        self._block_counts = [len(found.counts) for found in indexes]
        self._block_files = np.repeat(np.arange(len(paths)), self._block_counts)
        self._block_rows = offsets_of([count for found in indexes for count in found.counts])
        self._block_offsets = ints([offset for found in indexes for offset in found.offsets])
        self._starts = np.concatenate([found.starts for found in indexes])
        self._in_place = np.array([found.in_place for found in indexes])

        # A pickled copy has neither of these, and decodes and parses what it needs.
        self._parsed: Once[dict[str, list[Values]]] = Once()
        self._decoded: Once[_Decoded] = Once()
        parsed = self._parsed.get(
            partial(self._kept, [block for found in indexes for block in found.parsed])
        )
        stored = (
            i.in_place or len(own) == len(i.counts)
            for i, own in zip(indexes, store.offsets, strict=True)
        )
        if parsed.keys() != self.fields.keys():
            self.effort = 8 * sum(sizes) // max(self.segments.length, 1)
            if all(stored):
                self._decoded.get(partial(store.finish, self._block_counts))

    def explain(self, name: str) -> str:
        if name in self._parsed.get(dict):
            return "parsed once while indexing, and kept"
        parser = "as Python objects" if self.fields[name].kind == "object" else "by Arrow"
        return f"found by a line index, and parsed {parser} a batch at a time"

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        parsed = self._parsed.get(dict)
        batch, numbers = {}, np.searchsorted(self._block_rows, rows, "right") - 1
        shares = list(groups(numbers)) if len(rows) and wanted.keys() & parsed else []
        for name in wanted.keys() & parsed if shares else ():
            taken = [take(parsed[name][n], rows[at] - self._block_rows[n]) for n, at in shares]
            batch[name] = merge(taken, [places for _, places in shares])
        if fields := {name: self.fields[name] for name in wanted if name not in batch}:
            size = int((self._starts[rows + numbers + 1] - self._starts[rows + numbers]).sum())
            parts = slices(len(rows), len(rows) * _SLICE // max(size, 1))
            found = crew.each(lambda part: self._parse(rows[part], numbers[part], fields), parts)
            for name, field in fields.items():
                batch[name] = concatenate(
                    [each[name] for each in found] or [arrow.values_of(pa.nulls(0), field)]
                )
        return {name: box.cut(batch[name]) for name, box in wanted.items()}

    def _parse(self, rows: Ints, numbers: Ints, fields: dict[str, Field]) -> Batch:
        files = self._block_files[numbers]
        # JSON files are all written alike, so their lines can be parsed in one go.
        kinds = files if self._dialects[0].delimiter >= 0 else np.zeros_like(files)
        parts, places = [], []
        for _, picks in groups(kinds):
            dialect = self._dialects[files[picks[0]]]
            text = self._gather(rows[picks], numbers[picks])
            records = Records(text, *split(text, dialect.delimiter)[:2], dialect.path)
            if len(records) != len(picks):
                raise DataError(
                    "the file has changed since it was indexed. Open it again.", dialect.path
                )
            columns = dialect.columns(records, dict(fields))
            parts.append(
                {name: arrow.values_of(columns[name], field) for name, field in fields.items()}
            )
            places.append(picks)
        return {name: merge([part[name] for part in parts], places) for name in fields}

    def _gather(self, rows: Ints, numbers: Ints) -> Array:
        starts, files = self._starts[rows + numbers], self._block_files[numbers]
        sizes = self._starts[rows + numbers + 1] - starts
        offsets = offsets_of(sizes + 1)
        text = np.full(offsets[-1], ord("\n"), np.uint8)
        targets, here = address(text) + offsets[:-1], self._in_place[files]
        if here.any():
            places = self._block_offsets[numbers] + starts
            self._files.read(files[here], places[here], sizes[here], targets[here])
        if not here.all():
            decoded = self._decoded.get(self._decode_again)
            places = address(decoded.text) + decoded.offsets[numbers] + starts
            kernels.copy.copy_ranges(places[~here], sizes[~here], targets[~here])
        return text

    def _decode_again(self) -> _Decoded:
        store = _Store(self._paths)

        def decode(number: int) -> None:
            for records in blocks(self._dialects[number].decoded(), self._dialects[number]):
                store.add(number, records.text)
            self._files.files[number].check()

        crew.each(decode, np.flatnonzero(~self._in_place).tolist(), "Decoding")
        return store.finish(self._block_counts)

    def _learn_fields(self, indexes: list[indexing.Index], options: Options) -> None:
        first = next(
            (d for d, found in zip(self._dialects, indexes, strict=True) if found.counts), None
        )
        if first is None:
            raise DataError(
                "there is no record in it. Check that this is the right file.", self._paths[0]
            )
        for dialect in self._dialects if options.fields is None else ():
            for name in set(first.header or ()) ^ set(dialect.header or first.header or ()):
                message = f"only one of this file and {first.path} has this column."
                raise DataError(f"{message} Choose shared ones with fields=.", dialect.path, name)
        columns = reduce(
            partial(indexing.merged, clash=first.clash), (i.columns for i in indexes if i.counts)
        )
        idle = frozenset(
            name for name in first.hidden & columns.keys() if columns[name].dtype is None
        )
        for name, seen in columns.items():
            if seen.dtype is None and not seen.shape and first.header is not None:
                columns[name] = replace(
                    seen, dtype=np.dtype(float)
                )  # empty cells are missing numbers
            elif seen.dtype is None and not seen.shape and options.fields:
                known = first.columns(next(blocks(first.decoded(), first)), None)
                if name not in known:
                    raise no_such_field(name, known, first.path)
        self.fields = {name: seen.field(name in options.ragged) for name, seen in columns.items()}
        self.hidden = idle if options.fields is None else frozenset()

    def _kept(self, parsed: list[indexing.Parsed]) -> dict[str, list[Values]]:
        """The fields whose values, as they were parsed block by block, serve as they are."""
        kept: dict[str, list[Values]] = {}
        for name, field in self.fields.items():
            parts = (_as_field(block.pop(name, (None, None))[1], field) for block in parsed)
            fitting = [part for part in parts if part is not None]
            kept |= {name: fitting} if len(fitting) == len(self._block_files) else {}
        size = sum(size_of(part) for parts in kept.values() for part in parts)
        return kept if budget.admit(self._parsed, size) else {}


def _as_field(values: Values | None, field: Field) -> Values | None:
    flat = values.values if isinstance(values, Ragged) and field.shape else values
    if flat is None or field.kind == "object":
        return None
    if field.kind == "text":
        return values if isinstance(flat, Ragged) or flat.dtype.hasobject else None
    if (
        not isinstance(flat, np.ndarray)
        or flat.dtype.hasobject
        or flat.shape[1:] != field.shape[1:]
    ):
        return None
    flat = flat.astype(field.dtype, copy=False)
    if not isinstance(values, Ragged):
        return flat
    return Ragged(flat, values.offsets) if field.ragged else flat.reshape(len(values), *field.shape)
