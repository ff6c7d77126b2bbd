"""The fields of a source with a file for each row, which its first file sets for all others."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from stoker.batch.box import Box
from stoker.batch.field import Field, unify
from stoker.batch.meaning import NO_MEANING
from stoker.batch.reconciling import reconcile
from stoker.errors import DataError, listing
from stoker.sources.array_field import differing_shapes, differing_types
from stoker.sources.arrays import SegmentArrays
from stoker.sources.converted import in_line
from stoker.sources.layouts import (
    Layout,
    is_unpacked,
    item_of,
)


class FileSchema:
    """Learns the fields from one file. Unless they were `chosen`, a file with more is an error."""

    def __init__(self, first: SegmentArrays, ragged: Collection[str], chosen: bool) -> None:
        self._ragged = frozenset(ragged)
        self._chosen = chosen
        self._first_path = first.path
        self._shapes = {name: layout.shape for name, layout in first.layouts.items()}
        self._unpacked = {name for name, layout in first.layouts.items() if is_unpacked(layout)}
        self._with_meaning = {name: first.row_field(name, None) for name in first.meanings}
        self.fields = {name: self._field_of(first, name) for name in first.layouts}

    def _field_of(self, first: SegmentArrays, name: str) -> Field:
        layout = first.layouts[name]
        item = item_of(layout)
        shape = (None, *layout.shape[1:]) if name in self._ragged and layout.shape else layout.shape
        dtype = item.dtype if item.dtype.isnative else item.dtype.newbyteorder("=")
        field = Field(dtype, (*shape, *item.shape), item.kind, guessed=True)
        field = field.meaning_as(first.meanings.get(name, NO_MEANING))
        return field.with_measured_size(math.prod(layout.shape) * item.size)

    @property
    def ragged_with_later_axes(self) -> list[str]:
        """The fields of which only more files can show on which axes they vary."""
        return [name for name in self.fields if name in self._ragged and self._shapes[name][1:]]

    def learn_ragged_axes(self, arrays: SegmentArrays) -> None:
        """Free the axes of ragged fields on which this file differs."""
        for name in self.ragged_with_later_axes:
            sizes = zip(self.fields[name].shape, self.layout_in(arrays, name).shape, strict=False)
            shape = [known if known == found else None for known, found in sizes]
            shape += self.fields[name].shape[len(shape) :]  # those of the items
            self.fields[name] = replace(self.fields[name], shape=tuple(shape))

    def allows_shape(self, name: str, shape: tuple[int, ...], box: Box) -> bool:
        """Whether an array of this shape can give `box`."""
        if shape == self._shapes[name]:
            return True
        for axis, (size, found) in enumerate(zip(self._shapes[name], shape, strict=True)):
            if axis >= len(box.axes) or box.axes[axis] is None:
                is_free = name in self._ragged or box.form != "dense"
            else:  # a crop has measured this file, but a slice was fitted to the first
                is_free = box.origins is not None and axis < box.origins.shape[1]
            if size != found and not is_free:
                return False
        return True

    def layout_in(self, arrays: SegmentArrays, name: str, box: Box | None = None) -> Layout:
        """Return a field's layout in one file, or raise if it does not fit the first file's."""
        path = arrays.path
        if name not in arrays.layouts:
            message = f"this field is missing. The file has: {listing(arrays.layouts)}."
            raise DataError(f"{message} Choose shared fields with fields=.", path, name, 0)
        if not self._chosen and len(arrays.layouts) > len(self.fields):
            surplus = sorted(arrays.layouts.keys() - self.fields.keys())
            message = f"the first file lacks {listing(surplus)}."
            remedy = "Save lists as tensors, or choose shared fields with fields=."
            raise DataError(f"{message} {remedy}", path, None, 0)
        layout, known, shape = arrays.layouts[name], self.fields[name], self._shapes[name]
        item = item_of(layout)
        same = unify(Field(item.dtype, kind=item.kind), Field(known.dtype, kind=known.kind))
        may_widen = name in self._unpacked or is_unpacked(layout)
        is_widened = may_widen and np.can_cast(item.dtype, known.dtype)
        if (same is None and not is_widened) or len(layout.shape) != len(shape):
            message = differing_types(known, Field(item.dtype, layout.shape, item.kind))
            raise DataError(message, path, name, 0)
        if box is not None and not self.allows_shape(name, layout.shape, box):
            raise DataError(differing_shapes(name, shape, layout.shape), path, name, 0)
        return layout

    def bring_into_line(self, arrays: SegmentArrays) -> tuple[SegmentArrays, dict[str, str]]:
        """Give a file's fields the meaning of the first file's, and say why any cannot have it."""
        layouts = dict(arrays.layouts)
        structure = arrays.structure
        refusals = {}
        paths = [self._first_path, arrays.path]
        for name in self._with_meaning.keys() & arrays.meanings.keys():
            fields = [self._with_meaning[name], arrays.row_field(name, None)]
            try:
                _, conversion = reconcile(name, fields, paths, keep_first=True)
                layouts[name] = in_line(layouts[name], conversion, None)
            except DataError as error:
                refusals[name] = error.args[0]
            if name in refusals or layouts[name] is not arrays.layouts[name]:
                structure = None  # a template would read such files as they are stored
        return replace(arrays, layouts=layouts, structure=structure, meanings={}), refusals
