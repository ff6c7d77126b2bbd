"""The source for array formats with a file for each row. No file is opened before it is needed."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, groups, ints, slices, spread
from stoker.batch import buffers
from stoker.batch.box import Box, Wanted
from stoker.batch.values import Batch, Values, as_array, as_ragged, merge, no_rows
from stoker.errors import DataError
from stoker.runtime.once import Once
from stoker.runtime.threads import parallel_map
from stoker.sources.arrays import Arrays, SegmentArrays
from stoker.sources.file_schema import FileSchema
from stoker.sources.layouts import (
    Compressed,
    InFile,
    InMemory,
    item_of,
    read_whole,
)
from stoker.sources.segments import Segments
from stoker.sources.source import Source
from stoker.sources.template import Template
from stoker.storage import small_files
from stoker.storage.files import File
from stoker.storage.page_cache import ColdDetector
from stoker.storage.paths import Paths

_MOST_TEMPLATES = 6
_MOST_PARSED = 8192  # files whose metadata is remembered
_BYTES_PER_TASK = 1 << 25  # bytes that a thread reads at a time
_OPEN_COST = 1 << 14  # bytes that could be copied in the time that a file takes to open
_FIRST_TRIES = 16  # files that may be unreadable before one gives the fields


@dataclass(frozen=True)
class _ParsedFile:
    file: File
    arrays: SegmentArrays
    refusals: dict[str, str]  # for the fields that cannot be brought into line, why
    _source: Once[Arrays] = field(default_factory=Once)

    @property
    def source(self) -> Arrays:
        """This file as a source of one row."""
        return self._source.get(partial(Arrays, [self.arrays], None))


@dataclass
class _Learnt:
    """What the files have shown so far: their templates, and parsed files by number."""

    templates: list[Template] = field(default_factory=list)
    parsed: dict[int, _ParsedFile] = field(default_factory=dict)


class PerFile(Source):
    """A source with one file for each row.

    The first readable file gives the fields. Files that match a `Template` are read in bulk without
    being parsed, and the others are parsed one by one.
    """

    effort = _OPEN_COST

    def __init__(
        self,
        paths: Paths,
        parse: Callable[[str], SegmentArrays],
        ragged: Collection[str],
        chosen: bool,
    ) -> None:
        self._paths = paths
        self._parse = parse
        self._learnt: Once[_Learnt] = Once()  # a pickled copy learns anew
        self._cold = ColdDetector(paths[0], cold=False)  # a hint costs as much as a warm read
        first = self._first_readable()
        self._schema = FileSchema(first, ragged, chosen)
        self.fields = self._schema.fields
        self.segments = Segments(paths, np.arange(len(paths) + 1))
        self._learn_template(first)
        for number in spread(len(paths)) if self._schema.ragged_with_later_axes else ():
            with suppress(DataError):  # it fails when its row is read
                self._schema.learn_ragged_axes(parse(paths[number]))

    @property
    def _templates(self) -> list[Template]:
        return self._learnt.get(_Learnt).templates

    def explain(self, name: str) -> str:
        if any(template.shape_of(name) is not None for template in self._templates):
            return "a file a row, each checked against a learnt layout and read in place"
        return "a file a row, each parsed by itself"

    def close(self) -> None:
        self._learnt.get(_Learnt).parsed = {}

    def decoded_bytes(self, name: str, rows: Ints, box: Box) -> int | None:
        total = 0
        for number, positions in groups(rows):
            parsed = self._parsed(number)
            self._schema.layout_in(parsed.arrays, name)
            total += (
                parsed.source.decoded_bytes(name, np.zeros_like(positions), box.for_rows(positions))
                or 0
            )
        return total

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        small_files.download(self._paths, rows)
        batches: list[Batch] = []
        positions: list[Ints] = []
        left = np.arange(len(rows))
        for template in self._templates_for(wanted):
            if not len(left):
                break
            batch, alike = self._read_alike(template, rows[left], list(wanted))
            if alike.any():
                batches.append({n: v if alike.all() else v[alike] for n, v in batch.items()})
                positions.append(left[alike])
            left = left[~alike]
        by_file = [left[same] for _, same in groups(rows[left])]
        outs = self._allocate(len(rows), wanted)
        batches += parallel_map(partial(self._read_file, rows, wanted, outs), by_file)
        positions += by_file
        return {
            name: outs[name] if name in outs else self._merge(name, box, batches, positions)
            for name, box in wanted.items()
        }

    def _allocate(self, count: int, wanted: Wanted) -> dict[str, Array]:
        """Room for the boxes of rows that have one shape, so that each file can fill its own."""
        outs = {}
        for name, box in wanted.items():
            field = self.fields[name]
            dense = box.form == "dense" and not field.ragged
            if dense and not box.whole and field.dtype.kind in "biufc":
                shape: Any = (count, *box.shape(field.shape))
                outs[name] = buffers.empty(shape, field.dtype)
        return outs

    def _merge(self, name: str, box: Box, batches: list[Batch], positions: list[Ints]) -> Values:
        shape = box.shape(self.fields[name].shape)
        if not batches:
            return no_rows(shape, self.fields[name].dtype)
        values = merge([batch[name] for batch in batches], positions)
        return as_ragged(values) if None in shape and box.form != "shape" else values

    def _templates_for(self, wanted: Wanted) -> list[Template]:
        """Return those that can read all wanted fields, in shapes that their boxes allow."""

        def can_read(template: Template, name: str, box: Box) -> bool:
            shape = template.shape_of(name)
            return shape is not None and self._schema.allows_shape(name, shape, box)

        if not all(box.whole and box.form != "shape" for box in wanted.values()):
            return []
        return [t for t in self._templates if all(can_read(t, *pair) for pair in wanted.items())]

    def _read_alike(
        self, template: Template, files: Ints, names: list[str]
    ) -> tuple[dict[str, Array], Array]:
        """Read files through a template. Return the batch, and a mask of the files that matched."""
        shapes = {name: (len(files), *(template.shape_of(name) or ())) for name in names}
        out = {name: buffers.empty(shapes[name], self.fields[name].dtype) for name in names}
        size = sum(array[:1].nbytes for array in out.values()) + 4096

        def read(task: slice) -> Array:
            rows = {name: array[task] for name, array in out.items()}
            with self._cold.reading() as cold:
                if cold:
                    template.hint(self._paths, files[task], names)
                return template.read(self._paths, files[task], rows)

        return out, np.concatenate(parallel_map(read, slices(len(files), _BYTES_PER_TASK // size)))

    def _read_file(
        self, rows: Ints, wanted: Wanted, outs: dict[str, Array], positions: Ints
    ) -> Batch:
        """Fill the `positions` of `outs` from their one file, and return the other fields."""
        parsed = self._parsed(int(rows[positions[0]]))
        batch: Batch = {}
        for name, box in wanted.items():
            layout = self._schema.layout_in(parsed.arrays, name, box)
            if name in parsed.refusals:
                raise DataError(parsed.refusals[name], parsed.arrays.path, name, 0)
            if name in outs:
                column = parsed.source.columns[name]
                column.read_into(outs[name], positions, box.for_rows(positions))
            elif box.form == "shape" and not item_of(layout).shape:
                batch[name] = box.cut_shapes(np.tile(ints(layout.shape), (len(positions), 1)))
            else:
                values = _read_field(parsed, name, box, positions)
                if values.dtype.kind not in "OSU" and box.form != "shape":
                    values = values.astype(self.fields[name].dtype, copy=False)
                batch[name] = values
        return batch

    def _parsed(self, number: int) -> _ParsedFile:
        """Parse a file, or return the cached result if the file has not changed."""
        known = self._learnt.get(_Learnt).parsed
        file = File(self._paths[number])
        if (parsed := known.get(number)) is not None and parsed.file.identity == file.identity:
            return parsed
        parsed = _ParsedFile(file, *self._schema.bring_into_line(self._parse(self._paths[number])))
        self._learn_template(parsed.arrays)
        # Parsed files are outside the memory budget, so none that holds data is remembered.
        is_heavy = any(
            isinstance(x, Compressed) or (isinstance(x, InMemory) and x.array.nbytes > 1024)
            for x in parsed.arrays.layouts.values()
        )
        if not is_heavy and (len(known) < _MOST_PARSED or number in known):
            known[number] = parsed
        return parsed

    def _learn_template(self, arrays: SegmentArrays) -> None:
        """Add a template for a file's layout, if that is new and there is room for it."""
        if arrays.structure is None or len(self._templates) >= _MOST_TEMPLATES:
            return
        with suppress(DataError):  # the field that is wrong says so if it is read
            for name, known in self.fields.items():
                found = self._schema.layout_in(arrays, name).dtype
                if found.kind in "SU" and found.itemsize > known.dtype.itemsize:
                    return  # a template reads into the field's dtype, which would cut its text
            template = Template.of(arrays.structure)
            if template is not None and not any(map(template.equals, self._templates)):
                self._templates.append(template)

    def _first_readable(self) -> SegmentArrays:
        """Parse the first file that is readable.

        A bad file must fail only when its row is read, where `on_error` applies, even if it is
        first.
        """
        errors = []
        for number in range(min(len(self._paths), _FIRST_TRIES)):
            try:
                return self._parse(self._paths[number])
            except DataError as error:
                errors.append(error)
        raise errors[0]


def _read_field(parsed: _ParsedFile, name: str, box: Box, positions: Ints) -> Array:
    """Read a file's array for each position. A whole one is read without setting up a source."""
    layout = parsed.arrays.layouts[name]
    if box.whole and box.form != "shape" and isinstance(layout, InFile | InMemory | Compressed):
        return np.repeat(read_whole(layout)[None], len(positions), 0)
    wanted = {name: replace(box.for_rows(positions), batch_axis=0)}
    return as_array(parsed.source.read(np.zeros_like(positions), wanted)[name])
