"""The source for array formats with a file for each row. No file is opened before it is needed."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.arrays import Array, Ints, groups, ints, slices, spread
from stoker.batch import buffers
from stoker.batch.box import Box, Wanted
from stoker.batch.field import Field, unify
from stoker.batch.meaning import NO_MEANING
from stoker.batch.reconciling import reconcile
from stoker.batch.values import Batch, Values, as_array, as_ragged, merge, no_rows
from stoker.errors import DataError, listing
from stoker.runtime.once import Once
from stoker.runtime.threads import parallel_map
from stoker.sources.arrays import Arrays, SegmentArrays
from stoker.sources.converted import in_line
from stoker.sources.dense import differing_shapes, differing_types
from stoker.sources.layouts import (
    Compressed,
    InFile,
    InMemory,
    Layout,
    is_unpacked,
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
_SLICE = 1 << 25  # bytes that a thread reads at a time
_OPEN_COST = 1 << 14  # bytes that could be copied in the time that a file takes to open
_FIRST_TRIES = 16  # files that may be unreadable before one gives the fields


@dataclass(frozen=True)
class _ParsedFile:
    file: File
    part: SegmentArrays
    refusals: dict[str, str]  # for the fields that cannot be brought into line, why
    arrays: Once[Arrays] = field(default_factory=Once)


@dataclass
class _LayoutCache:
    """What has been learnt from the files so far: their layouts, and parsed files by number."""

    templates: list[Template] = field(default_factory=list)
    parsed: dict[int, _ParsedFile] = field(default_factory=dict)


class PerFile(Source):
    """A source with one file for each row.

    The first readable file gives the fields. Files that match a `Template` are read in bulk without
    being parsed, and the others are parsed one by one.
    """

    def __init__(
        self,
        paths: Paths,
        parse: Callable[[str], SegmentArrays],
        ragged: Collection[str],
        chosen: bool,
    ) -> None:
        """Learn the fields. Unless they were `chosen`, a later file with more is an error."""
        self._chosen = chosen
        self._paths, self._parse, self._ragged = paths, parse, frozenset(ragged)
        self.segments = Segments(paths, np.arange(len(paths) + 1))
        self._layout_cache: Once[_LayoutCache] = Once()
        self._cold = ColdDetector(paths[0], cold=False)  # a hint costs as much as a warm read
        first = self._first_readable()
        self._shapes = {name: layout.shape for name, layout in first.layouts.items()}
        self._unpacked = {n for n, layout in first.layouts.items() if is_unpacked(layout)}
        self._first_path = first.path
        self._first_fields = {name: first.row_field(name, None) for name in first.meanings}
        self.fields = {}
        for name, layout in first.layouts.items():
            item = item_of(layout)
            shape = (None, *layout.shape[1:]) if name in ragged and layout.shape else layout.shape
            dtype = item.dtype if item.dtype.isnative else item.dtype.newbyteorder("=")
            own = Field(dtype, (*shape, *item.shape), item.kind, guessed=True)
            own = own.meaning_as(first.meanings.get(name, NO_MEANING))
            self.fields[name] = own.with_measured_size(math.prod(layout.shape) * item.size)
        self._learn(first)
        self._find_ragged_axes()
        self.effort = _OPEN_COST

    def explain(self, name: str) -> str:
        if any(
            each.shape_of(name) is not None
            for each in self._layout_cache.get(_LayoutCache).templates
        ):
            return "a file a row, each checked against a learnt layout and read in place"
        return "a file a row, each parsed by itself"

    def cost(self, name: str, rows: Ints, box: Box) -> int | None:
        for file in rows.tolist():
            self._checked_layout(self._parsed(file).part, name)
        costs = (
            self._arrays(self._parsed(file)).cost(name, np.zeros_like(picks), box.for_rows(picks))
            for file, picks in groups(rows)
        )
        return sum(cost or 0 for cost in costs)

    def read(self, rows: Ints, wanted: Wanted) -> Batch:
        left, parts, places = np.arange(len(rows)), list[Batch](), list[Ints]()
        small_files.download(self._paths, rows)
        if all(box.whole and box.form != "shape" for box in wanted.values()):
            for template in list(self._layout_cache.get(_LayoutCache).templates):
                if len(left) and all(
                    self._template_can_read(template, *pair) for pair in wanted.items()
                ):
                    batch, alike = self._read_alike(template, rows[left], list(wanted))
                    if alike.any():
                        parts.append({n: v if alike.all() else v[alike] for n, v in batch.items()})
                        places.append(left[alike])
                    left = left[~alike]
        odd = [left[picks] for _, picks in groups(rows[left])]
        outs = self._allocate(len(rows), wanted)
        parts += parallel_map(lambda picks: self._read_file(rows, wanted, outs, picks), odd)
        return {
            name: outs[name] if name in outs else self._merge_parts(name, box, parts, places + odd)
            for name, box in wanted.items()
        }

    def _allocate(self, count: int, wanted: Wanted) -> dict[str, Array]:
        """Room for the parts of rows that have one shape, so that each file can fill its own."""
        outs = {}
        for name, box in wanted.items():
            field = self.fields[name]
            dense = box.form == "dense" and not field.ragged
            if dense and not box.whole and field.dtype.kind in "biufc":
                shape: Any = (count, *box.shape(field.shape))
                outs[name] = buffers.empty(shape, field.dtype)
        return outs

    def _merge_parts(self, name: str, box: Box, parts: list[Batch], places: list[Ints]) -> Values:
        shape = box.shape(self.fields[name].shape)
        if not parts:
            return no_rows(shape, self.fields[name].dtype)
        values = merge([part[name] for part in parts], places)
        return as_ragged(values) if None in shape and box.form != "shape" else values

    def _template_can_read(self, template: Template, name: str, box: Box) -> bool:
        """Return whether a template can read a field in a shape that the box allows."""
        loose = name in self._ragged or box.form != "dense"
        shape = template.shape_of(name)
        return shape is not None and (loose or shape == self._shapes[name])

    def _read_alike(
        self, template: Template, files: Ints, names: list[str]
    ) -> tuple[dict[str, Array], Array]:
        """Read files through a template. Return the batch, and a mask of the files that matched."""
        shapes = {name: (len(files), *(template.shape_of(name) or ())) for name in names}
        out = {name: buffers.empty(shapes[name], self.fields[name].dtype) for name in names}
        size = sum(array[:1].nbytes for array in out.values()) + 4096

        def read(part: slice) -> Array:
            rows = {name: array[part] for name, array in out.items()}
            with self._cold.reading() as cold:
                if cold:
                    template.hint(self._paths, files[part], names)
                return template.read(self._paths, files[part], rows)

        return out, np.concatenate(parallel_map(read, slices(len(files), _SLICE // size)))

    def _read_file(self, rows: Ints, wanted: Wanted, outs: dict[str, Array], picks: Ints) -> Batch:
        """Fills its rows of `outs`, and returns those of the other fields."""
        parsed, batch = self._parsed(int(rows[picks[0]])), {}
        for name, box in wanted.items():
            layout = self._checked_layout(parsed.part, name, box)
            if name in parsed.refusals:
                raise DataError(parsed.refusals[name], parsed.part.path, name, 0)
            if name in outs:
                self._arrays(parsed).columns[name].read_into(outs[name], picks, box.for_rows(picks))
                continue
            if box.form == "shape" and not item_of(layout).shape:
                batch[name] = box.cut_shapes(np.tile(ints(layout.shape), (len(picks), 1)))
                continue
            if (
                box.whole
                and box.form != "shape"
                and isinstance(layout, InFile | InMemory | Compressed)
            ):
                array = read_whole(layout) if isinstance(layout, InFile) else _whole_array(layout)
                values = np.repeat(array[None], len(picks), 0)
            else:
                request = {name: replace(box.for_rows(picks), batch_axis=0)}
                values = as_array(self._arrays(parsed).read(np.zeros_like(picks), request)[name])
            plain = values.dtype.kind not in "OSU" and box.form != "shape"
            batch[name] = values.astype(self.fields[name].dtype, copy=False) if plain else values
        return dict(batch)

    def _checked_layout(self, part: SegmentArrays, name: str, box: Box | None = None) -> Layout:
        """Return a field's layout, or raise if it does not fit the first file's."""
        if name not in part.layouts:
            message = f"this field is missing. The file has: {listing(part.layouts)}."
            raise DataError(f"{message} Choose shared fields with fields=.", part.path, name, 0)
        if not self._chosen and len(part.layouts) > len(self.fields):
            surplus = sorted(part.layouts.keys() - self.fields.keys())
            message = f"the first file lacks {listing(surplus)}."
            remedy = "Save lists as tensors, or choose shared fields with fields=."
            raise DataError(f"{message} {remedy}", part.path, None, 0)
        layout, known, shape = part.layouts[name], self.fields[name], self._shapes[name]
        item = item_of(layout)
        same = unify(Field(item.dtype, kind=item.kind), Field(known.dtype, kind=known.kind))
        may_widen = name in self._unpacked or is_unpacked(layout)
        is_widened = may_widen and np.can_cast(item.dtype, known.dtype)
        if (same is None and not is_widened) or len(layout.shape) != len(shape):
            message = differing_types(known, Field(item.dtype, layout.shape, item.kind))
            raise DataError(message, part.path, name, 0)
        if box is not None and layout.shape != shape:
            for number, (size, found) in enumerate(zip(shape, layout.shape, strict=True)):
                if number >= len(box.axes) or box.axes[number] is None:
                    free = name in self._ragged or box.form != "dense"
                else:  # a crop has measured this file, but a slice was fitted to the first
                    free = box.origins is not None and number < box.origins.shape[1]
                if size != found and not free:
                    raise DataError(differing_shapes(name, shape, layout.shape), part.path, name, 0)
        return layout

    def _parsed(self, number: int) -> _ParsedFile:
        """Parse a file, or return the cached result if the file has not changed."""
        known = self._layout_cache.get(_LayoutCache).parsed
        file = File(self._paths[number])
        if (parsed := known.get(number)) is not None and parsed.file.identity == file.identity:
            return parsed
        parsed = _ParsedFile(file, *self._in_line(self._parse(self._paths[number])))
        self._learn(parsed.part)
        # Parsed files are outside the memory budget, so none that holds data is remembered.
        heavy = any(
            isinstance(x, Compressed) or (isinstance(x, InMemory) and x.array.nbytes > 1024)
            for x in parsed.part.layouts.values()
        )
        if not heavy and (len(known) < _MOST_PARSED or number in known):
            known[number] = parsed
        return parsed

    def _in_line(self, part: SegmentArrays) -> tuple[SegmentArrays, dict[str, str]]:
        """Give a file's fields the meaning of the first file's, and say which cannot have it."""
        layouts, refusals, structure = dict(part.layouts), {}, part.structure
        paths = [self._first_path, part.path]
        for name in self._first_fields.keys() & part.meanings.keys():
            fields = [self._first_fields[name], part.row_field(name, None)]
            try:
                _, conversion = reconcile(name, fields, paths, keep_first=True)
                layouts[name] = in_line(layouts[name], conversion, None)
            except DataError as error:
                refusals[name] = error.args[0]
            if name in refusals or layouts[name] is not part.layouts[name]:
                structure = None  # a template would read such files as they are stored
        return replace(part, layouts=layouts, structure=structure, meanings={}), refusals

    def _arrays(self, parsed: _ParsedFile) -> Arrays:
        return parsed.arrays.get(partial(Arrays, [parsed.part], None))

    def _learn(self, part: SegmentArrays) -> None:
        """Add a template for a file's layout, if that is new and there is room for it."""
        templates = self._layout_cache.get(_LayoutCache).templates
        if part.structure is not None and len(templates) < _MOST_TEMPLATES:
            with suppress(DataError):  # the field that is wrong says so if it is read
                for name, known in self.fields.items():
                    found = self._checked_layout(part, name).dtype
                    if found.kind in "SU" and found.itemsize > known.dtype.itemsize:
                        return  # a template reads into the field's dtype, which would cut its text
                template = Template.of(part.structure)
                if template is not None and not any(map(template.equals, templates)):
                    templates.append(template)

    def _find_ragged_axes(self) -> None:
        """Look at a few more files, to see on which later axes the ragged fields vary."""
        names = [name for name in self.fields if name in self._ragged and self._shapes[name][1:]]
        for number in spread(len(self._paths)) if names else ():
            with suppress(DataError):  # it fails when its row is read
                part = self._parse(self._paths[number])
                for name in names:
                    shape = list(self.fields[name].shape)
                    for axis, size in enumerate(self._checked_layout(part, name).shape):
                        shape[axis] = size if size == shape[axis] else None
                    self.fields[name] = replace(self.fields[name], shape=tuple(shape))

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


def _whole_array(layout: InMemory | Compressed) -> Array:
    """Return the array. One that is inflated here goes into the batch, so it is not cached."""
    return layout.array if isinstance(layout, InMemory) else layout.inflate()
