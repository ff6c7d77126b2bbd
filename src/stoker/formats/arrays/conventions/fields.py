"""Finds the array that a field's name stands for, and what its numbers mean."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from stoker.batch.meaning import NO_MEANING, Dimension, Meaning
from stoker.formats.arrays.conventions import anndata, cf, packing
from stoker.formats.arrays.conventions.node import Node
from stoker.formats.options import Options, prefixes
from stoker.sources.arrays import SegmentArrays
from stoker.sources.layouts import Layout


@dataclass(frozen=True)
class Found:
    """An array under the `name` of the field that holds it, which may be a record's."""

    name: str
    layout: Layout
    meaning: Meaning


def segment_of(
    group: Node,
    label: str | None,
    names: Iterable[str],
    options: Options,
    attribute: Callable[[str], Layout],
) -> SegmentArrays:
    """Describe some fields of a group. A name that is no array's must be that of an `attribute`."""
    layouts, meanings, constants = {}, {}, set()
    for name in names:
        if found := _find(group, name, options):
            layouts[found.name], meanings[found.name] = found.layout, found.meaning
            constants |= set() if found.layout.shape else {found.name}
        else:
            layouts[name] = attribute(name)
            constants.add(name)
    return SegmentArrays(group.path, layouts, label, frozenset(constants), meanings=meanings)


def _find(group: Node, name: str, options: Options) -> Found | None:
    """Return the array that is `name` or has it as a member, or None if there is none."""
    stored, item = name, group.get(name)
    # In AnnData, a column of `obs` may go by its own name.
    if item is None and "@" not in name and anndata.is_anndata(group):
        if name in anndata.columns_of(group.get("obs")) or group.get(f"obs/{name}"):
            stored, item = f"obs/{name}", group.get(f"obs/{name}")
    if element := anndata.element(group, stored, item):
        layout, meaning = element
        if item is not None:
            meaning = _with_axes(meaning, item, name, len(layout.shape), options)
        return Found(name, layout, meaning)
    if item is not None and item.shape is not None:
        return describe(item, name, options)
    for prefix in filter(None, list(prefixes(name))[1:]):
        if (holder := group.get(prefix)) is not None and holder.shape is not None:
            return describe(holder, prefix, options)
    return None


def describe(array: Node, name: str, options: Options, indexed: Layout | None = None) -> Found:
    """Return an array, unpacked if that is asked for or usual.

    One that the user has opened comes as it is `indexed`, unless they ask.
    """
    layout, unpack = indexed or array.layout(), options.extra.get("unpack")
    # Whoever asks for the attributes is going to apply them.
    if unpack is False or (unpack is None and _has_asked_for(packing.SCALING, name, options)):
        return Found(name, layout, _with_axes(NO_MEANING, array, name, len(layout.shape), options))
    meaning = _meaning_of(array, name, layout, options)
    if any(key in array.attributes for key in packing.ATTRIBUTES):
        if unpack or (array.is_unpacked_by_default and not indexed):
            return Found(name, packing.unpacked(layout, array), meaning)
        meaning = replace(meaning, packing=packing.description(array))
    return Found(name, layout, meaning)


def _meaning_of(array: Node, name: str, layout: Layout, options: Options) -> Meaning:
    """Return the units, names of codes and axes of an array whose stored layout is given."""
    is_left_to_user = "units" in _ignored(options) or _has_asked_for(["units"], name, options)
    meaning = NO_MEANING if is_left_to_user else cf.units_of(array)
    notes = layout.dtype.metadata  # where h5py keeps the names of an enumerated type
    if names := cf.by_code(notes["enum"]) if notes and "enum" in notes else cf.flag_names(array):
        meaning = replace(meaning, names=names, is_label=True)
    return _with_axes(meaning, array, name, len(layout.shape), options)


def _with_axes(meaning: Meaning, item: Node, name: str, axes: int, options: Options) -> Meaning:
    if not axes:
        return meaning
    row_axis = None if options.axis is None else options.axis % axes
    found = anndata.dimensions_of(item, axes, row_axis) or cf.dimensions_of(item, row_axis)
    if len(found) != axes:
        return meaning
    if name in options.ragged:
        found = [replace(each, varies=True) for each in found]
    found = [Dimension(each.name) if each.name in _ignored(options) else each for each in found]
    along = None if row_axis is None else found.pop(row_axis).name
    return replace(meaning, dimensions=tuple(found), row_dimension=along)


def _has_asked_for(attributes: Collection[str], name: str, options: Options) -> bool:
    spellings = (f"{name}{at}{key}" for key in attributes for at in ("@", "/@"))
    return any(each in (options.fields or ()) for each in spellings)


def _ignored(options: Options) -> Collection[str]:
    names = options.extra.get("ignore") or ()
    return [names] if isinstance(names, str) else names
