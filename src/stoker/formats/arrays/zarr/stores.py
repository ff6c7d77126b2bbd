"""Finds the groups, arrays and attributes that were asked for in a Zarr store."""

from collections.abc import Iterator
from functools import partial

from stoker.errors import DataError, no_such_field
from stoker.formats.arrays.conventions import anndata, fields
from stoker.formats.arrays.groups import matching_groups
from stoker.formats.arrays.opening import open_arrays
from stoker.formats.arrays.zarr.metadata import Metadata
from stoker.formats.arrays.zarr.node import ZarrNode
from stoker.formats.options import Options
from stoker.sources.arrays import SegmentArrays
from stoker.sources.layouts import Layout, in_object


def parse(path: str, options: Options) -> list[SegmentArrays]:
    """Describe the wanted arrays of one store, with a segment for each matching group."""
    if (metadata := Metadata.at(path)) is None:
        raise DataError("this is no Zarr store. Open the folder with zarr.json or .zgroup.", path)
    root = ZarrNode(metadata, path)
    if metadata.is_array:
        [name] = options.pick(["data"], path)
        found = fields.describe(root, name, options)
        return [SegmentArrays(path, {name: found.layout}, meanings={name: found.meaning})]
    groups = matching_groups(root, options)
    return [_segment(group, label, options) for label, group in groups.items()]


open_source = partial(open_arrays, parse)


def _segment(group: ZarrNode, label: str | None, options: Options) -> SegmentArrays:
    names = options.fields or _default_fields(group, options)
    return fields.segment_of(group, label, names, options, partial(_attribute, group))


def _default_fields(group: ZarrNode, options: Options) -> list[str]:
    if anndata.is_anndata(group):
        return anndata.default_fields(group)
    return options.pick(list(_arrays(group)), group.path)


def _arrays(group: ZarrNode) -> Iterator[str]:
    for key, node in group.children().items():
        yield from [key] if node.metadata.is_array else (f"{key}/{name}" for name in _arrays(node))


def _attribute(group: ZarrNode, name: str) -> Layout:
    """Read an attribute: "@a" from the group or one above it, and "x@a" from `x`."""
    owner, at, key = name.rpartition("@")
    holder = (group.get(owner) if owner else group) if at else None
    while holder is not None and key not in holder.metadata.attributes and not owner:
        holder = holder.parent
    if holder is not None and key in holder.metadata.attributes:
        return in_object(holder.metadata.attributes[key])
    known = [*_arrays(group), *(f"@{key}" for key in group.metadata.attributes)]
    raise no_such_field(name, known, group.metadata.folder)
